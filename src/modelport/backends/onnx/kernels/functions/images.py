"""Means, Moments and Resample, on tensors with their channels last."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT
from modelport.backends.onnx.kernels.functions.body import FunctionBody, joined, reshaped, row_of

_INT64 = int(ir.DataType.INT64)


def _for_each_channel(body: FunctionBody, values: ir.Value, source: ir.Value) -> ir.Value:
    """With the source's axes, and one position."""
    ones = body("Expand", [1], body("Sub", body("Shape", body("Shape", source)), [2]))
    return reshaped(body, values, body("Shape", source, end=1), ones, body("Shape", source, start=-1))


def _by_position(body: FunctionBody, source: ir.Value, *last: ir.Value) -> ir.Value:
    positions = body("ReduceProd", body("Shape", source, start=1, end=-1))
    return reshaped(body, source, body("Shape", source, end=1), positions, *last)


def means(body: FunctionBody) -> list[ir.Value]:
    (source,) = body.inputs("source")
    rows = _by_position(body, source, body("Shape", source, start=-1))
    rows = body.when(
        body("Equal", body.attribute("squared"), np.int64(1)), lambda write: write("Mul", rows, rows), rows
    )
    return [_for_each_channel(body, body("ReduceMean", rows, [1]), source)]


def moments(body: FunctionBody) -> list[ir.Value]:
    source, channels = body.inputs("source", "channels")
    scale, shift = row_of(body, channels, 0), row_of(body, channels, 1)
    groups = body.size_in("groups")
    width = body("Div", body("Shape", scale), groups)
    grouped = body("Cast", _by_position(body, source, groups, width), to=int(ir.DataType.DOUBLE))
    mean = body("ReduceMean", grouped, [1, 3])
    centred = body("Sub", grouped, mean)
    variance = body("Cast", body("ReduceMean", body("Mul", centred, centred), [1, 3]), to=int(FLOAT))
    inverse = body("Reciprocal", body("Sqrt", body("Add", variance, body.attribute("epsilon", "value_float"))))
    spread = [
        body("Tile", each, joined(body, [1, 1, 1], width)) for each in (body("Cast", mean, to=int(FLOAT)), inverse)
    ]
    mean, inverse = (_for_each_channel(body, each, source) for each in spread)
    gain = body("Mul", inverse, scale)
    return [gain, body("Sub", shift, body("Mul", mean, gain))]


def resample(body: FunctionBody) -> list[ir.Value]:
    x, *all_places = body.inputs("source", "heights", "widths")
    for axis, given in enumerate(all_places, 1):
        last = body("Cast", body("Sub", body.size(x, axis), [1]), to=int(FLOAT))
        places = body("Min", body("Max", given, np.float32(0)), last)
        below, above = (
            body("Gather", x, body("Cast", body(op, places), to=_INT64), axis=axis) for op in ("Floor", "Ceil")
        )
        share = body("Unsqueeze", body("Sub", places, body("Floor", places)), list(range(1, 4 - axis)))
        mixed = body("Add", body("Mul", below, body("Sub", np.float32(1), share)), body("Mul", above, share))
        x = body("Where", body("Equal", share, np.float32(0)), below, mixed)
    return [x]
