"""Convolutions with channels last. Each is written between two transposes, which then cancel."""

import dataclasses
import itertools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, attribute, constant, dims, is_op, operand, optional, with_dims
from modelport.backends.onnx.kernels.functions.body import END, joined, reshaped
from modelport.backends.onnx.kernels.fused import new_layer, write_pending
from modelport.backends.onnx.kernels.operators import POINTWISE, SlidingWindow
from modelport.runtime.core.tensors import Array

_LARGEST_WINDOW = 1 << 14
_MOST_PHASES = 16  # Of a transposed convolution in groups, which takes a layer for each.


def to_last(axes: int) -> list[int]:
    return [0, *range(2, axes), 1]


def to_first(axes: int) -> list[int]:
    return [0, axes - 1, *range(1, axes - 1)]


def permuted(last: ir.Value, first: ir.Value) -> ir.Value:
    """Gives `last` the type and the sizes of `first`, with its channels last."""
    last.type, sizes = first.type, dims(first)
    return with_dims(last, [sizes[axis] for axis in to_last(len(sizes))]) if sizes else last


def shape_of(write: Writer, value: ir.Value) -> ir.Value:
    """A constant where it can be, since the runtime cannot infer a shape through the kernels."""
    sizes = dims(value) or ["?"]
    return (
        write.constant(list(map(int, sizes))) if all(isinstance(size, int) for size in sizes) else write("Shape", value)
    )


def read_window(node: ir.Node, taps: list[int]) -> SlidingWindow | None:
    if len(taps) not in (1, 2) or attribute(node, "ceil_mode"):
        return None
    strides, dilations = (attribute(node, name, [1] * len(taps)) for name in ("strides", "dilations"))
    pads = _pads(node, [dilation * (count - 1) + 1 for count, dilation in zip(taps, dilations, strict=True)], strides)
    if pads is None or max(*taps, *strides, *dilations) > _LARGEST_WINDOW or min(pads) < 0:
        return None
    return _in_two_axes(taps, strides, dilations, pads)


def _in_two_axes(taps: list[int], strides: list[int], dilations: list[int], pads: list[int]) -> SlidingWindow:
    if len(taps) == 1:
        return SlidingWindow([1, *taps], [1, *strides], [1, *dilations], [0, pads[0], 0, pads[1]])
    return SlidingWindow(taps, strides, dilations, pads)


def _pads(node: ir.Node, reaches: list[int], strides: list[int]) -> list[int] | None:
    """None where they depend on a size that is not fixed."""
    padding = attribute(node, "auto_pad", "NOTSET")
    if not padding.startswith("SAME"):
        return list(attribute(node, "pads", [0] * 2 * len(reaches)))
    totals, sizes = [], (dims(node.inputs[0]) or ["?"] * (2 + len(reaches)))[2:]
    for size, reach, stride in zip(sizes, reaches, strides, strict=True):
        if stride > 1 and not isinstance(size, int):
            return None
        totals.append(reach - (int(size) % stride or stride) if stride > 1 else reach - 1)
    fewer, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return fewer + more if padding == "SAME_UPPER" else more + fewer


def _read_constants(node: ir.Node, op_type: str) -> tuple[Array, Array | None] | None:
    weight = constant(node.inputs[1]) if is_op(node, op_type) else None
    if weight is None or weight.dtype != np.float32 or weight.ndim not in (3, 4):
        return None
    bias = constant(optional(node, 2))
    return None if bias is None and optional(node, 2) is not None else (weight, bias)


def _channels_last(write: Writer, value: ir.Value, axes: int) -> ir.Value:
    return permuted(write("Transpose", value, perm=to_last(axes)), value)


def write_convolution(
    write: Writer, source: ir.Value, weight: Array, bias: Array | None, window: SlidingWindow, groups: int
) -> ir.Value:
    """`weight` is laid out as Conv takes it."""
    matrix = np.moveaxis(weight, (0, 1), (-1, -2)).reshape(-1, len(weight))
    is_depthwise = groups == len(weight) > 1 and weight.shape[1] == 1
    is_pointwise = groups == 1 and dataclasses.replace(window, dilations=[1, 1]) == POINTWISE
    layer = new_layer(matrix, bias, None if is_pointwise else window, 1 if is_depthwise else groups)
    return write_pending(write, dataclasses.replace(layer, is_convolution=True, is_depthwise=is_depthwise), source)


def convolution_as_layer(node: ir.Node) -> ir.Value | None:
    if (found := _read_constants(node, "Conv")) is None:
        return None
    weight, bias = found
    if (window := read_window(node, list(weight.shape[2:]))) is None:
        return None
    write = Writer(node)
    source = _channels_last(write, operand(node, 0), weight.ndim)
    result = write_convolution(write, source, weight, bias, window, attribute(node, "group", 1))
    return write("Transpose", permuted(result, node.outputs[0]), perm=to_first(weight.ndim))


