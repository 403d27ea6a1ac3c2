"""Each tiny architecture through Optimum's exporter, judged on the same checks as modelport's bundle.

python optimum_architectures.py WORK TASKS_AS_JSON
"""

import json
import logging
import multiprocessing
import os
import sys
import warnings
from pathlib import Path

os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "ORT_DISABLE_TELEMETRY": "1"}

import numpy as np
import onnxruntime
import torch
import transformers
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForSeq2SeqLM

SECONDS = 300
TOLERANCE = 1e-3


def generated(model, inputs):
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    return model.generate(**tensors, max_new_tokens=6, do_sample=False, num_beams=1, use_cache=False).numpy()


def with_defaults(session, config, inputs):
    """Optimum's graph asks for inputs that the model lets a caller leave out."""
    if (ids := inputs.get("input_ids")) is None:
        return inputs
    known = {"position_ids": 0 * ids + np.arange(ids.shape[1]), "attention_mask": 0 * ids + 1} | inputs
    filled = {}
    for port in session.get_inputs():
        sizes = [getattr(config, size) if isinstance(size, str) else size for size in port.shape[2:]]
        filled[port.name] = known.get(port.name, np.zeros((*ids.shape, *sizes), np.int64))
    return filled


def answers(source, folder, task, inputs):
    """The export's, and that of the source as this older transformers reads it."""
    if task == "text2text-generation":
        exported = ORTModelForSeq2SeqLM.from_pretrained(folder, use_cache=False)
        return generated(exported, inputs), generated(source, inputs)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    inputs = with_defaults(session, source.config, inputs)
    with torch.no_grad():
        own = source(**{name: torch.from_numpy(array) for name, array in inputs.items()})[0].numpy()
    return session.run(None, inputs)[0], own


def is_same(got, wanted):
    return got.shape == wanted.shape and np.abs(got - wanted).max() <= TOLERANCE * np.abs(wanted).max()


def read_source(folder):
    """None if this older transformers lacks the architecture, or names its weights otherwise."""
    try:
        name = transformers.AutoConfig.from_pretrained(folder).architectures[0]
        source, loading = getattr(transformers, name).from_pretrained(folder, output_loading_info=True)
    except Exception:
        return None
    return None if loading["missing_keys"] else source


def outcome(folder, task):
    if (source := read_source(folder / "model")) is None:
        return "unknown", "The transformers that Optimum installs cannot read it."
    try:
        main_export(str(folder / "model"), folder / "optimum", task=task, do_validation=False)
        for path in sorted(folder.glob("check-*.npz")):
            case = np.load(path)
            inputs = {key[3:]: case[key] for key in case if key.startswith("in/")}
            got, own = answers(source, folder / "optimum", task, inputs)
            if not (is_same(got, case["out/answer"]) or is_same(got, own)):
                return "wrong", path.name
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"[:300]
    return "right", ""


def record(folder, task):
    found, reason = outcome(folder, task)
    (folder / "optimum.json").write_text(json.dumps({"outcome": found, "reason": reason}))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    for kind, task in json.loads(sys.argv[2]).items():
        folder = Path(sys.argv[1]) / kind
        if not (folder / "optimum.json").exists():
            child = multiprocessing.get_context("fork").Process(target=record, args=(folder, task))
            child.start()
            child.join(SECONDS)
            child.kill()
        if not (folder / "optimum.json").exists():
            (folder / "optimum.json").write_text(json.dumps({"outcome": "refused", "reason": "It crashed."}))
