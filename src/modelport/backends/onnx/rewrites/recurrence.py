"""Replace a Loop that steps a recurrent cell through a sequence with one LSTM, GRU or RNN operator."""

from collections import Counter
from dataclasses import dataclass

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
    producer,
    rank,
    replace,
    rewrite,
    scalar,
)
from modelport.backends.onnx.graph.shapes import sizes
from modelport.backends.onnx.rewrites.cells import Body, Cell
from modelport.backends.onnx.rewrites.tidy import settle

_INT64 = int(ir.DataType.INT64)
_SATURATED = 1e4


@dataclass(frozen=True)
class _Loop:
    """`sequence` is [time, batch, features], and `mask` [time, batch, 1]. `holds` has an item for each sequence that
    the loop gives: whether a skipped step repeats the last output, or else gives zeros.
    """

    cell: Cell
    turns: ir.Value | int
    sequence: ir.Value
    mask: ir.Value | None
    initial: list[ir.Value]
    finals: list[ir.Value]
    holds: dict[ir.Value, bool]


def fuse_recurrences(model: ir.Model) -> Counter[str]:
    """Returns how many of each operator were made."""
    counts = Counter[str]()
    loops = [node for node in model.graph if is_op(node, "Loop")]
    for node in loops:
        _hoist_invariants(node)
    if rewrite(model, _select) or loops:
        settle(model)
    for node in loops:
        if node.graph is not None and (loop := _read(node)):
            _write(node, loop)
            counts[loop.cell.operator] += 1
            settle(model)  # The next loop may read this one, whose shapes were unknown.
    return counts


def _select(node: ir.Node) -> ir.Value | None:
    """tf2onnx spells a choice as c * a + (not c) * b, which is also wrong where the side not chosen is infinite."""
    if not is_op(node, "Add"):
        return None
    sides = []
    for product in (producer(value, "Mul") for value in node.inputs):
        pairs = (product.inputs, product.inputs[::-1]) if product else ()
        casts = [(operand(cast, 0), other) for first, other in pairs if (cast := producer(first, "Cast"))]
        sides.append([(condition, other) for condition, other in casts if condition.dtype == ir.DataType.BOOL])
    for one, other in (sides, sides[::-1]):
        for condition, chosen in one:
            for opposite, rest in other:
                if (negation := producer(opposite, "Not")) and negation.inputs[0] is condition:
                    return Writer(node)("Where", condition, chosen, rest)
    return None


def _hoist_invariants(node: ir.Node) -> None:
    """The body reads what it passes on unchanged, such as the weights, from outside, where it can be folded."""
    body = attribute(node, "body")
    for outer, inner, update in zip(node.inputs[2:], body.inputs[2:], body.outputs[1:], strict=False):
        while copy := producer(update, "Identity"):
            update = operand(copy, 0)
        for user, index in list(inner.uses()) if update is inner else ():
            if not (is_op(user, "Identity") and user.outputs[0].is_graph_output()):
                user.replace_input_with(index, outer)


def _read(node: ir.Node) -> _Loop | None:
    graph = attribute(node, "body")
    carried = list(graph.inputs[2:])
    updates = dict(zip(carried, graph.outputs[1:], strict=False))
    initial = {inner: operand(node, 2 + index) for index, inner in enumerate(carried)}
    counters = {graph.inputs[0], *(each for each in carried if _counts(each, updates[each], initial[each]))}
    conditions = {inner.inputs[0] for inner in graph if is_op(inner, "Where")}
    choice = next(iter(conditions), None)
    body = Body(updates, choice)
    turns = _count_turns(node, counters)
    if len(conditions) > 1 or turns is None or (cell := body.find_cell()) is None:
        return None
    sequence, mask = _stepped(cell.step, counters, graph), _stepped(choice, counters, graph)
    if sequence is None or (choice is not None and (mask is None or (dims(mask) or [0])[-1] != 1)):
        return None
    if mask is not None and any(body.resolve(updates[state], taken=False) is not state for state in cell.states):
        return None
    results = dict(zip(carried, node.outputs, strict=False))
    if any(_is_read(results[each]) for each in carried if each not in cell.states):
        return None
    hidden, holds = body.resolve(updates[cell.states[0]]), {}
    for output, inner in zip(node.outputs[len(carried) :], graph.outputs[1 + len(carried) :], strict=True):
        skipped = body.resolve(inner, taken=False)
        holds[output] = skipped in updates
        repeats = holds[output] and body.resolve(updates[skipped]) is hidden and _is_zero(initial[skipped])
        repeats = repeats and body.resolve(updates[skipped], taken=False) is skipped
        if body.resolve(inner) is not hidden or not (mask is None or repeats or _is_zero(skipped)):
            return None
    starts, finals = ([values[state] for state in cell.states] for values in (initial, results))
    return _Loop(cell, turns, sequence, mask, starts, finals, holds)


