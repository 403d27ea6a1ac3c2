"""Rules that remove operators which change nothing, or merge neighbours into one."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Rule,
    Writer,
    attribute,
    constant,
    dims,
    integers,
    is_constant,
    is_op,
    operand,
    opset,
    optional,
    producer,
    rank,
    scalar,
)
from modelport.backends.onnx.graph.shapes import sizes

_Type = ir.DataType
# Casting to one of these and on to anything else is the same as casting there at once.
_HOLDS_EXACTLY = {
    _Type.FLOAT: (_Type.DOUBLE,),
    _Type.FLOAT16: (_Type.FLOAT, _Type.DOUBLE),
    _Type.INT32: (_Type.INT64,),
    _Type.BOOL: (_Type.INT32, _Type.INT64, _Type.FLOAT),
}


def drop_no_op(node: ir.Node) -> ir.Value | None:
    if node.domain != "" or not node.inputs or (source := node.inputs[0]) is None:
        return None
    output = node.outputs[0]
    same_shape = source.shape is not None and dims(source) == dims(output)
    match node.op_type:
        case "Identity":
            idle = not output.is_graph_output()
        case "Cast":
            idle = source.dtype == attribute(node, "to")
        case "Reshape" | "Expand" | "Flatten":
            idle = same_shape
        case "Concat":
            idle = len(node.inputs) == 1
        case "Transpose":
            order = attribute(node, "perm")
            idle = order is not None and order == sorted(order)
        case "Mul" | "Div" | "Pow":
            idle = same_shape and scalar(node.inputs[1]) == 1
        case "Pad":
            idle = (pads := integers(node, 1, "pads")) is not None and not any(pads)
        case "Slice":
            idle = _takes_everything(node)
        case _:
            idle = False
    return source if idle else None


def _takes_everything(node: ir.Node) -> bool:
    starts, ends = integers(node, 1, "starts"), integers(node, 2, "ends")
    steps = [1] if optional(node, 4) is None else integers(node, 4)
    return bool(starts and ends and steps and not any(starts) and min(ends) >= 2**62 and set(steps) == {1})


def merge_casts(node: ir.Node) -> ir.Value | None:
    if is_op(node, "CastLike") and (dtype := operand(node, 1).dtype) is not None:
        return Writer(node)("Cast", node.inputs[0], to=int(dtype))
    if not is_op(node, "Cast") or (inner := producer(node.inputs[0], "Cast")) is None:
        return None
    source = operand(inner, 0)
    if source.dtype is None or attribute(inner, "to") not in _HOLDS_EXACTLY.get(source.dtype, ()):
        return None
    return Writer(node)("Cast", source, to=attribute(node, "to"))


def merge_transposes(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "Transpose") or (inner := producer(node.inputs[0], "Transpose")) is None:
        return None
    first, second = attribute(inner, "perm"), attribute(node, "perm")
    if first is None or second is None:
        return None
    return Writer(node)("Transpose", inner.inputs[0], perm=[first[axis] for axis in second])


def fix_reshape_target(node: ir.Node) -> ir.Value | None:
    """A target computed from shapes becomes a constant, with 0 for "as the input" and -1 for "the rest"."""
    if not is_op(node, "Reshape") or is_constant(node.inputs[1]) or sizes(node.inputs[1]) is None:
        return None
    source, result = dims(node.inputs[0]), dims(node.outputs[0])
    if source is None or result is None or 0 in result:
        return None
    target = [dim if isinstance(dim, int) else 0 if source[i : i + 1] == [dim] else -1 for i, dim in enumerate(result)]
    # "The rest" of an empty tensor is undefined, so it may stand beside a copied axis only if it already did.
    had_rest = -1 in list(np.ravel(np.asarray(sizes(node.inputs[1]))))
    if target.count(-1) > 1 or (-1 in target and 0 in target and not had_rest):
        return None
    return Writer(node)("Reshape", node.inputs[0], target)


def merge_reshapes(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "Reshape", "Squeeze", "Unsqueeze"):
        return None
    inner = producer(node.inputs[0], "Reshape", "Squeeze", "Unsqueeze", "Flatten")
    if inner is None:
        return None
    source = operand(inner, 0)
    if source.shape is not None and dims(source) == dims(node.outputs[0]):
        return source
    target = integers(node, 1) if is_op(node, "Reshape") else None
    return Writer(node)("Reshape", source, node.inputs[1]) if target and 0 not in target else None


def fold_batch_norm(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "BatchNormalization") or len(node.outputs) > 1 or attribute(node, "training_mode"):
        return None
    conv = producer(node.inputs[0], "Conv")
    if conv is None or len(conv.outputs[0].uses()) > 1 or (weight := constant(conv.inputs[1])) is None:
        return None
    bias = np.zeros(1) if optional(conv, 2) is None else constant(conv.inputs[2])
    statistics = [array.astype(np.float64) for value in node.inputs[1:] if (array := constant(value)) is not None]
    if bias is None or len(statistics) != 4 or weight.dtype != np.float32:
        return None
    scale, shift, mean, variance = statistics
    gain = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
    scaled = (weight * gain.reshape(-1, *[1] * (weight.ndim - 1))).astype(np.float32)
    shifted = ((bias - mean) * gain + shift).astype(np.float32)
    return Writer(node)("Conv", conv.inputs[0], scaled, shifted, **conv.attributes)


def swap_last_axes(node: ir.Node) -> ir.Value | None:
    """The dynamo exporter flattens the leading axes around a transposition of the last two."""
    swap = producer(node.inputs[0], "Transpose") if is_op(node, "Reshape") else None
    flatten = producer(swap.inputs[0], "Reshape") if swap and attribute(swap, "perm") == [0, 2, 1] else None
    if flatten is None:
        return None
    source, flat = dims(flatten.inputs[0]), dims(flatten.outputs[0])
    if source is None or flat is None or source[-2:] != flat[1:]:
        return None
    order = [*range(len(source) - 2), len(source) - 1, len(source) - 2]
    if dims(node.outputs[0]) != [source[axis] for axis in order]:
        return None
    return Writer(node)("Transpose", flatten.inputs[0], perm=order)


def sum_squares(node: ir.Node) -> ir.Value | None:
    """Both spellings of a power spectrum become one operator: the square of a norm, and the sum of squares."""
    if _is_square(node) and (norm := producer(node.inputs[0], "ReduceL2")):
        return Writer(node)("ReduceSumSquare", *norm.inputs, **norm.attributes)
    if not is_op(node, "ReduceSum") or attribute(node, "noop_with_empty_axes") or opset(node) < 18:
        return None
    square = producer(node.inputs[0], "Pow")
    if square is None or not _is_square(square):
        return None
    return Writer(node)("ReduceSumSquare", square.inputs[0], *node.inputs[1:], **node.attributes)


def _is_square(node: ir.Node) -> bool:
    is_power = is_op(node, "Pow") and operand(node, 0).dtype == FLOAT
    return is_power and scalar(node.inputs[1]) == 2 and rank(node.inputs[1]) == 0


RULES: tuple[Rule, ...] = (
    drop_no_op, merge_casts, merge_transposes, fix_reshape_target, swap_last_axes, merge_reshapes, fold_batch_norm,
    sum_squares,
)  # fmt: skip
