"""Convolutions and poolings with channels last. Each is written between two transposes, which then cancel."""

import dataclasses

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    constant,
    dims,
    is_op,
    operand,
    optional,
    producer,
    rank,
    replace,
    with_dims,
)
from modelport.backends.onnx.kernels.fused import new_layer, write_pending
from modelport.backends.onnx.kernels.operators import Epilogue, SlidingWindow
from modelport.backends.onnx.kernels.patterns.activations import find_activation
from modelport.backends.onnx.rewrites.channels_last import sink_past
from modelport.runtime.engines.onnx.kernels import DOMAIN

_LARGEST_WINDOW = 1 << 14


def _to_last(axes: int) -> list[int]:
    return [0, *range(2, axes), 1]


def _to_first(axes: int) -> list[int]:
    return [0, axes - 1, *range(1, axes - 1)]


def _window(node: ir.Node, taps: list[int]) -> SlidingWindow | None:
    count, padding = len(taps), attribute(node, "auto_pad", "NOTSET")
    if count not in (1, 2) or padding not in ("NOTSET", "VALID") or attribute(node, "ceil_mode"):
        return None
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads = attribute(node, "pads", [0] * 2 * count)
    if max(*taps, *strides, *dilations) > _LARGEST_WINDOW or min(pads) < 0:
        return None
    if count == 1:
        return SlidingWindow([1, *taps], [1, *strides], [1, *dilations], [0, pads[0], 0, pads[1]])
    return SlidingWindow(taps, strides, dilations, pads)


def _channels_last(write: Writer, value: ir.Value, axes: int) -> ir.Value:
    return _permuted(write("Transpose", value, perm=_to_last(axes)), value)


def _permuted(last: ir.Value, first: ir.Value) -> ir.Value:
    """Gives `last` the type and the sizes of `first`, with its channels last."""
    last.type, sizes = first.type, dims(first)
    return with_dims(last, [sizes[axis] for axis in _to_last(len(sizes))]) if sizes else last


def convolution_as_layer(node: ir.Node) -> ir.Value | None:
    weight = constant(node.inputs[1]) if is_op(node, "Conv") else None
    if weight is None or weight.dtype != np.float32 or (window := _window(node, list(weight.shape[2:]))) is None:
        return None
    bias = np.zeros(len(weight), np.float32) if optional(node, 2) is None else constant(node.inputs[2])
    if bias is None:
        return None
    write, groups = Writer(node), attribute(node, "group", 1)
    source = _channels_last(write, operand(node, 0), weight.ndim)
    matrix = np.moveaxis(weight, (0, 1), (-1, -2)).reshape(-1, len(weight))
    if groups == len(weight) > 1 and weight.shape[1] == 1:
        result = write(f"{DOMAIN}.Depthwise", source, matrix, bias, **vars(window), **Epilogue().attributes)
    elif groups == 1 and window == dataclasses.replace(window, taps=[1, 1], strides=[1, 1], pads=[0] * 4):
        result = write_pending(write, new_layer(matrix, bias), source)
    else:
        result = write_pending(write, new_layer(matrix, bias, window, groups), source)
    return write("Transpose", _permuted(result, node.outputs[0]), perm=_to_first(weight.ndim))


def _to_channels_first(value: ir.Value | None) -> ir.Node | None:
    node = producer(value, "Transpose")
    order = attribute(node, "perm") if node else None
    return node if order and len(order) in (3, 4) and order == _to_first(len(order)) else None


def keep_channels_last(node: ir.Node) -> ir.Value | None:
    """Carry a transpose past `node`, towards the next convolution."""
    swap = _to_channels_first(optional(node, 0))
    if swap and is_op(node, "MaxPool", "GlobalAveragePool"):
        result = _pooled(node, operand(swap, 0), len(attribute(swap, "perm")))
    else:
        result = sink_past(node, _to_channels_first)
    moved = producer(result, "Transpose")
    if moved and attribute(moved, "perm") == _to_first(rank(node.outputs[0]) or 0):
        _permuted(operand(moved, 0), node.outputs[0])
    return result


def _pooled(node: ir.Node, source: ir.Value, axes: int) -> ir.Value | None:
    write = Writer(node)
    if node.op_type == "GlobalAveragePool":
        return write("Transpose", write("ReduceMean", source, list(range(1, axes - 1))), perm=_to_first(axes))
    window = _window(node, attribute(node, "kernel_shape"))
    if window is None or len(node.outputs) > 1 or node.outputs[0].dtype != FLOAT:
        return None
    return write("Transpose", write(f"{DOMAIN}.Pooling", source, **vars(window)), perm=_to_first(axes))


def fuse_depthwise_epilogue(graph: ir.Graph) -> None:
    """Each depthwise convolution takes over the activation after it, which the next cleaning removes."""
    for node in graph.all_nodes():
        if (node.domain, node.op_type) == (DOMAIN, "Depthwise") and (found := find_activation(node.outputs[0])):
            end, epilogue = found
            attributes = dict(node.attributes) | epilogue.attributes
            replace(end, Writer(node)(f"{DOMAIN}.Depthwise", *node.inputs, **attributes))
