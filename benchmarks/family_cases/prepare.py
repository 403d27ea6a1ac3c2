"""Write a network's folder: its ONNX file, the samples that tools may see, and the cases that judge them."""

import inspect
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from family_cases import catalogue

from modelport.runtime.core.tensors import Case, write_case


def prepare(network, data, folder):
    model, calls = catalogue.open_source(network, data)
    state = [np.zeros(shape, np.float32) for shape in network.state]
    if isinstance(model, Path):
        shutil.copyfile(model, folder / "plain.onnx")
    else:
        _export(model, [*calls[0], *map(torch.from_numpy, state)], calls, folder / "plain.onnx")
    session = onnxruntime.InferenceSession(folder / "plain.onnx")
    inputs, outputs = [each.name for each in session.get_inputs()], [each.name for each in session.get_outputs()]
    for name in ("samples", "calibration", "judging"):
        (folder / name).mkdir(exist_ok=True)
    for number, call in enumerate(calls):
        arrays = [np.ascontiguousarray(each) for each in call]
        feeds = dict(zip(inputs, [*arrays, *state, np.array(16000)], strict=False))  # silero-vad takes its rate last.
        is_given, file = number < catalogue.GIVEN, f"{number:04}.npz"
        answers = session.run(None, feeds) if state or not is_given else []
        if is_given:
            carried = inputs[len(arrays) : len(arrays) + len(state)] if number else ()
            np.savez(folder / "samples" / file, **{name: each for name, each in feeds.items() if name not in carried})
        if is_given and number % 4 == 0:
            write_case(folder / "calibration" / file, Case(feeds))
        if not is_given:
            judged = dict(zip(outputs[: len(outputs) - len(state)], answers, strict=False))
            write_case(folder / "judging" / file, Case(feeds, judged))
        state = answers[len(answers) - len(state) :]
    pairs = dict(zip(outputs[len(outputs) - len(state) :], inputs[len(calls[0]) :], strict=False))
    facts = {"state": pairs, "is_module": network.is_given_as_module and not isinstance(model, Path)}
    (folder / "facts.json").write_text(json.dumps(facts))


def _export(model, example, calls, path):
    """The names are those that modelport gives a module's inputs and outputs."""
    names = list(inspect.signature(model.forward).parameters)[: len(example)]
    with torch.no_grad():
        result = model(*example)
    outputs = [f"output_{number}" for number in range(len(result))] if isinstance(result, tuple) else ["output"]
    varying = [axis for axis in range(example[0].ndim) if len({call[0].shape[axis] for call in calls}) > 1]
    axes = {names[0]: {axis: f"axis_{axis}" for axis in varying}}
    settings = {"input_names": names, "output_names": outputs, "dynamic_axes": axes, "opset_version": 17}
    torch.onnx.export(model, tuple(example), path, dynamo=False, **settings)
