"""A window that slides over [batch, height, width, channels], or over [batch, width, channels]."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import NodeInput, Writer
from modelport.backends.onnx.kernels.functions.body import END, FunctionBody, joined, reshaped, row_of
from modelport.backends.onnx.kernels.functions.epilogue import activated, clipped

_ZERO, _ONE = np.int64(0), np.int64(1)


def window_of(body: FunctionBody) -> dict[str, ir.Value]:
    return {name: body.attribute(name, "value_ints") for name in ("taps", "strides", "dilations", "pads")}


def as_image(write: Writer, source: ir.Value) -> ir.Value:
    """A sequence becomes an image of one line."""
    image = write("Slice", joined(write, [1], write("Shape", source, start=1)), [-3], [END])
    return reshaped(write, source, write("Shape", source, end=1), image)


def write_patches(write: Writer, source: ir.Value, window: Mapping[str, NodeInput], fill: float = 0) -> ir.Value:
    """im2col: the patches as [batch, rows, columns, taps down, taps across, channels]."""
    result = as_image(write, source)
    # Every axis is spelt out, since ONNX Runtime goes wrong when it moves a Transpose through a Pad with `axes`.
    pads = write("Gather", joined(write, [0], window["pads"]), [0, 1, 2, 0, 0, 3, 4, 0])
    result = write("Pad", result, pads, np.float32(fill))
    for axis in (1, 0):
        taps, stride, dilation = (
            write("Gather", window[name], np.int64(axis)) for name in ("taps", "strides", "dilations")
        )
        limit = write(
            "Sub", row_of(write, write("Shape", result), 1 + axis), write("Mul", write("Sub", taps, _ONE), dilation)
        )
        starts = write("Unsqueeze", write("Range", _ZERO, limit, stride), [1])
        index = write("Add", starts, write("Mul", write("Range", _ZERO, taps, _ONE), dilation))
        result = write("Gather", result, index, axis=1 + axis)
    return write("Transpose", result, perm=[0, 1, 3, 2, 4, 5])


def like_source(write: Writer, result: ir.Value, patches: ir.Value, source: ir.Value, channels: ir.Value) -> ir.Value:
    """Gives the result the patches' positions, and as many axes as the source has."""
    without_height = write("Sub", [4], write("Shape", write("Shape", source)))
    positions = write("Slice", write("Shape", patches, start=1, end=3), without_height, [END])
    return reshaped(write, result, write("Shape", source, end=1), positions, channels)


def pooling(body: FunctionBody) -> list[ir.Value]:
    """As in ONNX Runtime, the window may overhang an input that is too small, by less than a stride."""
    (source,) = body.inputs("source")
    window = window_of(body)
    pads = body("ReduceSum", body("Reshape", window["pads"], [2, 2]), [0], keepdims=0)
    padded = body("Add", body("Shape", as_image(body, source), start=1, end=3), pads)
    overhang = body(
        "Sub", body("Add", body("Mul", body("Sub", window["taps"], _ONE), window["dilations"]), _ONE), padded
    )
    more = body("Where", body("Less", overhang, window["strides"]), body("Max", overhang, _ZERO), _ZERO)
    window["pads"] = body("Add", window["pads"], joined(body, [0, 0], more))
    patches = write_patches(body, source, window, -np.inf)
    # The largest may pass over a NaN.
    poison = body("ReduceSum", body("Where", body("IsNaN", patches), patches, np.float32(0)), [3, 4])
    result = body("Add", body("ReduceMax", patches, [3, 4]), poison)
    return [like_source(body, result, patches, source, body("Shape", source, start=-1))]


def depthwise(body: FunctionBody) -> list[ir.Value]:
    source, weights, bias = body.inputs("source", "weights", "bias")
    patches = write_patches(body, source, window_of(body))
    products = body("Mul", patches, reshaped(body, weights, body("Shape", patches, start=3)))
    result = clipped(body, activated(body, body("Add", body("ReduceSum", products, [3, 4]), bias)))
    return [like_source(body, result, patches, source, body("Shape", bias))]
