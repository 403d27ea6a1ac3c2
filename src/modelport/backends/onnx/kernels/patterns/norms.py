"""Layer and RMS normalization over the last axis."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    constant,
    dims,
    is_op,
    only_consumer,
    operand,
    optional,
    producer,
    rank,
    scalar,
    split_constant,
)
from modelport.backends.onnx.kernels.fused import RowNorm
from modelport.backends.onnx.kernels.operators import NormKind
from modelport.backends.onnx.rewrites.activations import averaged
from modelport.runtime.engines.onnx.kernels import DOMAIN

_OPERATORS = {"LayerNormalization": NormKind.LAYER, "RMSNormalization": NormKind.RMS}


def find_norm(result: ir.Value, width: int) -> tuple[ir.Value, RowNorm] | None:
    """What `result` is the normalized form of."""
    node = result.producer()
    if node is None or result is not node.outputs[0] or node.domain != "":
        return None
    if node.op_type in _OPERATORS:
        return _from_operator(node, width)
    if is_op(node, "Mul") and (split := split_constant(node)) and split[1].shape == (width,):
        found = _spelt_out_rms(split[0])
        return found and (found[0], RowNorm(NormKind.RMS, found[1], split[1], np.zeros(width, np.float32)))
    found = _spelt_out_rms(result)
    if found is None:
        return None
    return found[0], RowNorm(NormKind.RMS, found[1], np.ones(width, np.float32), np.zeros(width, np.float32))


def norm_as_kernel(node: ir.Node) -> ir.Value | None:
    """For a norm that no product follows."""
    width = (dims(node.outputs[0]) or ["?"])[-1]
    is_alone = len(node.outputs) == 1 and node.outputs[0].dtype == FLOAT
    if not is_alone or not isinstance(width, int) or (found := find_norm(node.outputs[0], width)) is None:
        return None
    source, norm = found
    if is_op(node, "Div", "Mul") and (scaled := only_consumer(node.outputs[0], "Mul")) and split_constant(scaled):
        return None  # It is taken with its scales.
    channels = np.stack([norm.scale, norm.shift])
    return Writer(node)(f"{DOMAIN}.Norm", source, channels, norm=int(norm.kind), epsilon=norm.epsilon)


def _from_operator(node: ir.Node, width: int) -> tuple[ir.Value, RowNorm] | None:
    source, scale = operand(node, 0), constant(node.inputs[1])
    shift = np.zeros(width, np.float32) if optional(node, 2) is None else constant(node.inputs[2])
    is_last = attribute(node, "axis", -1) in (-1, (rank(source) or 0) - 1)
    if scale is None or shift is None or not is_last or not scale.shape == shift.shape == (width,):
        return None
    return source, RowNorm(_OPERATORS[node.op_type], attribute(node, "epsilon", 1e-5), scale, shift)


def _spelt_out_rms(unit: ir.Value) -> tuple[ir.Value, float] | None:
    """x and epsilon, where `unit` is x / sqrt(mean(x²) + epsilon)."""
    node = producer(unit, "Mul", "Div")
    if node is None:
        return None
    first, second = operand(node, 0), operand(node, 1)
    pairs = [(first, second)] if node.op_type == "Div" else [(first, _inverted(second)), (second, _inverted(first))]
    for source, divisor in pairs:
        root = producer(divisor, "Sqrt")
        padded = producer(root.inputs[0], "Add") if root else None
        split = split_constant(padded) if padded else None
        square = producer(averaged(split[0]), "Pow", "Mul") if split and split[1].size == 1 else None
        if split is None or square is None or square.inputs[0] is not source or rank(source) != rank(unit):
            continue
        if scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is source:
            return source, float(split[1].item())
    return None


def _inverted(value: ir.Value) -> ir.Value | None:
    if reciprocal := producer(value, "Reciprocal"):
        return reciprocal.inputs[0]
    quotient = producer(value, "Div")
    return quotient.inputs[1] if quotient and scalar(quotient.inputs[0]) == 1 else None
