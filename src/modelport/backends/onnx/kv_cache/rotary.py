"""Rotary position embeddings (RoPE): a channel turns with the one that is half the turned channels further on."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, attribute, dims, integers, operand, optional, producer

_NO_ANGLES = np.zeros((1, 1, 0), np.float32)


@dataclass(frozen=True)
class Rotation:
    """`source` is [batch, heads, length, size]. The others are [batch or 1, 1, length, turned channels], or None."""

    source: ir.Value
    cosines: ir.Value | None = None
    sines: ir.Value | None = None

    def angles(self, write: Writer) -> list[ir.Value]:
        """The cosines and sines, as the operators take them."""
        pair = self.cosines, self.sines
        return [write.constant(_NO_ANGLES) if each is None else write("Squeeze", each, [1]) for each in pair]


def find_rotation(result: ir.Value) -> Rotation:
    """The RoPE that makes `result`, or one that turns nothing if it is not of this form."""
    if found := _whole(result):
        return found
    if (parts := _joined(result)) and (found := _whole(parts[0])):
        turned, rest = _channels(found.source), _channels(parts[1])
        if turned and rest and turned[0] is rest[0] and (0, turned[2], _width(rest[0])) == (turned[1], *rest[1:]):
            return Rotation(turned[0], found.cosines, found.sines)
    return Rotation(result)


def _whole(result: ir.Value) -> Rotation | None:
    """x · cosines + (-second half of x, first half of x) · sines."""
    add, width = producer(result, "Add"), _width(result)
    straight, crossed = (producer(each, "Mul") for each in add.inputs) if add else (None, None)
    if straight is None or crossed is None or not width or width % 2:
        return None
    source, halves = operand(straight, 0), _joined(operand(crossed, 0))
    negation = producer(halves[0], "Neg") if halves else None
    if halves is None or negation is None:
        return None
    taken = _channels(operand(negation, 0)), _channels(halves[1])
    found, shape = Rotation(source, operand(straight, 1), operand(crossed, 1)), dims(source) or []
    fits = len(shape) == 4 and all(_fits(dims(each), width) for each in (found.cosines, found.sines))
    return found if fits and taken == ((source, width // 2, width), (source, 0, width // 2)) else None


def _fits(angles: list[int | str] | None, width: int) -> bool:
    return angles is not None and len(angles) == 4 and (angles[1], angles[3]) == (1, width)


def _width(value: ir.Value) -> int | None:
    size = (dims(value) or [""])[-1]
    return size if isinstance(size, int) else None


def _joined(value: ir.Value) -> tuple[ir.Value, ir.Value] | None:
    node = producer(value, "Concat")
    is_pair = node is not None and len(node.inputs) == 2 and attribute(node, "axis") in (-1, 3)
    return (operand(node, 0), operand(node, 1)) if node and is_pair else None


def _channels(part: ir.Value) -> tuple[ir.Value, int, int] | None:
    """The whole, and where along its last axis the part starts and ends."""
    node = producer(part, "Slice")
    if node is None or integers(node, 3) not in ([-1], [3]) or (optional(node, 4) and integers(node, 4) != [1]):
        return None
    starts, ends, width = integers(node, 1), integers(node, 2), _width(operand(node, 0))
    if not (starts and ends and width):
        return None
    return operand(node, 0), *slice(starts[0], ends[0]).indices(width)[:2]
