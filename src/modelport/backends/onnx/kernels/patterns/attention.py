"""Scaled dot-product attention, reading its heads where the products before it left them."""

from collections.abc import Callable

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Dim,
    Writer,
    attribute,
    dims,
    integers,
    is_op,
    only_consumer,
    operand,
    optional,
    producer,
    scalar,
    with_dims,
)
from modelport.backends.onnx.kernels.operators import NO_MASK, NO_TERM, Arithmetic
from modelport.backends.onnx.rewrites.attention import match_attention
from modelport.runtime.engines.onnx.kernels import DOMAIN

ATTENTION_MASK = 4  # Which of the operator's inputs it is.
_LARGEST_HEAD = 1 << 14
BY_POSITION, KEYS_BY_POSITION = [0, 2, 1, 3], [0, 3, 1, 2]


def is_attention(node: ir.Node) -> bool:
    return node.domain == DOMAIN and node.op_type.startswith("Attention")


def scale_each_product(node: ir.Node) -> ir.Value | None:
    """With relative positions, the scores are a scaled sum of two products. One of those can then be the bias."""
    total = producer(optional(node, 0), "Add") if is_op(node, "Mul", "Div") and scalar(node.inputs[1]) else None
    if total is None or not only_consumer(total.outputs[0], node.op_type) or not dims(node.outputs[0]):
        return None
    if not producer(total.inputs[0], "MatMul"):
        return None
    if not all(dims(each) == dims(node.outputs[0]) for each in total.inputs) or not _ends_in_softmax(node.outputs[0]):
        return None
    write, sizes = Writer(node), dims(node.outputs[0]) or []
    return write("Add", *(with_dims(write(node.op_type, each, node.inputs[1]), sizes) for each in total.inputs))


def _ends_in_softmax(scores: ir.Value) -> bool:
    masked = only_consumer(scores, "Add")
    return bool(only_consumer(masked.outputs[0] if masked else scores, "Softmax"))


def attention_as_kernel(node: ir.Node) -> ir.Value | None:
    """With three axes, as PyTorch's own attention has, the heads lie along the batch."""
    found = match_attention(node) if is_op(node, "MatMul") and node.outputs[0].dtype == FLOAT else None
    if found is None:
        return None
    query, key, value = dims(found.query), dims(found.key), dims(found.value)
    if not (query and key and value and len(query) == len(key) == len(value) in (3, 4)):
        return None
    heads, size, value_size = query[1] if len(query) == 4 else 1, query[-1], value[-1]
    if not (isinstance(heads, int) and isinstance(size, int) and isinstance(value_size, int)):
        return None
    scores = [*query[:-1], key[-1]]
    if not query[:-2] == key[:-2] == value[:-2] or not all(only_repeats(dims(each), scores) for each in found.biases):
        return None
    if not 0 < min(heads, size, value_size) <= max(heads, size, value_size) <= _LARGEST_HEAD:
        return None
    write, key_heads = Writer(node), heads
    if len(query) == 3:
        operands = [found.query, write("Transpose", found.key, perm=[0, 2, 1]), found.value]
    else:
        keys, values = as_made(found.key, KEYS_BY_POSITION), as_made(found.value, BY_POSITION)
        shared = [before_repeating(*each) for each in (keys, values)]
        if shared[0] and shared[1] and shared[0][1] == shared[1][1]:
            key_heads = shared[0][1]
            keys, values = (as_made(each[0], BY_POSITION) for each in shared if each)
        operands = [
            flatten_heads(write, *as_made(found.query, BY_POSITION), heads * size),
            flatten_heads(write, *keys, key_heads * size),
            flatten_heads(write, *values, key_heads * value_size),
        ]
    bias = write_bias(write, found.biases, scores, lambda: write.size(operands[1], 1)) if found.biases else NO_TERM
    sizes = {"heads": heads, "key_heads": key_heads, "size": size, "value_size": value_size, "offsets": [0, 0, 0]}
    name = f"{DOMAIN}.Attention{Arithmetic.FP32.value}"
    result = write(name, *operands, bias, NO_MASK, scale=float(found.scale), guarded=int(found.guarded), **sizes)
    with_dims(result, [query[0], query[-2], heads * value_size])
    if len(query) == 3:
        return result
    split = with_dims(write("Reshape", result, [0, 0, heads, value_size]), [query[0], query[2], heads, value_size])
    return write("Transpose", split, perm=BY_POSITION)


