"""Keep the channels last from one convolution to the next, by carrying each transpose past what lies between."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    attribute_values,
    constant,
    dims,
    discard,
    integers,
    is_op,
    only_consumer,
    operand,
    optional,
    producer,
    rank,
    replace,
    split_constant,
    with_dims,
)
from modelport.backends.onnx.graph.shapes import sizes as known_sizes
from modelport.backends.onnx.kernels.functions.body import reshaped
from modelport.backends.onnx.kernels.operators import SlidingWindow
from modelport.backends.onnx.kernels.patterns.convolutions import (
    permuted,
    read_window,
    shape_of,
    to_first,
    write_convolution,
)
from modelport.backends.onnx.rewrites.channels_last import sink_past
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import DOMAIN

_REDUCTIONS = {"ReduceMean": 0, "ReduceSum": 0, "ReduceSumSquare": 1, "ReduceL2": 1}  # Whether it squares.
_CONVENTIONS = ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")


def _to_channels_first(value: ir.Value | None) -> ir.Node | None:
    node = producer(value, "Transpose")
    order = attribute(node, "perm") if node else None
    return node if order and len(order) in (3, 4) and order == to_first(len(order)) else None


def keep_channels_last(node: ir.Node) -> ir.Value | None:
    swap = _to_channels_first(optional(node, 0))
    if swap and node.domain == "" and operand(node, 0).dtype == FLOAT:
        source, order = operand(swap, 0), attribute(swap, "perm")
        if node.op_type == "Shape":
            wanted = order[attribute(node, "start") : attribute(node, "end")]
            return Writer(node)("Gather", Writer(node)("Shape", source), wanted)
        if _group_norm(node, source, order):
            return None
        if (flat := _flattened(node, source)) is not None:
            return Writer(node)("Transpose", permuted(flat, node.outputs[0]), perm=to_first(3))
        if len(node.outputs) == 1 and (result := _in_kernel(node, source, len(order))) is not None:
            return Writer(node)("Transpose", permuted(result, node.outputs[0]), perm=order)
    result = sink_past(node, _to_channels_first)
    moved = producer(result, "Transpose")
    if moved and attribute(moved, "perm") == to_first(rank(node.outputs[0]) or 0):
        made = operand(moved, 0).producer()
        assert made is not None
        for last, first in zip(made.outputs, node.outputs, strict=True):
            permuted(last, first)
    return result


def _in_kernel(node: ir.Node, source: ir.Value, axes: int) -> ir.Value | None:
    write, channels = Writer(node), (dims(source) or ["?"])[-1]
    if node.op_type == "GlobalAveragePool":
        return write(f"{DOMAIN}.Means", source, squared=0)
    if node.op_type == "Resize":
        return _resized(node, source, axes)
    window = read_window(node, attribute(node, "kernel_shape")) if is_op(node, "MaxPool", "AveragePool") else None
    if window and node.op_type == "MaxPool":
        return write(f"{DOMAIN}.Pooling", source, **vars(window))
    if (
        window
        and isinstance(channels, int)
        and _always_fits(window, source)
        and (attribute(node, "count_include_pad") or not any(window.pads))
    ):
        weight = np.full((channels, 1, *window.taps), 1 / np.prod(window.taps), np.float32)
        return write_convolution(write, source, weight, None, window, channels)
    return None


def _always_fits(window: SlidingWindow, source: ir.Value) -> bool:
    """Where an average's window overhangs a small input, it divides by fewer than its taps."""
    sizes = [1, *(dims(source) or [])[1:-1]][-2:]
    for axis, size in enumerate(sizes):
        padded = (size if isinstance(size, int) else 1) + window.pads[axis] + window.pads[axis + 2]
        if padded < window.dilations[axis] * (window.taps[axis] - 1) + 1:
            return False
    return True


