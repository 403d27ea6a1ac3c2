"""Lstm and Gru, as a Scan for each direction. Each kind of cell and direction is an overload."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT
from modelport.backends.onnx.kernels.functions.body import FunctionBody, joined, reshaped, row_of
from modelport.backends.onnx.kernels.functions.layers import Weights
from modelport.backends.onnx.kernels.operators import Arithmetic, Direction


def recurrent(
    body: FunctionBody, attributes: Mapping[str, Any], inputs: int, arithmetic: Arithmetic, is_lstm: bool
) -> list[ir.Value]:
    direction, size, gates = Direction(attributes["direction"]), attributes["outputs"], 4 if is_lstm else 3
    directions, (source,) = 1 + (direction is Direction.BOTH), body.inputs("source")
    weights = Weights(body, arithmetic, body.constant([size]))
    lengths, *states = body.inputs("lengths", "hidden", *["memory"] * is_lstm)
    weights.with_multipliers()
    steps, batch = body.size(source, 0), body.size(source, 1)
    states = [body("Expand", each, joined(body, [directions], batch, [size])) for each in states]
    is_given = body("Greater", body("Size", body("Shape", lengths)), np.int64(0))
    lengths = body("Unsqueeze", body("Expand", body("Where", is_given, lengths, steps), batch), [1])
    times = body("Range", np.int64(0), body("Squeeze", steps), np.int64(1))
    is_live = body("Less", body("Unsqueeze", times, [1, 2]), lengths)
    by_gate = body("Transpose", reshaped(body, source, steps, batch, [directions, gates, size]), perm=[2, 0, 3, 1, 4])
    matrices = body("Reshape", weights.unpacked(), [directions, gates, size, size])
    biases = body("Reshape", weights.by_column(2), [directions, gates, 1, size])

    found = []
    for number in range(directions):
        cell = _Cell(body, weights, row_of(body, matrices, number), row_of(body, biases, number))
        graph = cell.close(is_lstm, bool(attributes.get("linear_before_reset")))
        way = int(number or direction is Direction.REVERSE)
        settings = {"num_scan_inputs": 2, "scan_input_directions": [way, way], "scan_output_directions": [way]}
        operands = [row_of(body, each, number) for each in (*states, by_gate)]
        found.append(body.several(len(states) + 1, "Scan", *operands, is_live, body=graph, **settings))
    *last, results = zip(*found, strict=True)
    has_steps = body("Greater", lengths, np.int64(0))
    kept = [body("Where", has_steps, _stacked(body, each, 0), np.float32(0)) for each in last]
    return [_stacked(body, results, 2), *kept]


def _stacked(body: FunctionBody, values: Sequence[ir.Value], axis: int) -> ir.Value:
    return body("Concat", *(body("Unsqueeze", value, [axis]) for value in values), axis=axis)


class _Cell:
    """One step. Its gates lie along the first axis."""

    def __init__(self, outer: FunctionBody, weights: Weights, matrices: ir.Value, biases: ir.Value) -> None:
        self._body = FunctionBody(outer.graph.opset_imports[""])
        self._weights, self._matrices, self._biases = weights, matrices, biases

    def _multiplied(self, state: ir.Value) -> ir.Value:
        body = self._body
        rows = self._weights.rounded(body("Unsqueeze", state, [0]), self._weights.channels, body)
        return body("Add", body("MatMul", rows, self._matrices), self._biases)

    def close(self, is_lstm: bool, is_linear_before_reset: bool) -> ir.Graph:
        body = self._body
        *states, given, is_live = body.inputs("before", *["remembered"] * is_lstm, "given", "is_live")
        for value in body.graph.inputs:
            value.dtype = ir.DataType.BOOL if value is is_live else FLOAT
        of_state = self._multiplied(states[0])
        sums = body("Add", given, of_state)
        first, second, third = (body("Sigmoid", row_of(body, sums, gate)) for gate in range(3))
        if is_lstm:
            added = body("Mul", first, body("Tanh", row_of(body, sums, 3)))
            memory = body("Add", body("Mul", third, states[1]), added)
            after = [body("Mul", second, body("Tanh", memory)), memory]
        else:
            if is_linear_before_reset:
                reset = body("Mul", second, row_of(body, of_state, 2))
            else:
                reset = row_of(body, self._multiplied(body("Mul", second, states[0])), 2)
            new = body(
                "Mul", body("Sub", np.float32(1), first), body("Tanh", body("Add", row_of(body, given, 2), reset))
            )
            after = [body("Add", new, body("Mul", first, states[0]))]
        kept = [body("Where", is_live, new, old) for new, old in zip(after, states, strict=True)]
        return body.close(*kept, body("Where", is_live, after[0], np.float32(0)))