def _counts(inner: ir.Value, update: ir.Value, initial: ir.Value) -> bool:
    return scalar(initial) == 0 and _one_less(_uncast(update)) is inner


def _one_less(value: ir.Value) -> ir.Value | None:
    node = producer(value, "Add")
    return node.inputs[0] if node and scalar(node.inputs[1]) == 1 else None


def _uncast(value: ir.Value) -> ir.Value:
    while node := producer(value, "Cast", "Identity"):
        value = operand(node, 0)
    return value


def _count_turns(node: ir.Node, counters: set[ir.Value]) -> ir.Value | int | None:
    """The one number of turns that the trip count and the conditions all set; None if they test anything else."""
    body = attribute(node, "body")
    bounds = [] if node.inputs[0] is None else [operand(node, 0)]
    is_exact = bool(bounds)
    pending = [value for value in (node.inputs[1], body.outputs[0]) if value is not None]
    while pending:
        condition = _uncast(pending.pop())
        if both := producer(condition, "And"):
            pending += [operand(both, 0), operand(both, 1)]
        elif less := producer(condition, "Less"):
            count = _uncast(operand(less, 0))
            if not (scalar(count) == 0 or count in counters or _one_less(count) in counters):
                return None
            is_exact |= _one_less(count) in counters
            bounds.append(operand(less, 1))
        elif scalar(condition) != 1:
            return None
    turns = {_uncast(each) if (number := scalar(each)) is None else int(number) for each in bounds}
    only = turns.pop() if is_exact and len(turns) == 1 else None
    return None if isinstance(only, ir.Value) and only.graph is body else only


def _stepped(value: ir.Value | None, counters: set[ir.Value], body: ir.Graph) -> ir.Value | None:
    """The sequence outside the loop of which `value` is this turn's item."""
    gather = producer(value, "Gather")
    if gather is None or attribute(gather, "axis", 0) != 0 or _uncast(operand(gather, 1)) not in counters:
        return None
    sequence = operand(gather, 0)
    return sequence if sequence.graph is not body and rank(sequence) == 3 else None


