"""Read the body of a loop as a recurrent cell: an LSTM, a GRU or a plain RNN, however its sums are spelt."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    attribute,
    constant,
    integers,
    is_op,
    operand,
    optional,
    producer,
    scalar,
)
from modelport.runtime.core.tensors import Array

_ACTIVATIONS = ("Sigmoid", "Tanh", "Relu")
# A sum of products: each operand's matrix, and under None the bias.
Affine: TypeAlias = dict[ir.Value | None, Array]


@dataclass(frozen=True)
class Cell:
    """`states` are the body's inputs, hidden state first. The weights are laid out as the ONNX operator takes them."""

    operator: str
    step: ir.Value
    states: tuple[ir.Value, ...]
    weights: tuple[Array, Array, Array]
    attributes: dict[str, Any]


class Body:
    """`updates` maps each value that the loop carries to its next one. `mask` says which rows take this step."""

    def __init__(self, updates: dict[ir.Value, ir.Value], mask: ir.Value | None) -> None:
        self._updates, self._mask = updates, mask

    def resolve(self, value: ir.Value, taken: bool = True) -> ir.Value:
        """What `value` is in a row that takes this step, or in one that skips it."""
        while node := producer(value, "Identity", "Where"):
            if node.op_type == "Where" and node.inputs[0] is not self._mask:
                break
            value = operand(node, 0 if node.op_type == "Identity" else 1 if taken else 2)
        return value

    def find_cell(self) -> Cell | None:
        cells = (find(state) for state in self._updates for find in (self._lstm, self._gru, self._plain))
        return next(filter(None, cells), None)

    def _next(self, state: ir.Value) -> ir.Value:
        return self.resolve(self._updates[state])

    def _pairs(self, value: ir.Value, op_type: str) -> Iterator[Sequence[ir.Value]]:
        """The operands of a commutative operator, both ways round."""
        if node := producer(value, op_type):
            yield from itertools.permutations([operand(node, 0), operand(node, 1)])

    def _gate(self, value: ir.Value) -> tuple[str, Affine] | None:
        node = producer(value, *_ACTIVATIONS)
        total = self._affine(operand(node, 0)) if node else None
        return (node.op_type, total) if node and total else None

    def _lstm(self, hidden: ir.Value) -> Cell | None:
        for out, squashed in self._pairs(self._next(hidden), "Mul"):
            last = producer(squashed, *_ACTIVATIONS)
            memory = next((state for state in self._updates if last and self._next(state) is last.inputs[0]), None)
            if last is None or memory is None:
                continue
            for kept, added in self._pairs(self._next(memory), "Add"):
                forget = next((a for a, b in self._pairs(kept, "Mul") if b is memory), None)
                for admit, candidate in self._pairs(added, "Mul") if forget else ():
                    gates = [gate for each in (admit, out, forget, candidate) if each and (gate := self._gate(each))]
                    if len(gates) == 4 and gates[0][0] == gates[1][0] == gates[2][0]:
                        activations = [gates[0][0], gates[3][0], last.op_type]
                        return _cell("LSTM", (hidden, memory), [total for _, total in gates], activations)
        return None

    def _gru(self, hidden: ir.Value) -> Cell | None:
        for kept, added in self._pairs(self._next(hidden), "Add"):
            update = next((a for a, b in self._pairs(kept, "Mul") if b is hidden), None)
            for rest, candidate in self._pairs(added, "Mul"):
                minus, last = producer(rest, "Sub"), producer(candidate, *_ACTIVATIONS)
                if update and minus and last and scalar(minus.inputs[0]) == 1 and minus.inputs[1] is update:
                    return self._reset_gru(hidden, update, last)
        return None

    def _reset_gru(self, hidden: ir.Value, update: ir.Value, last: ir.Node) -> Cell | None:
        """The reset gate scales the hidden state either after its product with the weights, or before."""
        options: list[tuple[ir.Value, Affine, Array | None]] = []
        for direct, scaled in self._pairs(operand(last, 0), "Add"):
            for reset, inner in self._pairs(scaled, "Mul"):
                outside, inside = self._affine(direct), self._affine(inner)
                if outside and inside and hidden not in outside and set(inside) == {hidden, None}:
                    options.append((reset, outside | {hidden: inside[hidden]}, inside[None]))
        whole = self._affine(operand(last, 0)) or {}
        for scaled in filter(None, () if hidden in whole else whole):
            for reset in (a for a, b in self._pairs(scaled, "Mul") if b is hidden):
                options.append((reset, {hidden if key is scaled else key: each for key, each in whole.items()}, None))
        for reset, total, inner_bias in options:
            first, second = self._gate(update), self._gate(reset)
            if first and second and first[0] == second[0]:
                cell = _cell("GRU", (hidden,), [first[1], second[1], total], [first[0], last.op_type])
                if cell and inner_bias is not None:
                    cell.weights[2][0, -len(inner_bias) :] = inner_bias
                    cell.attributes["linear_before_reset"] = 1
                return cell
        return None

    def _plain(self, hidden: ir.Value) -> Cell | None:
        gate = self._gate(self._next(hidden))
        return _cell("RNN", (hidden,), [gate[1]], [gate[0]]) if gate else None

    def _affine(self, value: ir.Value | None) -> Affine | None:
        if (bias := constant(value)) is not None:
            return {None: bias.ravel()} if bias.ndim in (1, 2) and bias.size == bias.shape[-1] else None
        node = None if value is None else value.producer()
        if node is None or value is None:
            return None
        if is_op(node, "MatMul", "Gemm") and (matrix := constant(node.inputs[1])) is not None and matrix.ndim == 2:
            if attribute(node, "transA") or (attribute(node, "alpha", 1), attribute(node, "beta", 1)) != (1, 1):
                return None
            matrix = matrix.T if attribute(node, "transB") else matrix
            product: Affine = {operand(node, 0): matrix, None: np.zeros(matrix.shape[1], matrix.dtype)}
            return product if optional(node, 2) is None else _add(product, self._affine(node.inputs[2]))
        if is_op(node, "Add"):
            return _add(self._affine(node.inputs[0]), self._affine(node.inputs[1]))
        whole = self._affine(node.inputs[0]) if is_op(node, "Split", "Slice") else None
        columns = _columns(node, value, len(whole[None])) if whole and len(whole) > 1 else None
        return {key: each[..., columns] for key, each in whole.items()} if whole and columns else None


