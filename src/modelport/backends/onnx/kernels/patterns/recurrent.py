"""An LSTM or a GRU as two layers: the product of all the steps' inputs, and the steps themselves."""

import dataclasses

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    Writer,
    attribute,
    constant,
    dims,
    discard,
    is_op,
    operand,
    optional,
    replace,
    with_dims,
)
from modelport.backends.onnx.kernels.fused import Recurrence, new_layer, write_pending
from modelport.backends.onnx.kernels.operators import NO_MASK, NO_TERM, Direction
from modelport.backends.onnx.quantize.layers import MIN_WEIGHTS

_ACTIVATIONS = {"LSTM": ["Sigmoid", "Tanh", "Tanh"], "GRU": ["Sigmoid", "Tanh"]}
_DIRECTIONS = {"forward": Direction.FORWARD, "reverse": Direction.REVERSE, "bidirectional": Direction.BOTH}
_BIAS, _LENGTHS, _HIDDEN, _MEMORY, _PEEPHOLES = range(3, 8)


def _is_usual(node: ir.Node, directions: int) -> bool:
    usual = _ACTIVATIONS[node.op_type] * directions
    is_plain = not any(attribute(node, name) for name in ("clip", "input_forget", "layout"))
    return is_plain and list(attribute(node, "activations", usual)) == usual and optional(node, _PEEPHOLES) is None


def recurrent_as_layers(node: ir.Node) -> None:
    if not is_op(node, *_ACTIVATIONS):
        return
    on_input, on_state = constant(node.inputs[1]), constant(node.inputs[2])
    if on_input is None or on_state is None or on_state.dtype != np.float32 or on_state.size < MIN_WEIGHTS:
        return
    directions, width, size = on_state.shape
    bias = np.zeros((directions, 2 * width), np.float32) if optional(node, _BIAS) is None else constant(node.inputs[3])
    if bias is None or not _is_usual(node, directions):
        return
    write, source, is_lstm = Writer(node), operand(node, 0), node.op_type == "LSTM"
    leading = (dims(source) or [f"{source.name}.steps", f"{source.name}.batch"])[:2]
    first = new_layer(on_input.reshape(directions * width, -1).T, bias[:, :width].ravel())
    gates = with_dims(write_pending(write, first, source), [*leading, directions * width])

    direction = _DIRECTIONS[attribute(node, "direction", "forward")]
    recurrence = Recurrence(is_lstm, direction, bool(attribute(node, "linear_before_reset")))
    second = new_layer(on_state.reshape(-1, size).T, bias[:, width:].ravel(), groups=directions * width // size)
    given = optional(node, _LENGTHS)
    lengths = NO_MASK if given is None else write("Cast", given, to=int(ir.DataType.INT64))
    states = [optional(node, at) or NO_TERM for at in (_HIDDEN, _MEMORY)[: 1 + is_lstm]]
    result = write_pending(write, dataclasses.replace(second, recurrence=recurrence), gates, more=[lengths, *states])
    pending = with_dims(result, [*leading, directions, size]).producer()
    assert pending is not None
    if directions == 1:
        steps = write("Unsqueeze", with_dims(write("Squeeze", result, [2]), [*leading, size]), [1])
    else:
        steps = write("Transpose", result, perm=[0, 2, 1, 3])
    for old, new in zip(node.outputs, [steps, *pending.outputs[1:]], strict=False):
        replace(old, new)
    discard(node)