def reduction_as_kernel(node: ir.Node) -> ir.Value | None:
    """A mean, a sum or a length over all the positions of a tensor with its channels last."""
    axes, sizes = integers(node, 1, "axes") if is_op(node, *_REDUCTIONS) else None, dims(optional(node, 0)) or []
    if not axes or len(sizes) not in (3, 4) or operand(node, 0).dtype != FLOAT:
        return None
    if sorted(axis % len(sizes) for axis in axes) != list(range(1, len(sizes) - 1)):
        return None
    write, source, kept = Writer(node), operand(node, 0), [sizes[0], *[1] * len(axes), sizes[-1]]
    if node.op_type != "ReduceMean" and not all(isinstance(size, int) and size for size in sizes[1:-1]):
        return None  # A sum over no positions is zero, which no mean gives.
    result = with_dims(write(f"{DOMAIN}.Means", source, squared=_REDUCTIONS[node.op_type]), kept)
    if node.op_type != "ReduceMean":
        result = with_dims(write("Mul", result, np.float32(math.prod(map(int, sizes[1:-1])))), kept)
    if node.op_type == "ReduceL2":
        result = with_dims(write("Sqrt", result), kept)
    return result if attribute(node, "keepdims", 1) else write("Squeeze", result, axes)


def _flattened(node: ir.Node, source: ir.Value) -> ir.Value | None:
    """An image's positions as one axis, with the channels still last."""
    given, result = dims(node.inputs[0]) or [], dims(node.outputs[0]) or []
    if node.op_type != "Reshape" or (len(given), len(result)) != (4, 3) or given[:2] != result[:2]:
        return None
    write = Writer(node)
    shape = shape_of(write, source)
    positions = write("ReduceProd", write("Slice", shape, [1], [3]))
    return reshaped(write, source, write("Gather", shape, [0]), positions, write("Gather", shape, [3]))


def _resized(node: ir.Node, source: ir.Value, axes: int) -> ir.Value | None:
    """The node itself resizes a ramp along each axis, and so tells where it reads, whatever its convention."""
    settings, scales, sizes = attribute_values(node), optional(node, 2), optional(node, 3)
    is_usual = settings.get("coordinate_transformation_mode", "half_pixel") in _CONVENTIONS
    is_usual &= settings.get("keep_aspect_ratio_policy", "stretch") == "stretch" and not settings.get("antialias")
    if not is_usual or settings.get("mode", "nearest") == "cubic" or "axes" in settings:
        return None
    if not _keeps_batch_and_channels(node):
        return None
    write, places = Writer(node), []
    for axis in range(2, axes):
        length = write("Gather", shape_of(write, source), np.int64(axis - 1))
        ramp = write("Range", np.float32(0), write("Cast", length, to=int(FLOAT)), np.float32(1))
        own: list[ir.Value | None]
        if sizes is None:
            own = [write("Concat", np.ones(1, np.float32), write("Gather", scales, [axis]), axis=0)]
        else:
            own = [None, write("Concat", [1], write("Gather", sizes, [axis]), axis=0)]
        row = with_dims(write("Unsqueeze", ramp, [0]), [1, "?"])
        places.append(write("Squeeze", write("Resize", row, None, *own, **settings), [0]))
    if axes == 4:
        return write(f"{DOMAIN}.Resample", source, *places)
    return write(
        "Squeeze", write(f"{DOMAIN}.Resample", write("Unsqueeze", source, [1]), np.zeros(1, np.float32), *places), [1]
    )


def _keeps_batch_and_channels(resize: ir.Node) -> bool:
    if optional(resize, 3) is None:
        scales = constant(optional(resize, 2))
        return scales is not None and scales[:2].tolist() == [1, 1]
    wanted, given = known_sizes(resize.inputs[3]), dims(resize.inputs[0])
    if wanted is None and (concat := producer(resize.inputs[3], "Concat")):
        wanted = known_sizes(concat.inputs[0])
    return wanted is not None and given is not None and list(wanted[:2]) == given[:2]