def _add(one: Affine | None, other: Affine | None) -> Affine | None:
    if not one or not other or one[None].shape != other[None].shape:
        return None
    return one | other | {key: one[key] + other[key] for key in one.keys() & other.keys()}


def _columns(node: ir.Node, output: ir.Value, width: int) -> slice | None:
    """The columns that this output of a Split or a Slice takes, from all the rows."""
    if node.op_type == "Split":
        sizes = integers(node, 1, "split") or [width // len(node.outputs)] * len(node.outputs)
        is_known = optional(node, 1) is None or constant(node.inputs[1]) is not None
        index = list(node.outputs).index(output)
        fits = is_known and sum(sizes) == width and attribute(node, "axis") in (1, -1)
        return slice(sum(sizes[:index]), sum(sizes[: index + 1])) if fits else None
    starts, ends, axes = (integers(node, index) for index in (1, 2, 3))
    if not (starts and ends and axes) or (optional(node, 4) is not None and set(integers(node, 4) or ()) != {1}):
        return None
    spans = {axis % 2: (start, end) for axis, start, end in zip(axes, starts, ends, strict=True)}
    first, last = spans.get(0, (0, 2**31))
    return slice(*spans[1]) if 1 in spans and first == 0 and last >= 2**31 - 1 else None


def _cell(operator: str, states: tuple[ir.Value, ...], gates: list[Affine], activations: list[str]) -> Cell | None:
    steps = {key for gate in gates for key in gate if key is not None and key is not states[0]}
    if len(steps) != 1 or any(len(gate) != 3 for gate in gates):
        return None
    (step,), size = steps, len(gates[0][None])
    if any(gate[states[0]].shape != (size, size) or gate[step].dtype != np.float32 for gate in gates):
        return None
    on_step, on_state, bias = (np.concatenate([gate[key].T for gate in gates]) for key in (step, states[0], None))
    weights = on_step[None], on_state[None], np.concatenate([bias, np.zeros_like(bias)])[None]
    return Cell(operator, step, states, weights, {"hidden_size": size, "activations": activations})
