"""The positions that lie after the end of their sequence."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer
from modelport.backends.onnx.kernels.functions.body import FunctionBody, joined, reshaped

_INT64 = int(ir.DataType.INT64)


def _is_live(write: Writer, mask: ir.Value) -> ir.Value:
    """[batch, length]: up to the last position that the mask keeps, or all if it keeps none."""
    sizes = write("Slice", joined(write, [1, 1], write("Shape", mask)), [-2], [2**62])
    kept = write("Cast", write("Not", write("Equal", reshaped(write, mask, sizes), np.int64(0))), to=_INT64)
    to_come = write("CumSum", kept, np.int64(1), reverse=1)
    keeps_none = write("Equal", write("ReduceSum", kept, [1]), np.int64(0))
    return write("Or", write("Greater", to_come, np.int64(0)), keeps_none)


def _filled(write: Writer, value: ir.Value, live: ir.Value, fill: ir.Value | np.generic) -> ir.Value:
    extra_axes = write("Max", write("Sub", write("Shape", write("Shape", value)), [2]), [0])
    live = reshaped(write, live, write("Shape", live), write("Expand", [1], extra_axes))
    return reshaped(write, write("Where", live, value, fill), write("Shape", value))


def without_padding(body: FunctionBody, value: ir.Value, mask: ir.Value) -> ir.Value:
    """The value with zeros at the padding, unless the mask is a scalar."""
    has_mask = body("Greater", body("Size", body("Shape", mask)), np.int64(0))
    return body.when(has_mask, lambda write: _filled(write, value, _is_live(write, mask), np.float32(0)), value)


def clear_padding(body: FunctionBody) -> list[ir.Value]:
    """Where each position has one score, the padding gets its sequence's lowest, so that it is never chosen."""
    value, mask = body.inputs("value", "mask")
    live = _is_live(body, mask)
    lowest = body("ReduceMin", _filled(body, value, live, np.float32(np.inf)), [1])
    is_scores = body("Equal", body("Size", body("Shape", value)), np.int64(2))
    return [_filled(body, value, live, body("Where", is_scores, lowest, np.float32(0)))]
