"""GELU and layer normalization, from the elementary operators that exporters spell them in."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    FLOAT,
    Writer,
    attribute,
    constant,
    dims,
    integers,
    is_op,
    operand,
    opset,
    producer,
    rank,
    scalar,
    split_constant,
)


def fuse_gelu(node: ir.Node) -> ir.Value | None:
    if node.outputs[0].dtype != FLOAT:
        return None
    if is_op(node, "Gelu") and attribute(node, "approximate", "none") == "none":
        return Writer(node)(f"{CONTRIB}.Gelu", node.inputs[0])
    product = _three_factors(node)
    halves = [value for value in product if _is_near(value, 0.5)]
    if len(halves) != 1:
        return None
    one, other = (value for value in product if value is not halves[0])
    for source, gate in ((one, other), (other, one)):
        erf = producer(_without(gate, "Add", 1.0), "Erf")
        scaled = erf.inputs[0] if erf else None
        if source in (_without(scaled, "Div", math.sqrt(2)), _without(scaled, "Mul", math.sqrt(0.5))):
            return Writer(node)(f"{CONTRIB}.Gelu", source)
    return None


def fuse_layer_norm(node: ir.Node) -> ir.Value | None:
    """(x - mean) / sqrt(mean((x - mean)²) + epsilon), over the last axis."""
    if not is_op(node, "Div") or opset(node) < 17 or node.outputs[0].dtype != FLOAT:
        return None
    centre, root = producer(node.inputs[0], "Sub"), producer(node.inputs[1], "Sqrt")
    padded = producer(root.inputs[0], "Add") if root else None
    if centre is None or padded is None or (epsilon := scalar(padded.inputs[1])) is None:
        return None
    source, centred = operand(centre, 0), centre.outputs[0]
    square = producer(averaged(padded.inputs[0]), "Pow", "Mul")
    if square is None or square.inputs[0] is not centred or averaged(centre.inputs[1]) is not source:
        return None
    is_square = scalar(square.inputs[1]) == 2 if square.op_type == "Pow" else square.inputs[1] is centred
    shape = dims(source)
    if not is_square or not shape or not isinstance(shape[-1], int) or shape != dims(node.outputs[0]):
        return None
    return Writer(node)("LayerNormalization", source, np.ones(shape[-1], np.float32), axis=-1, epsilon=epsilon)


def fold_affine_into_norm(node: ir.Node) -> ir.Value | None:
    """A scale or shift for each channel, after a layer or instance normalization, joins the normalization's own."""
    if not is_op(node, "Mul", "Add") or (split := split_constant(node)) is None:
        return None
    source, term = split
    norm = producer(source, "LayerNormalization", "InstanceNormalization")
    if norm is None or len(source.uses()) > 1 or source is not norm.outputs[0] or (axes := rank(source)) is None:
        return None
    scale = constant(norm.inputs[1])
    if scale is None or scale.ndim != 1 or term.ndim > axes:
        return None
    shift = constant(norm.inputs[2]) if len(norm.inputs) > 2 else np.zeros_like(scale)
    trailing = axes - 2 if norm.op_type == "InstanceNormalization" else 0
    if shift is None or term.size != scale.size or term.shape[-1 - trailing :] != (scale.size, *[1] * trailing):
        return None
    term = term.ravel()
    scale, shift = (scale * term, shift * term) if node.op_type == "Mul" else (scale, shift + term)
    return Writer(node)(norm.op_type, norm.inputs[0], scale, shift, **norm.attributes)


def _three_factors(node: ir.Node) -> list[ir.Value]:
    if is_op(node, "Mul"):
        for index in (0, 1):
            if inner := producer(node.inputs[index], "Mul"):
                return [operand(inner, 0), operand(inner, 1), operand(node, 1 - index)]
    return []


def _is_near(value: ir.Value | None, number: float) -> bool:
    found = scalar(value)
    return found is not None and rank(value) in (0, 1) and math.isclose(found, number, rel_tol=1e-6)


def _without(value: ir.Value | None, op_type: str, number: float) -> ir.Value | None:
    """x, where `value` is x combined with `number` by this operator."""
    if (node := producer(value, op_type)) is None:
        return None
    if _is_near(node.inputs[1], number):
        return node.inputs[0]
    return node.inputs[1] if op_type != "Div" and _is_near(node.inputs[0], number) else None


def averaged(value: ir.Value | None) -> ir.Value | None:
    """x, where `value` is its mean over the last axis."""
    mean = producer(value, "ReduceMean")
    if mean is None or not attribute(mean, "keepdims", 1) or (axes := rank(mean.inputs[0])) is None:
        return None
    return mean.inputs[0] if integers(mean, 1, "axes") in ([-1], [axes - 1]) else None


def keep_residual_apart(node: ir.Node) -> ir.Value | None:
    """ONNX Runtime fuses Add and LayerNormalization into a kernel slower than the two. It leaves Sum alone."""
    if not is_op(node, "Add") or node.outputs[0].dtype != FLOAT or split_constant(node):
        return None
    if not any(is_op(reader, "LayerNormalization") for reader in node.outputs[0].consumers()):
        return None
    return Writer(node)("Sum", *node.inputs)