def only_repeats(bias: list[Dim] | None, scores: list[Dim]) -> bool:
    """False for a bias that would add axes to the scores or stretch them."""
    if bias is None or len(bias) > len(scores):
        return False
    return all(size != 1 or own == 1 for own, size in zip(bias[::-1], scores[::-1], strict=False))


def as_made(value: ir.Value, order: list[int]) -> tuple[ir.Value, list[int]]:
    """The value before its transposes, and the order that gives [batch, length, heads, size] of that."""
    while (swap := producer(value, "Transpose")) and (inner := attribute(swap, "perm")):
        value, order = operand(swap, 0), [inner[axis] for axis in order]
    return value, order


def before_repeating(value: ir.Value, order: list[int]) -> tuple[ir.Value, int] | None:
    """For grouped-query attention (GQA), the heads before they were repeated, and their number."""
    merge = producer(value, "Reshape") if order == BY_POSITION else None
    repeat = producer(merge.inputs[0], "Expand") if merge else None
    widen = producer(repeat.inputs[0], "Unsqueeze", "Reshape") if repeat else None
    if repeat is None or widen is None:
        return None
    few, many, widened, repeated = map(dims, (widen.inputs[0], value, widen.outputs[0], repeat.outputs[0]))
    if not (few and many and len(few) == 4 and isinstance(few[1], int) and isinstance(many[1], int)):
        return None
    group = many[1] // few[1]
    is_grouped = widened == [*few[:2], 1, *few[2:]] and repeated == [*few[:2], group, *few[2:]]
    return (operand(widen, 0), few[1]) if is_grouped and many == [few[0], few[1] * group, *few[2:]] else None


def flatten_heads(write: Writer, value: ir.Value, order: list[int], width: int) -> ir.Value:
    """[batch, length, heads × size]."""
    sizes = [(dims(value) or [])[axis] for axis in order]
    if order != sorted(order):
        value = write("Transpose", value, perm=order)
    elif (split := producer(value, "Reshape")) and dims(split.inputs[0]) == [*sizes[:2], width]:
        return operand(split, 0)
    return with_dims(write("Reshape", value, [0, 0, width]), [*sizes[:2], width])


def write_bias(write: Writer, terms: list[ir.Value], scores: list[Dim], count_keys: Callable[[], ir.Value]) -> ir.Value:
    """The attention bias, with four axes and a number for each key."""
    shapes = [dims(term) or [] for term in terms]
    bias = write("Sum", *terms) if len(terms) > 1 else terms[0]
    axes = max(map(len, shapes))
    if missing := ([1] if axes == len(scores) == 3 else list(range(4 - axes))):
        bias = write("Unsqueeze", bias, missing)
    return bias if any(shape[-1:] == scores[-1:] for shape in shapes) else write("Expand", bias, count_keys())


def read_in_place(node: ir.Node) -> None:
    """Take queries, keys and values out of a wider tensor by their offsets, where they were copied out of it."""
    offsets = attribute(node, "offsets", []) if node.domain == DOMAIN else []
    for index in range(len(offsets)):
        whole, start = _whole_of(operand(node, index))
        node.replace_input_with(index, whole)
        offsets[index] += start
    if offsets:
        node.attributes["offsets"] = ir.AttrInt64s("offsets", offsets)


def _whole_of(part: ir.Value) -> tuple[ir.Value, int]:
    node = producer(part, "Slice", "Split")
    if node and node.op_type == "Split" and attribute(node, "axis", 0) in (-1, 2):
        widths = [(dims(each) or [""])[-1] for each in node.outputs[: node.outputs.index(part)]]
        if all(isinstance(width, int) for width in widths):
            return operand(node, 0), sum(map(int, widths))
    if node and node.op_type == "Slice" and integers(node, 3) in ([-1], [2]):
        start = (integers(node, 1) or [-1])[0]
        if start >= 0 and (optional(node, 4) is None or integers(node, 4) == [1]):
            return operand(node, 0), start
    return part, 0
