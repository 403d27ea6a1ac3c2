"""Spectrum, as a product with the Fourier basis. The runtime computes the basis once, when it loads the model."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT
from modelport.backends.onnx.kernels.functions.body import END, FunctionBody, joined, row_of

_ZERO, _ONE = np.int64(0), np.int64(1)
_DOUBLE = int(ir.DataType.DOUBLE)


def spectrum(body: FunctionBody) -> list[ir.Value]:
    signal, window = body.inputs("signal", "window")
    length, bins = body.attribute("length"), body.size_in("bins")
    points = body("Range", _ZERO, length, _ONE)
    limit = body("Add", body("Sub", row_of(body, body("Shape", signal), 1), length), _ONE)
    index = body("Add", body("Unsqueeze", points, [1]), body("Range", _ZERO, limit, body.attribute("hop")))
    frames = body("Mul", body("Gather", signal, index, axis=1), body("Unsqueeze", window, [1]))
    parts = body("MatMul", _basis(body, points, length, bins), frames)

    def power(write: FunctionBody) -> ir.Value:
        squares = write("Mul", parts, parts)
        return write("Add", write("Slice", squares, [0], bins, [1]), write("Slice", squares, bins, [END], [1]))

    # Both sides go through a reshaping to sizes that are not known ahead, or the runtime would find them at odds.
    flat = body("Reshape", parts, [-1])
    result = body.when(
        body("Equal", body.attribute("power"), _ONE), lambda write: write("Reshape", power(write), [-1]), flat
    )
    rows = body("Mul", bins, body("Sub", [2], body.size_in("power")))
    return [body("Reshape", result, joined(body, body.size(signal, 0), rows, body.size(index, 1)), allowzero=1)]


def _basis(body: FunctionBody, points: ir.Value, length: ir.Value, bins: ir.Value) -> ir.Value:
    """[2 · bins, length], with exact zeros: the phase of a real bin hangs on them."""
    share = body("Div", body("Cast", points, to=_DOUBLE), body("Cast", length, to=_DOUBLE))
    angles = body("Mul", share, np.float64(-2 * math.pi))
    turns = body("Mod", body("Mul", body("Unsqueeze", body("Slice", points, [0], bins), [1]), points), length)
    halves = []
    for phase in (math.pi / 2, 0):
        circle = body("Cast", body("Sin", body("Add", angles, np.float64(phase))), to=int(FLOAT))
        circle = body("Where", body("Less", body("Abs", circle), np.float32(1e-12)), np.float32(0), circle)
        halves.append(body("Gather", circle, turns))
    return joined(body, *halves)
