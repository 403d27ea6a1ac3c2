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
import transformers
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForSeq2SeqLM

SECONDS = 300
TOLERANCE = 1e-3


def answer(folder, task, inputs):
    if task == "text2text-generation":
        import torch

        model = ORTModelForSeq2SeqLM.from_pretrained(folder, use_cache=False)
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        return model.generate(**tensors, max_new_tokens=6, do_sample=False, num_beams=1, use_cache=False).numpy()
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    if (ids := inputs.get("input_ids")) is not None:
        positions = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
        inputs = {"position_ids": positions, "token_type_ids": 0 * ids, "attention_mask": 0 * ids + 1} | inputs
    return session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})[0]


def outcome(folder, task):
    if folder.name not in transformers.CONFIG_MAPPING:
        return "unknown", "The transformers that Optimum installs lacks it."
    try:
        main_export(str(folder / "model"), folder / "optimum", task=task, do_validation=False)
        for path in sorted(folder.glob("check-*.npz")):
            case = np.load(path)
            wanted, inputs = case["out/answer"], {key[3:]: case[key] for key in case if key.startswith("in/")}
            got = answer(folder / "optimum", task, inputs)
            if got.shape != wanted.shape or np.abs(got - wanted).max() > TOLERANCE * np.abs(wanted).max():
                return "wrong" if is_same_model(folder, task, inputs, wanted) else "differs", path.name
    except Exception as error:
        return "refused", f"{type(error).__name__}: {error}"[:300]
    return "right", ""


def is_same_model(folder, task, inputs, wanted):
    """Whether this older transformers reads the folder as the one that wrote it. If not, Optimum is not at fault."""
    import torch

    name = json.loads((folder / "model/config.json").read_text())["architectures"][0]
    model = getattr(transformers, name).from_pretrained(folder / "model")
    tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
    with torch.no_grad():
        if task == "text2text-generation":
            got = model.generate(**tensors, max_new_tokens=6, do_sample=False, num_beams=1).numpy()
        else:
            got = model(**tensors)[0].numpy()
    return got.shape == wanted.shape and np.abs(got - wanted).max() <= TOLERANCE * np.abs(wanted).max()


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
