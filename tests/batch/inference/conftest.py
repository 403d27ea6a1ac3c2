import numpy as np
import onnx
import pytest
from onnx import helper

import modelport
from tests.runtime.conftest import embedder  # noqa: F401
from tests.tiny_onnx import graph_model


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    """A bundle that names an image's strongest channel."""
    folder = tmp_path_factory.mktemp("colours")
    nodes = [helper.make_node("ReduceMean", ["x", "axes"], ["y"], keepdims=0)]
    onnx.save(graph_model(nodes, {"x": ["batch", 3, 8, 8]}, {"axes": np.array([2, 3])}), folder / "model.onnx")
    task = {"name": "classify", "labels": ["red", "green", "blue"], "scores": "none", "picture": {"size": [8, 8]}}
    modelport.export(folder / "model.onnx", None, folder / "out", task=task, budget=1)
    return folder / "out"
