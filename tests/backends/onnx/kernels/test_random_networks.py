"""Whole graphs through the rewrite: with fixed and dynamic sizes, with the library and without."""

import os

import numpy as np
import pytest

from modelport.backends.onnx.kernels.fused import pending_layers
from modelport.backends.onnx.kernels.lower import lower, save_lowered
from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.backends.onnx.kernels.packing import install, pack, pack_winograd
from modelport.backends.onnx.sessions import open_call
from tests.backends.onnx.graphs import noise
from tests.backends.onnx.kernels.random_networks import random_network
from tests.backends.onnx.kernels.test_patterns import exported, lowered
from tests.tiers import mostly_slow

FIRST, COUNT = map(int, os.environ.get("MODELPORT_NETWORK_SEEDS", "0,40").split(","))


@pytest.mark.parametrize("seed", mostly_slow(range(FIRST, FIRST + COUNT), 5))
def test_a_random_network_agrees_with_its_plain_graph(tmp_path, seed):
    rng, is_dynamic, axes = np.random.default_rng(seed), seed % 2, 1 + seed // 2 % 2
    shapes = [(2, 3, 11, 14), (1, 3, 19, 9), (3, 3, 5, 6)][: 1 + 2 * is_dynamic]
    calls = [{"x": noise(*shape[: 2 + axes])} for shape in shapes]
    dynamic = (0, *range(2, 2 + axes)) if is_dynamic else ()
    graph = exported(tmp_path, random_network(rng, axes), calls[0], dynamic, opset=17 + seed % 4)
    operators, _ = lowered(graph, *calls)
    assert not {"Conv", "ConvTranspose", "LSTM", "GRU"} & set(operators)

    model = lower(graph.path)
    for node, layer in pending_layers(model.graph):
        install(node, layer, pack_winograd(layer) if layer.suits_winograd else pack(layer, Arithmetic.INT16))
    save_lowered(model, tmp_path / "int16.onnx", None)
    for kernels in (True, False):
        (got,), (want,) = open_call(tmp_path / "int16.onnx", 2, kernels)(calls[-1]), graph(**calls[-1])
        assert np.linalg.norm(got - want) <= 1e-2 * np.linalg.norm(want)
