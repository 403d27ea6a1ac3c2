"""WeNet's streaming encoder against frozen TorchScript, and DeepFilterNet's parts against their plain export.

Run it with the interpreter that has them (see CONTRIBUTING.md), on folders that upstream_weights.py or training wrote:

python benchmarks/speech.py wenet MODEL --clips DATA/speech
python benchmarks/speech.py deepfilternet MODEL
"""

import argparse
import functools
import runpy
import subprocess
import sys
import tempfile
from pathlib import Path

import modelport  # isort: skip - switches telemetry off
import numpy as np
import onnxruntime
import torch
from rounds import best_ms

from modelport.build.report import wording
from modelport.recipes.deepfilternet import INPUTS, OUTPUTS
from modelport.runtime.system.cpu import default_threads, this_cpu

EXAMPLE = Path(__file__).parents[1] / "examples" / "wenet_streaming.py"
CHUNKS = 24


def wenet(arguments, work):
    files = {"config": arguments.model / "train.yaml", "checkpoint": arguments.model / "final.pt"}
    progress = functools.partial(print, file=sys.stderr)
    report = modelport.optimize(
        EXAMPLE, None, work / "out", params=files | {"clips": arguments.clips}, progress=progress
    )
    for each in report.candidates:
        print(f"  {each.name:26}{each.status:10}{each.latency_ms or 0:8.3g} ms  {wording.first_reason(each)}")
    chosen = next(each for each in report.candidates if each.name == report.chosen)
    print(f"{chosen.name}: {wording.stream(chosen.streams[0])}")

    example = runpy.run_path(str(EXAMPLE))
    source = example["load_wenet"](**files)
    frozen = torch.jit.freeze(torch.jit.script(source), ["forward_encoder_chunk"])
    chunks = [sample["xs"].contiguous() for sample in example["get_samples"](files["config"], arguments.clips)][:CHUNKS]

    @torch.no_grad()
    def scripted():
        caches, frames = [torch.zeros(0, 0, 0, 0)] * 2, example["FRAMES"]
        for number, chunk in enumerate(chunks):
            encoded, *caches = frozen.forward_encoder_chunk(chunk, number * frames, example["LEFT"] * frames, *caches)
        return encoded.numpy()

    def streamed(model):
        stream = model.stream()
        return [stream(chunk.numpy())["output_0"] for chunk in chunks][-1]

    kept = [each.name for each in report.candidates if each.path]
    calls = {"frozen fp32 TorchScript": scripted}
    calls |= {name: functools.partial(streamed, modelport.load(work / "out", name)) for name in kept}
    times, expected = best_ms(calls), scripted()
    for name, time in times.items():
        error = np.linalg.norm(calls[name]() - expected) / np.linalg.norm(expected)
        ratio = times["frozen fp32 TorchScript"] / time
        print(f"{name}: {time / CHUNKS:.3g} ms a chunk, {ratio:.2f}×; the last chunk is off by {error:.2g}")


def deepfilternet(arguments, work):
    from modelport.recipes.model_files import deepfilter_model

    recipe = [sys.executable, "-m", "modelport", "recipe", "deepfilternet", work, "-m", arguments.model]
    subprocess.run(recipe, stdout=subprocess.DEVNULL, check=True)
    model = deepfilter_model._load(arguments.model, False, "best")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = default_threads(), 4
    for part, names in INPUTS.items():
        with np.load(work / f"{part}_input.npz") as saved:
            inputs = {name: saved[name] for name in names}
        axes = {name: 1 if name == "emb" else 2 for name in names}
        torch.onnx.export(
            getattr(model, part),
            tuple(map(torch.from_numpy, inputs.values())),
            work / f"plain-{part}.onnx",
            input_names=names,
            output_names=OUTPUTS[part],
            dynamic_axes={name: {axis: "S"} for name, axis in axes.items()},
            opset_version=12,
            dynamo=False,
        )
        sessions = {each: onnxruntime.InferenceSession(work / f"{each}{part}.onnx", options) for each in ("plain-", "")}
        for frames in (1, 100, 1000):
            feed = {name: array.take(np.arange(frames) % 100, axes[name]) for name, array in inputs.items()}
            calls = {name: functools.partial(each.run, OUTPUTS[part], feed) for name, each in sessions.items()}
            plain, ours = best_ms(calls, 15, 0.05).values()
            print(f"{part}, {frames} frames: plain {plain:.3g} ms, the recipe's {ours:.3g} ms, {plain / ours:.2f}×")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("project", choices=("wenet", "deepfilternet"))
    parser.add_argument("model", type=Path)
    parser.add_argument("--clips", type=Path, help="16 kHz WAV files, for WeNet")
    given = parser.parse_args()
    torch.set_num_threads(default_threads())
    print(f"{this_cpu()}, {default_threads()} threads")
    with tempfile.TemporaryDirectory() as scratch:
        globals()[given.project](given, Path(scratch))
