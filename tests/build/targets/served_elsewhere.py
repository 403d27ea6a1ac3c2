"""Small ONNX sources with samples, and what a test needs to reach each platform."""

import numpy as np
import onnx
import pytest
from onnx import helper

from modelport.build.targets.platforms import emulator_for
from modelport.runtime.core.errors import InputError
from tests.tiny_onnx import graph_model, weight

WIDTH = 128


def reach(platform, monkeypatch):
    """Its stand-in is used even on a machine of that very kind."""
    try:
        found = emulator_for(platform).find()
    except InputError as error:
        pytest.skip(str(error))
    monkeypatch.setattr(emulator_for(platform), "is_this_machine", lambda: False)
    return found


def two_layers(path):
    nodes = [
        helper.make_node("MatMul", ["x", "first"], ["a"]),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("MatMul", ["b", "second"], ["y"]),
    ]
    weights = {"first": weight(WIDTH, WIDTH), "second": weight(WIDTH, WIDTH, seed=1)}
    onnx.save(graph_model(nodes, {"x": ["batch", WIDTH]}, weights), path)
    return path


def samples(count=12, rows=16):
    return [{"x": each} for each in np.random.default_rng(0).standard_normal((count, rows, WIDTH), np.float32)]
