"""Product, Convolution and Norm. Weights are unpacked to floats, and rows are rounded as the kernels round them.

Rounding a row to int16 is left out: it changes less than the order of the additions does in int8.
"""

from typing import Self

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer
from modelport.backends.onnx.kernels.functions.body import FunctionBody, joined, reshaped, row_of
from modelport.backends.onnx.kernels.functions.epilogue import activated, clipped
from modelport.backends.onnx.kernels.functions.padding import without_padding
from modelport.backends.onnx.kernels.functions.windows import like_source, window_of, write_patches
from modelport.backends.onnx.kernels.operators import BLOCK_STEPS, PANEL, TAPS_TO_POINTS, Arithmetic, NormKind
from modelport.build.quantize.groups import GROUP


def write_fields(write: Writer, numbers: ir.Value, arithmetic: Arithmetic) -> ir.Value:
    """The signed fields of 16-bit numbers, as bytes along a new last axis. They come from a table of all numbers."""
    assert arithmetic.group_bits
    base = 1 << arithmetic.group_bits
    every = write("Unsqueeze", write("Range", np.int64(0), np.int64(1 << 16), np.int64(1)), [1])
    shifted = write("Div", every, base ** np.arange(16 // arithmetic.group_bits, dtype=np.int64))
    fields = write("Sub", write("Mod", write("Add", shifted, [base // 2]), [base]), [base // 2])
    return write(
        "Gather", write("Cast", fields, to=int(ir.DataType.INT8)), write("Cast", numbers, to=int(ir.DataType.INT32))
    )


class Weights:
    """The next inputs of a body. The channels are those of one of the `taps`."""

    def __init__(self, body: FunctionBody, arithmetic: Arithmetic, outputs: ir.Value, taps: int = 1) -> None:
        self._body, self._arithmetic, self.outputs = body, arithmetic, outputs
        self._weights, self._columns, self.channels = body.inputs("weights", "columns", "channels")
        self._multipliers: ir.Value | None = None
        self.inputs = body.size(self.channels, 1) if taps == 1 else body("Mul", body.size(self.channels, 1), [taps])

    def with_multipliers(self) -> Self:
        """They are the body's next input, if this arithmetic has any."""
        if self._arithmetic is Arithmetic.INT8_BLOCKS or self._arithmetic.group_bits:
            (self._multipliers,) = self._body.inputs("multipliers")
        return self

    def by_column(self, number: int) -> ir.Value:
        """[parts, 1, outputs] of the scales, the totals or the bias."""
        write = self._body
        return write("Unsqueeze", write("Slice", row_of(write, self._columns, number), [0], self.outputs, [1]), [1])

    def unpacked(self) -> ir.Value:
        """[parts, inputs, outputs] in floats."""
        write = self._body
        if self._arithmetic.group_bits:
            return self._weight_in_groups()
        weight = write("Cast", self._weights, to=int(FLOAT))
        if self._multipliers is not None:
            in_sets = write("Reshape", weight, [0, 0, -1, BLOCK_STEPS, PANEL, 2, 2])
            multipliers = write("Unsqueeze", write("Cast", self._multipliers, to=int(FLOAT)), [3, 6])
            weight = write("Reshape", write("Mul", in_sets, multipliers), write("Shape", weight))
        weight = write("Transpose", weight, perm=[0, 2, 4, 1, 3])
        weight = write("Reshape", weight, joined(write, [0, -1], write.size(self._columns, 2)))
        weight = write("Slice", weight, [0, 0], joined(write, self.inputs, self.outputs), [1, 2])
        return write("Mul", weight, self.by_column(0)) if "int" in self._arithmetic.precision else weight

    def _weight_in_groups(self) -> ir.Value:
        """In bytes for as long as it can be, since the runtime holds every step's result while it loads the model."""
        write, columns = self._body, self._body.size(self._columns, 2)
        values = write("Transpose", write_fields(write, self._weights, self._arithmetic), perm=[0, 2, 5, 4, 1, 3])
        values = write(
            "Slice", write("Reshape", values, joined(write, [0, -1, GROUP], columns)), [0], self.outputs, [3]
        )
        multipliers = write("Transpose", write("Cast", self._multipliers, to=int(FLOAT)), perm=[0, 2, 1, 3])
        multipliers = write("Slice", write("Reshape", multipliers, [0, 0, 1, -1]), [0], self.outputs, [3])
        scales = write("Mul", multipliers, write("Unsqueeze", self.by_column(0), [1]))
        weight = write("Mul", write("Cast", values, to=int(FLOAT)), scales)
        return write("Slice", write("Reshape", weight, joined(write, [0, -1], self.outputs)), [0], self.inputs, [1])

    def smoothed(self, rows: ir.Value, channels: ir.Value, write: Writer | None = None) -> ir.Value:
        write = write or self._body
        if not self._arithmetic.rounds_rows_to_bytes:
            return rows
        return write("Add", write("Mul", rows, row_of(write, channels, 2)), row_of(write, channels, 3))

    def rounded(self, rows: ir.Value, channels: ir.Value, write: Writer | None = None) -> ir.Value:
        """The rows have three axes."""
        write = write or self._body
        if self._arithmetic is Arithmetic.BF16:
            return write("Cast", write("Cast", rows, to=int(ir.DataType.BFLOAT16)), to=int(FLOAT))
        if not self._arithmetic.rounds_rows_to_bytes:
            return rows
        rows = self.smoothed(rows, channels, write)
        low, high = write("ReduceMin", rows, [2]), write("ReduceMax", rows, [2])
        scale = write("Add", write("Div", write("Sub", high, low), np.float32(255)), np.float32(1e-30))
        integers = write("Round", write("Mul", write("Sub", rows, low), write("Reciprocal", scale)))
        return write("Add", write("Mul", integers, scale), low)


class _Operands(Weights):
    def __init__(self, body: FunctionBody, arithmetic: Arithmetic) -> None:
        (self.source,) = body.inputs("source")
        super().__init__(body, arithmetic, body.size_in("outputs"))
        self.residual, self.mask = body.inputs("residual", "mask")
        self.with_multipliers()

    def multiplied(self, rows: ir.Value) -> ir.Value:
        """[parts or 1, rows, inputs] to [parts, rows, outputs]."""
        sums = self._body("MatMul", self.rounded(rows, self.channels), self.unpacked())
        return self._body("Add", sums, self.by_column(2))


class _WinogradOperands(_Operands):
    """The window's own weights are fitted to the points', and then it is a convolution like any other."""

    def multiplied(self, rows: ir.Value) -> ir.Value:
        write = self._body
        taps = write("MatMul", np.linalg.pinv(TAPS_TO_POINTS), write("Reshape", self.unpacked(), [0, -1]))
        weight = write("Reshape", taps, joined(write, [-1], self.outputs))
        return write("Add", write("MatMul", rows, weight), row_of(write, self.by_column(2), 0))


def _normalized(body: FunctionBody, x: ir.Value, channels: ir.Value) -> ir.Value:
    kind, epsilon = body.attribute("norm"), body.attribute("epsilon", "value_float")
    last = body("Sub", body("Shape", body("Shape", x)), [1])  # A reduction of an empty tensor ignores a negative axis.

    def centre(write: FunctionBody) -> ir.Value:
        return write("Sub", x, write("ReduceMean", x, last))

    centred = body.when(body("Equal", kind, np.int64(NormKind.LAYER)), centre, x)

    def scale(write: FunctionBody) -> ir.Value:
        variance = write("ReduceMean", write("Mul", centred, centred), last)
        unit = write("Mul", centred, write("Reciprocal", write("Sqrt", write("Add", variance, epsilon))))
        return write("Add", write("Mul", unit, row_of(write, channels, 0)), row_of(write, channels, 1))

    return body.when(body("Greater", kind, np.int64(NormKind.NONE)), scale, x)


def norm(body: FunctionBody) -> list[ir.Value]:
    return [_normalized(body, *body.inputs("source", "channels"))]


def product(body: FunctionBody, arithmetic: Arithmetic, gives_norm: bool = False) -> list[ir.Value]:
    operands = _Operands(body, arithmetic)
    normed = _normalized(body, operands.source, operands.channels)
    parts = operands.multiplied(body("Reshape", normed, joined(body, [1, -1], operands.inputs)))
    first = activated(body, row_of(body, parts, 0))
    is_gated = body("Equal", body.attribute("gated"), np.int64(1))
    result = body.when(is_gated, lambda write: write("Mul", first, row_of(write, parts, -1)), first)
    result = reshaped(body, result, body("Shape", operands.source, end=-1), operands.outputs)
    result = clipped(body, body("Add", result, operands.residual))
    return [without_padding(body, each, operands.mask) for each in (result, normed)[: 1 + gives_norm]]


def convolution(body: FunctionBody, arithmetic: Arithmetic, is_winograd: bool = False) -> list[ir.Value]:
    operands, groups = (_WinogradOperands if is_winograd else _Operands)(body, arithmetic), body.size_in("groups")
    patches = write_patches(body, operands.source, window_of(body))
    taps, width = body("Shape", patches, start=3, end=5), body("Div", body.size(patches, 5), groups)
    in_groups = body(
        "Transpose", body("Reshape", patches, joined(body, [-1], taps, groups, width)), perm=[3, 0, 1, 2, 4]
    )
    parts = operands.multiplied(
        body("Reshape", in_groups, joined(body, groups, [-1], body("Mul", body("ReduceProd", taps), width)))
    )
    result = activated(body, body("Transpose", parts, perm=[1, 0, 2]))
    result = like_source(body, result, patches, operands.source, body("Mul", groups, operands.outputs))
    return [clipped(body, body("Add", result, operands.residual))]