def _is_read(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _is_zero(value: ir.Value) -> bool:
    if node := producer(value, "ConstantOfShape"):
        return attribute(node, "value") is None or not attribute(node, "value").numpy().any()
    if node := producer(value, "Expand", "Identity"):
        return _is_zero(operand(node, 0))
    return (array := constant(value)) is not None and not array.any()


def _write(node: ir.Node, loop: _Loop) -> None:
    write, cell = Writer(node), loop.cell
    turns = loop.turns
    end = [turns] if isinstance(turns, int) else write("Reshape", write("Cast", turns, to=_INT64), [1])

    def taken(sequence: ir.Value) -> ir.Value:
        length = turns if isinstance(turns, int) or (known := sizes(turns)) is None else known.item()
        return sequence if (shape := dims(sequence)) and shape[0] == length else write("Slice", sequence, [0], end, [0])

    sequence, size = taken(loop.sequence), cell.attributes["hidden_size"]
    starts = [None if _is_zero(each) else write.along("Unsqueeze", each, [0]) for each in loop.initial]
    packing = None if loop.mask is None else _Packing(write, taken(loop.mask))
    weights, lengths = list(cell.weights), None
    if packing:
        sequence, lengths = packing.pack(sequence, weights[0].shape[-1]), packing.lengths()
        if cell.operator == "LSTM" and _is_read(loop.finals[1]):
            # One more feature, set in the padding, shuts the input gate and opens the forget gate: the memory stays.
            gates = np.repeat(np.array([-_SATURATED, 0, _SATURATED, 0], np.float32), size)
            weights[0] = np.concatenate([weights[0], gates[None, :, None]], axis=2)
            sequence = write("Concat", sequence, packing.padding(), axis=2)
    operands = sequence, *weights, lengths, *starts
    outputs, *finals = write.several(1 + len(starts), cell.operator, *operands, **cell.attributes)
    finals = [write.along("Squeeze", final, [0]) for final in finals]
    if packing:
        table = write("Concat", np.zeros((1, size), np.float32), write("Reshape", outputs, [-1, size]), axis=0)
        finals[0] = packing.last(table, loop.initial[0] if starts[0] else None)
    for result, holds in loop.holds.items():
        replace(result, packing.unpack(table, holds) if packing else write.along("Squeeze", outputs, [1]))
    for result, final in zip(loop.finals, finals, strict=True):
        replace(result, final)
    discard(node)


class _Packing:
    """The operators know only padding at the end, so each row's real steps are moved to its front, and back after."""

    def __init__(self, write: Writer, mask: ir.Value) -> None:
        self._write = write
        self._mask = write.along("Squeeze", mask, [2])
        ones = write("Cast", self._mask, to=_INT64)
        self._seen = write("CumSum", ones, np.int64(0))
        self._counts = write("Gather", self._seen, np.int64(-1))
        self._shape = write("Shape", ones)
        self._batch = write("Gather", self._shape, np.int64(1))
        self._rows = write("Range", np.int64(0), self._batch, np.int64(1))
        self._all = write("CumSum", write("Expand", np.int64(1), self._shape), np.int64(0))

    def _flat(self, steps: ir.Value) -> ir.Value:
        """Where each row's step, counted from 1, lies once time and batch are one axis."""
        write = self._write
        return write("Add", write("Mul", write("Sub", steps, np.int64(1)), self._batch), self._rows)

    def pack(self, sequence: ir.Value, features: int) -> ir.Value:
        write = self._write
        behind = write("Add", self._counts, write("Sub", self._all, self._seen))
        places = write("Sub", write("Where", self._mask, self._seen, behind), np.int64(1))
        order = write("ScatterElements", self._all, places, self._all, axis=0)
        return write("Gather", write("Reshape", sequence, [-1, features]), self._flat(order))

    def lengths(self) -> ir.Value:
        """These only save time: OpenVINO ignores them. Runtimes differ on a row of no steps, so it takes one."""
        write = self._write
        lengths = write("Where", write("Equal", self._counts, np.int64(0)), np.int64(1), self._counts)
        return write("Cast", lengths, to=int(ir.DataType.INT32))

    def padding(self) -> ir.Value:
        """1 where a packed row has run out of steps, as [time, batch, 1]."""
        write = self._write
        flags = write("Cast", write("Greater", self._all, self._counts), to=int(ir.DataType.FLOAT))
        return write.along("Unsqueeze", flags, [2])

    def unpack(self, table: ir.Value, holds: bool) -> ir.Value:
        """`table` is a row of zeros, and then the packed outputs."""
        has_output = self._write("Greater", self._seen, np.int64(0)) if holds else self._mask
        return self._look_up(table, self._seen, has_output)

    def last(self, table: ir.Value, initial: ir.Value | None) -> ir.Value:
        write = self._write
        stepped = write("Greater", self._counts, np.int64(0))
        found = self._look_up(table, self._counts, stepped)
        return found if initial is None else write("Where", write.along("Unsqueeze", stepped, [1]), found, initial)

    def _look_up(self, table: ir.Value, steps: ir.Value, exists: ir.Value) -> ir.Value:
        write = self._write
        return write("Gather", table, write("Where", exists, write("Add", self._flat(steps), np.int64(1)), np.int64(0)))
