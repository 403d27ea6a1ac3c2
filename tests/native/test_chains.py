"""The functions that a chain computes, against PyTorch in doubles, and what the direct convolution keeps apart."""

import dataclasses

import numpy as np
import pytest
import torch
from torch.nn import functional

from modelport.backends.onnx.kernels.chains import UNCHANGED, Operation, Step, chain_attributes
from modelport.backends.onnx.kernels.fused import Chains, new_layer
from modelport.backends.onnx.kernels.operators import Arithmetic, SlidingWindow
from modelport.backends.onnx.kernels.packing import constant_operands, operator_of, pack
from modelport.runtime.engines.onnx.kernels import usable_paths
from tests.native.nodes import Node, in_runtime

FUNCTIONS = {
    Operation.SIGMOID: torch.sigmoid,
    Operation.TANH: torch.tanh,
    Operation.EXP: torch.exp,
    Operation.LOG: torch.log,
    Operation.SQRT: torch.sqrt,
    Operation.ERF: torch.erf,
    Operation.SOFTPLUS: lambda x: functional.softplus(x, threshold=50),
    Operation.ELU: functional.elu,
    Operation.SIN: torch.sin,
    Operation.COS: torch.cos,
}


@pytest.mark.parametrize("path", usable_paths())
@pytest.mark.parametrize("operation", FUNCTIONS, ids=lambda each: each.name)
def test_a_function_keeps_its_precision_from_tiny_inputs_to_huge_ones(operation, path):
    reach = np.concatenate([np.linspace(0, 12, 3001), np.geomspace(1e-40, 1e38, 900), [88.5, np.inf, np.nan]])
    x = np.float32([*reach, *-reach])
    steps = (Step(Operation.LOAD), Step(operation, numbers=(1, 0)), Step(Operation.END))
    (got,) = in_runtime(Node("Chain", [x], chain_attributes("chain", steps)), path)
    want = FUNCTIONS[operation](torch.from_numpy(x).double()).float().numpy()
    least = 2e-7 if operation in (Operation.SIN, Operation.COS) else 2e-38  # Those cross zero far from it.
    np.testing.assert_allclose(got, want, rtol=8e-6, atol=least)


def direct(source, weight, arithmetic, taps=1):
    window = SlidingWindow([1, taps], [1, 1], [1, 1], [0] * 4) if taps > 1 else None
    layer = dataclasses.replace(new_layer(weight, None, window), chains=Chains(UNCHANGED, UNCHANGED))
    packed = pack(layer, arithmetic)
    operator, attributes = operator_of(layer, packed, gives_norm=False)
    return Node(operator, [source, *constant_operands(layer, packed)], attributes)


@pytest.mark.parametrize("path", usable_paths())
@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.parametrize("arithmetic", [each for each in Arithmetic if not each.group_bits])
def test_a_loud_or_broken_item_of_a_batch_leaves_the_others_as_they_were(arithmetic, taps, path):
    rng = np.random.default_rng(0)
    source, weight = rng.standard_normal((5, 9, 21), np.float32), rng.standard_normal((21 * taps, 20), np.float32)
    (clean,) = in_runtime(direct(source, weight, arithmetic, taps), path)
    source[1, 4, 20], source[2, 4, 0], source[3] = np.nan, np.inf, 1e6 * source[3]
    (result,) = in_runtime(direct(source, weight, arithmetic, taps), path)
    assert not np.isfinite(result[1:3, 4]).any()
    assert np.array_equal(result[[0, 4]], clean[[0, 4]])


@pytest.mark.parametrize("path", usable_paths())
@pytest.mark.parametrize("level", [1e-22, 1, 1e25])
@pytest.mark.parametrize("length", [4, 300])
def test_a_band_in_int16_cannot_overflow_a_sum(length, level, path):
    source, weight = np.full((1, length, 2048), level, np.float32), np.ones((8192, 2), np.float32) * np.float32([1, -1])
    (result,) = in_runtime(direct(source, weight, Arithmetic.INT16, 4), path)
    np.testing.assert_allclose(result, np.broadcast_to([8192 * level, -8192 * level], result.shape), rtol=3e-3)