def _group_norm(node: ir.Node, source: ir.Value, order: list[int]) -> bool:
    """It becomes its moments, and arithmetic that can join a chain."""
    sizes = dims(source)
    if not sizes or not isinstance(channels := sizes[-1], int) or (found := _read_norm(node, channels)) is None:
        return False
    norm, end, groups = found
    scale, shift = constant(norm.inputs[1]), constant(norm.inputs[2])
    if scale is None or shift is None or channels % groups:
        return False
    end, scale, shift = _with_affine(end, *(each.repeat(channels // len(each)) for each in (scale, shift)))
    write, epsilon = Writer(node), attribute(norm, "epsilon", 1e-5)
    moments = write.several(2, f"{DOMAIN}.Moments", source, np.stack([scale, shift]), groups=groups, epsilon=epsilon)
    gain, offset = (with_dims(each, [sizes[0], *[1] * (len(sizes) - 2), channels]) for each in moments)
    result = source
    for op_type, term in (("Mul", gain), ("Add", offset)):
        result = with_dims(write(op_type, result, term), sizes)
    last = end.producer()
    assert last is not None
    replace(end, write("Transpose", result, perm=order))
    discard(last)
    return True


def _read_norm(node: ir.Node, channels: int) -> tuple[ir.Node, ir.Value, int] | None:
    """The node with the scales, the result and the groups. PyTorch spells it as an instance norm of the groups."""
    if node.op_type == "InstanceNormalization":
        return node, node.outputs[0], channels
    if node.op_type == "GroupNormalization":
        return node, node.outputs[0], attribute(node, "num_groups")
    norm = only_consumer(node.outputs[0], "InstanceNormalization") if node.op_type == "Reshape" else None
    restore = only_consumer(norm.outputs[0], "Reshape") if norm else None
    given, grouped = dims(node.inputs[0]), dims(node.outputs[0])
    if norm is None or restore is None or not given or not grouped or dims(restore.outputs[0]) != given:
        return None
    return (norm, restore.outputs[0], grouped[1]) if grouped[0] == given[0] and isinstance(grouped[1], int) else None


def _with_affine(end: ir.Value, scale: Array, shift: Array) -> tuple[ir.Value, Array, Array]:
    """Takes in the scales and shifts for each channel that follow."""
    axes = rank(end) or 0
    while (node := only_consumer(end, "Mul", "Add")) and (split := split_constant(node)):
        term = split[1]
        if term.ndim > axes or term.size != len(scale) or term.shape[1 - axes :] != (len(scale), *[1] * (axes - 2)):
            break
        term = term.ravel()
        scale, shift = (scale * term, shift * term) if node.op_type == "Mul" else (scale, shift + term)
        end = node.outputs[0]
    return end, scale, shift


def spell_out_batch_norm(node: ir.Node) -> ir.Value | None:
    """One that follows no convolution becomes a product and a sum, which can join a chain."""
    if not is_op(node, "BatchNormalization") or len(node.outputs) > 1 or attribute(node, "training_mode"):
        return None
    statistics = [array.astype(np.float64) for value in node.inputs[1:] if (array := constant(value)) is not None]
    sizes = dims(node.inputs[0])
    if len(statistics) != 4 or not sizes or operand(node, 0).dtype != FLOAT:
        return None
    scale, shift, mean, variance = (each.reshape(-1, *[1] * (len(sizes) - 2)) for each in statistics)
    gain, write = scale / np.sqrt(variance + attribute(node, "epsilon", 1e-5)), Writer(node)
    scaled = with_dims(write("Mul", node.inputs[0], gain.astype(np.float32)), sizes)
    return write("Add", scaled, (shift - mean * gain).astype(np.float32))


def shield_resizing(graph: ir.Graph) -> None:
    """Keep ONNX Runtime from moving our transposes through a Resize, most of whose modes need the channels first."""
    for node in [node for node in graph.all_nodes() if is_op(node, "Resize") and rank(node.inputs[0]) != 2]:
        write, source = Writer(node), operand(node, 0)
        restored = write("Reshape", write("Flatten", source), write("Shape", source), allowzero=1)
        node.replace_input_with(0, restored)
