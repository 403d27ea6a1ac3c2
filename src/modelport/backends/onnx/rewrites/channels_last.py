"""Undo a channels-last translation, in which every convolution and pooling sits between two transposes.

Each transpose that follows one is carried down the graph until it meets the one before the next, and they cancel.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    Writer,
    attribute,
    constant,
    dims,
    integers,
    is_op,
    only_consumer,
    operand,
    optional,
    producer,
    rank,
    replace,
    rewrite,
    scalar,
    split_constant,
)
from modelport.backends.onnx.rewrites import simplify
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.runtime.core.tensors import Array

_ELEMENTWISE = (
    "Abs", "Add", "Cast", "Clip", "Div", "Elu", "Erf", "Exp", "Greater", "HardSigmoid", "HardSwish", "LeakyRelu",
    "Less", "Log", "Max", "Min", "Mul", "Neg", "Not", "Pow", "PRelu", "Reciprocal", "Relu", "Selu", "Sigmoid",
    "Softplus", "Sqrt", "Sin", "Cos", "Mish", "Softsign", "Swish", "GreaterOrEqual", "LessOrEqual",
    "Sub", "Sum", "Tanh", "Where",
)  # fmt: skip
_REDUCTIONS = ("ReduceMean", "ReduceMax", "ReduceMin", "ReduceSum", "ReduceL2", "ReduceSumSquare")

Carried: TypeAlias = Callable[[ir.Value | None], ir.Node | None]


def restore_channels_first(model: ir.Model) -> None:
    """The shapes must be settled. Rules see nodes in order, so one sweep carries a transpose as far as it can go."""
    rewrite(model, _sink, simplify.merge_transposes, simplify.drop_no_op)
    settle(model)
    rewrite(model, _hard_sigmoid)  # First, or its shift would be folded into a bias.
    rewrite(model, _fold_into_conv, fold_padding, _global_pool, _keep_pooled)


def _trailing(value: ir.Value | None) -> ir.Node | None:
    """The transpose that makes `value`, if it moves the channels from second place to last."""
    node = producer(value, "Transpose")
    order = attribute(node, "perm") if node else None
    return node if order and len(order) > 2 and order == [0, *range(2, len(order)), 1] else None


def _sink(node: ir.Node) -> ir.Value | None:
    return sink_past(node, _trailing)


def sink_past(node: ir.Node, carried: Carried) -> ir.Value | None:
    """The node done before a transpose, where it was done after it. `carried` finds the transposes to be moved."""
    is_gelu = node.op_type == "Gelu" and node.domain in ("", CONTRIB)
    anywhere = is_gelu or is_op(node, *_ELEMENTWISE, "Concat")
    swap = next(filter(None, map(carried, node.inputs if anywhere else node.inputs[:1])), None)
    if swap is None or (node.domain != "" and not is_gelu):
        return None
    order, write, source = attribute(swap, "perm"), Writer(node), operand(swap, 0)
    if anywhere:
        if not all(value is None or _can_move(value, len(order)) for value in node.inputs):
            return None
        moved = [None if value is None else _moved_back(write, value, order, carried) for value in node.inputs]
        settings = {"axis": order[attribute(node, "axis")]} if node.op_type == "Concat" else dict(node.attributes)
        return write("Transpose", write(f"{node.domain}.{node.op_type}", *moved, **settings), perm=order)
    if node.op_type == "Pad" and (pads := integers(node, 1)) and optional(node, 3) is None:
        pads = np.reshape(pads, (2, -1))[:, np.argsort(order)].ravel().tolist()
        return write("Transpose", write("Pad", source, pads, *node.inputs[2:], **node.attributes), perm=order)
    if node.op_type == "Slice" and (axes := integers(node, 3)):
        sliced = write("Slice", source, *node.inputs[1:3], [order[axis] for axis in axes], *node.inputs[4:])
        return write("Transpose", sliced, perm=order)
    if node.op_type == "Split":
        settings = {**node.attributes, "axis": order[attribute(node, "axis", 0)]}
        parts = write.several(len(node.outputs), "Split", source, *node.inputs[1:], **settings)
        for output, part in zip(node.outputs[1:], parts[1:], strict=True):
            replace(output, write("Transpose", part, perm=order))
        return write("Transpose", parts[0], perm=order)
    if node.op_type in (*_REDUCTIONS, "Squeeze") and (axes := integers(node, 1, "axes")):
        gone = sorted(order[axis] for axis in axes)
        keeps = node.op_type != "Squeeze" and attribute(node, "keepdims", 1)
        reduced = write.along(node.op_type, source, gone, **({} if node.op_type == "Squeeze" else {"keepdims": keeps}))
        rest = order if keeps else np.argsort(np.argsort([axis for axis in order if axis not in gone])).tolist()
        return reduced if rest == sorted(rest) else write("Transpose", reduced, perm=rest)
    if node.op_type == "Unsqueeze" and order[-1] == 1 and (axes := integers(node, 1, "axes")) and len(axes) == 1:
        axis = axes[0] % (len(order) + 1)  # A 1-D convolution is written as a 2-D one, with a new axis of space.
        if 0 < axis < len(order):
            wider = write.along("Unsqueeze", source, [axis + 1])
            return write("Transpose", wider, perm=[0, *range(2, len(order) + 1), 1])
    return None


def _can_move(value: ir.Value, count: int) -> bool:
    size = rank(value)
    return size is not None and (size in (0, count) or (size < count and constant(value) is not None))


def _moved_back(write: Writer, value: ir.Value, order: list[int], carried: Carried) -> ir.Value | Array:
    back = np.argsort(order).tolist()
    if rank(value) == 0:
        return value
    if (array := constant(value)) is not None:
        return np.ascontiguousarray(array.reshape([1] * (len(order) - array.ndim) + list(array.shape)).transpose(back))
    swap = carried(value)
    return operand(swap, 0) if swap else write("Transpose", value, perm=back)


def _fold_into_conv(node: ir.Node) -> ir.Value | None:
    """A bias and a batch norm arrive as sums and products with one number a channel."""
    if not is_op(node, "Add", "Mul", "Sub") or (parts := split_constant(node)) is None:
        return None
    source, array = parts
    conv = producer(source, "Conv")
    if conv is None or only_consumer(source, node.op_type) is None or (weight := constant(conv.inputs[1])) is None:
        return None
    bias = np.zeros(len(weight), weight.dtype) if optional(conv, 2) is None else constant(conv.inputs[2])
    by_channel = array.shape == (1, len(weight), *[1] * (weight.ndim - 2)) or array.shape == ()
    if (
        bias is None
        or not by_channel
        or weight.dtype != np.float32
        or (node.op_type == "Sub" and source is not node.inputs[0])
    ):
        return None
    if node.op_type == "Mul":
        weight, bias = weight * array.reshape(-1, *[1] * (weight.ndim - 1)), bias * array.ravel()
        return Writer(node)("Conv", conv.inputs[0], weight, bias, **conv.attributes)
    bias = bias + array.ravel() if node.op_type == "Add" else bias - array.ravel()
    return Writer(node)("Conv", *conv.inputs[:2], bias, **conv.attributes)


def fold_padding(node: ir.Node) -> ir.Value | None:
    pad = producer(node.inputs[0], "Pad") if is_op(node, "Conv") else None
    if pad is None or attribute(pad, "mode", "constant") != "constant" or not (pads := integers(pad, 1)):
        return None
    sides, fill = np.reshape(pads, (2, -1)), optional(pad, 2)
    is_plain = (fill is None or scalar(fill) == 0) and optional(pad, 3) is None and sides.min() >= 0
    if not is_plain or sides[:, :2].any() or attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    total = (sides[:, 2:].ravel() + attribute(node, "pads", 0)).tolist()
    settings = {name: each for name, each in node.attributes.items() if name != "auto_pad"} | {"pads": total}
    return Writer(node)("Conv", pad.inputs[0], *node.inputs[1:], **settings)


def _global_pool(node: ir.Node) -> ir.Value | None:
    """Runtimes keep their blocked layout through a pooling, but not through a mean."""
    if not is_op(node, "ReduceMean") or rank(node.inputs[0]) != 4 or integers(node, 1, "axes") != [2, 3]:
        return None
    if not ((dtype := operand(node, 0).dtype) and dtype == ir.DataType.FLOAT):
        return None
    pooled = Writer(node)("GlobalAveragePool", node.inputs[0])
    return pooled if attribute(node, "keepdims", 1) else Writer(node)("Flatten", pooled)


def _keep_pooled(node: ir.Node) -> ir.Value | None:
    """Squeeze-and-excitation flattens a pooling, and then gives it its axes of space back."""
    reshape = producer(node.inputs[0], "Reshape") if is_op(node, "Transpose") else None
    flatten = producer(reshape.inputs[0], "Flatten") if reshape else None
    pool = producer(flatten.inputs[0], "GlobalAveragePool") if flatten else None
    if pool is None or attribute(node, "perm") != [0, 3, 1, 2]:
        return None
    source, result = dims(pool.inputs[0]), dims(node.outputs[0])
    return pool.outputs[0] if source and result and result[1:] == [source[1], 1, 1] else None


def _hard_sigmoid(node: ir.Node) -> ir.Value | None:
    """Keras spells it relu6(x + 3) / 6."""
    if not is_op(node, "Mul", "Div") or (parts := split_constant(node)) is None or parts[1].dtype != np.float32:
        return None
    clip, factor = producer(parts[0], "Clip"), parts[1]
    is_sixth = factor.size == 1 and (
        np.isclose(factor, 1 / 6, 1e-7, 0) if node.op_type == "Mul" else scalar(node.inputs[1]) == 6
    )
    if clip is None or not is_sixth or (scalar(optional(clip, 1)), scalar(optional(clip, 2))) != (0, 6):
        return None
    shift = producer(clip.inputs[0], "Add")
    moved = split_constant(shift) if shift else None
    if moved is None or moved[1].ravel().tolist() != [3] or dims(moved[0]) != dims(node.outputs[0]):
        return None
    return Writer(node)("HardSigmoid", moved[0], alpha=1 / 6, beta=0.5)
