"""Scaled dot-product attention as one operator, which spares the transpositions and, unmasked, the score matrix."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    FLOAT,
    Writer,
    attribute,
    constant,
    dims,
    is_op,
    operand,
    opset,
    producer,
    scalar,
)


@dataclass(frozen=True)
class FoundAttention:
    """`query` and `value` are [batch, heads, length, size]; `key` has its last two axes swapped.

    `guarded` says that a row with every key masked gives zeros, where a plain softmax gives NaN.
    """

    query: ir.Value
    key: ir.Value
    value: ir.Value
    biases: list[ir.Value]
    scale: float
    guarded: bool


def fuse_attention(node: ir.Node) -> ir.Value | None:
    is_float_product = is_op(node, "MatMul") and node.outputs[0].dtype == FLOAT
    found = match_attention(node) if is_float_product and opset(node) >= 13 else None
    if found is None:
        return None
    query, key, value = dims(found.query), dims(found.key), dims(found.value)
    if not (query and key and value and len(query) == len(key) == len(value) == 4):
        return None
    heads, size, value_size = query[1], query[3], value[3]
    if not (isinstance(heads, int) and isinstance(size, int) and isinstance(value_size, int)):
        return None
    if not query[:2] == key[:2] == value[:2] or not all(_fits(bias, query[0], heads) for bias in found.biases):
        return None
    write = Writer(node)
    inputs = [
        write("Reshape", write("Transpose", source, perm=order), [0, 0, heads * width])
        for source, order, width in (
            (found.query, [0, 2, 1, 3], size),
            (found.key, [0, 3, 1, 2], size),
            (found.value, [0, 2, 1, 3], value_size),
        )
    ]
    bias, alive = (write("Sum", *found.biases) if len(found.biases) > 1 else next(iter(found.biases), None)), None
    if bias is not None and found.guarded and _may_be_infinite(bias):
        # These depend on the mask alone, so the layers share them.
        is_alive = write("Greater", write.along("ReduceMax", bias, [-1], keepdims=1), np.float32(-np.inf))
        bias, alive = write("Where", is_alive, bias, np.float32(0)), write("Cast", is_alive, to=int(FLOAT))
    masking: list[ir.Value | None] = []
    if bias is not None:
        # The operator broadcasts a bias over the batch and the heads only.
        lengths = write(
            "Concat", [1, 1], _length(write, inputs[0], found.query, 2), _length(write, inputs[1], found.key, 3), axis=0
        )
        masking = [None, None, write("Expand", bias, lengths)]
    result = write(f"{CONTRIB}.MultiHeadAttention", *inputs, *masking, num_heads=heads, scale=found.scale)
    shapes = [dims(term) or [] for term in found.biases]
    if alive is not None and all(len(shape) < 3 or shape[-3] == 1 for shape in shapes):
        per_row = write.along("Squeeze", alive, [1]) if max(map(len, shapes)) == 4 else alive
        result, alive = write("Mul", result, per_row), None
    result = write("Transpose", write("Reshape", result, [0, 0, heads, value_size]), perm=[0, 2, 1, 3])
    return result if alive is None else write("Mul", result, alive)


def _length(write: Writer, flat: ir.Value, split: ir.Value, axis: int) -> ir.Value:
    """A sequence's length, from a graph input where one has it, so that the layers share the computation."""
    length = (dims(split) or [])[axis]
    if isinstance(length, int):
        return write.constant([length])
    assert split.graph is not None
    for source in split.graph.inputs:
        if length in (shape := dims(source) or []):
            return write.size(source, shape.index(length))
    return write.size(flat, 1)


def match_attention(node: ir.Node) -> FoundAttention | None:
    weights = _unguarded(operand(node, 0))
    softmax = producer(weights, "Softmax")
    if softmax is None or attribute(softmax, "axis", -1) not in (-1, 3) or not _is_private(operand(node, 0)):
        return None
    if weights.is_graph_output() or len(weights.uses()) > (1 if weights is node.inputs[0] else 2):
        return None
    if (scores := _split_scores(operand(softmax, 0))) is None:
        return None
    product, scale, biases = scores
    (query, query_scale), (key, key_scale) = _unscaled(operand(product, 0)), _unscaled(operand(product, 1))
    scale *= query_scale * key_scale
    if not scale > 0:
        return None
    return FoundAttention(query, key, operand(node, 1), biases, scale, weights is not node.inputs[0])


def _split_scores(scores: ir.Value) -> tuple[ir.Node, float, list[ir.Value]] | None:
    """The product of queries and keys, its scale, and what is added to it: masks and position biases."""
    if not _is_private(scores):
        return None
    if add := producer(scores, "Add"):
        for index in (0, 1):
            if inner := _split_scores(operand(add, index)):
                return inner[0], inner[1], [*inner[2], operand(add, 1 - index)]
        return None
    raw, scale = _unscaled(scores)
    product = producer(raw, "MatMul")
    return (product, scale, []) if product and _is_private(raw) else None


def _is_private(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()


def _unguarded(weights: ir.Value) -> ir.Value:
    """x, where `weights` is Where(IsNaN(x), 0, x)."""
    guard = producer(weights, "Where")
    test = producer(guard.inputs[0], "IsNaN") if guard else None
    if guard and test and test.inputs[0] is guard.inputs[2] and scalar(guard.inputs[1]) == 0:
        return operand(guard, 2)
    return weights


def _unscaled(value: ir.Value) -> tuple[ir.Value, float]:
    if (node := producer(value, "Mul", "Div")) is not None:
        for index in (1, 0) if node.op_type == "Mul" else (1,):
            if factor := scalar(node.inputs[index]):
                source, rest = _unscaled(operand(node, 1 - index))
                return source, rest * (factor if node.op_type == "Mul" else 1 / factor)
    return value, 1.0


def _fits(bias: ir.Value, batch: int | str, heads: int) -> bool:
    """False for a bias that would add axes to the scores or stretch them."""
    shape = dims(bias)
    if shape is None or not 1 <= len(shape) <= 4:
        return False
    shape = [1] * (4 - len(shape)) + shape
    return (batch != 1 or shape[0] == 1) and (heads != 1 or shape[1] == 1)


def _may_be_infinite(bias: ir.Value) -> bool:
    choice = producer(bias, "Where")
    options = [constant(value) for value in (choice.inputs[1:] if choice else [bias])]
    return any(array is None or not np.isfinite(array).all() for array in options)