@dataclass(frozen=True)
class _Phases:
    """One axis of a transposed convolution. Each input position gives `stride` results, each by a plain convolution.

    Those have `taps` and `pads`, and then `crops` are taken off either end.
    """

    stride: int
    taps: int
    pads: tuple[int, int]
    crops: tuple[int, int]


def _phases(reach: int, stride: int, before: int, after: int) -> _Phases:
    taps = -(-reach // stride)
    crops = before, taps * stride - reach + after
    saved = [min(crop // stride, taps - 1) for crop in crops]  # Whole positions need not be computed.
    pads = taps - 1 - saved[0], taps - 1 - saved[1]
    return _Phases(stride, taps, pads, (crops[0] - saved[0] * stride, crops[1] - saved[1] * stride))


def _weights_by_phase(weight: Array, axes: list[_Phases], dilations: list[int], groups: int) -> list[Array]:
    """From ConvTranspose's layout to one of Conv's for each phase."""
    inputs, outputs, *taps = weight.shape
    spread = np.zeros((inputs, outputs, *(each.taps * each.stride for each in axes)), np.float32)
    places = [slice(0, count * step, step) for count, step in zip(taps, dilations, strict=True)]
    spread[(slice(None), slice(None), *places)] = weight
    turned = (
        spread.reshape(groups, -1, *spread.shape[1:]).swapaxes(1, 2).reshape(groups * outputs, -1, *spread.shape[2:])
    )
    by_axis = [[slice(phase, None, each.stride) for phase in range(each.stride)] for each in axes]
    phases = itertools.product([slice(None)], [slice(None)], *by_axis)
    return [np.flip(turned[phase], tuple(range(2, weight.ndim))) for phase in phases]


def transposed_as_layer(node: ir.Node) -> ir.Value | None:
    found = _read_constants(node, "ConvTranspose")
    if found is None or attribute(node, "output_shape") or attribute(node, "auto_pad", "NOTSET").startswith("SAME"):
        return None
    (weight, bias), groups, count = found, attribute(node, "group", 1), found[0].ndim - 2
    strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
    pads, longer = attribute(node, "pads", [0] * 2 * count), attribute(node, "output_padding", [0] * count)
    reaches = [dilation * (taps - 1) + 1 for taps, dilation in zip(weight.shape[2:], dilations, strict=True)]
    axes = [_phases(reaches[at], strides[at], pads[at], pads[count + at] - longer[at]) for at in range(count)]
    if min(pads) < 0 or max(dilations) > 2 or (groups > 1 and np.prod(strides) > _MOST_PHASES):
        return None
    sides = [each.pads[side] for side in (0, 1) for each in axes]
    write, window = Writer(node), _in_two_axes([each.taps for each in axes], [1] * count, [1] * count, sides)
    source, kernels = (
        _channels_last(write, operand(node, 0), weight.ndim),
        _weights_by_phase(weight, axes, dilations, groups),
    )
    if groups == 1:
        repeated = None if bias is None else np.tile(bias, len(kernels))
        result = write_convolution(write, source, np.concatenate(kernels), repeated, window, 1)
    else:
        result = write(
            "Concat", *(write_convolution(write, source, each, bias, window, groups) for each in kernels), axis=-1
        )
    if (given := dims(source)) and all(isinstance(size, int) for size in given):
        positions = [int(size) + sum(each.pads) - each.taps + 1 for size, each in zip(given[1:], axes, strict=False)]
        with_dims(result, [given[0], *positions, len(kernels) * len(kernels[0])])
    result = _interleaved(write, result, strides, len(kernels[0]))
    if any(crop for each in axes for crop in each.crops):
        starts, ends = [each.crops[0] for each in axes], [-each.crops[1] or END for each in axes]
        result = write("Slice", result, starts, ends, list(range(1, 1 + count)))
    return write("Transpose", permuted(result, node.outputs[0]), perm=to_first(weight.ndim))


def _interleaved(write: Writer, phases: ir.Value, strides: list[int], channels: int) -> ir.Value:
    """The phases move from the channels to the positions."""
    leading = write("Slice", shape_of(write, phases), [0], [-1])
    shape = joined(write, write("Mul", leading, [1, *strides]), [channels])
    if len(strides) == 2 and strides[0] > 1:
        lines = reshaped(write, phases, leading, [strides[0], strides[1] * channels])
        phases = write("Transpose", lines, perm=[0, 1, 3, 2, 4])
    return write("Reshape", phases, shape, allowzero=1)
