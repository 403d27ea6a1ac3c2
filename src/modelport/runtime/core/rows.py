"""Run the rows of a batch one at a time, for an artifact in which they would affect each other."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Array, Tensors, is_float

ROWS_APART = "rows_apart"  # The runtime option that holds the fields of RowSplit, for each entry.
# An input that a caller adds to say that it will not read the outputs at the padding. An artifact with this runtime
# option, which has the mask's name for each entry, takes it as an input of its own, which is false by default.
SKIP_PADDING, PADDING_SWITCH = "modelport_skip_padding", "padding_switch"

Places: TypeAlias = Mapping[str, int]  # For each tensor that has an axis, its index there.
_Call: TypeAlias = Callable[[Tensors], Sequence[Array]]


@dataclass(frozen=True)
class RowSplit:
    """How to split a batch: the rows lie along `axis`, which every output has.

    With a `mask`, an input of [rows, length] that is true at the data, each row also loses the padding on its right.
    That padding is there only for its neighbours' sake, and would change its answer just as they would. If there
    are outputs at the padding, a second call gives them.
    """

    axis: str
    mask: str | None = None

    def length_axis(self, signature: Signature) -> str | None:
        shapes = [spec.shape for spec in signature.inputs if spec.name == self.mask and len(spec.shape) == 2]
        return shapes[0][1] if shapes and shapes[0][0] == self.axis and isinstance(shapes[0][1], str) else None

    def fits(self, signature: Signature) -> bool:
        has_rows = places_of(signature.inputs, self.axis) and all(self.axis in each.shape for each in signature.outputs)
        return bool(has_rows) and (self.mask is None or self.length_axis(signature) is not None)


def places_of(specs: Iterable[TensorSpec], axis: str) -> dict[str, int]:
    return {spec.name: spec.shape.index(axis) for spec in specs if axis in spec.shape}


def take_rows(tensors: Tensors, places: Places, rows: Sequence[int]) -> Tensors:
    return {name: array.take(rows, places[name]) if name in places else array for name, array in tensors.items()}


def one_row_at_a_time(call: _Call, signature: Signature, split: RowSplit) -> _Call:
    given, returned = places_of(signature.inputs, split.axis), list(places_of(signature.outputs, split.axis).values())
    name, index = next(iter(given.items()))
    call_row = _without_padding(call, signature, split) if split.mask else call

    def run(inputs: Tensors) -> Sequence[Array]:
        count = inputs[name].shape[index]
        if count <= 1:
            return call_row(inputs)
        answers = [call_row(take_rows(inputs, given, [row])) for row in range(count)]
        return [_joined(rows, place) for rows, place in zip(zip(*answers, strict=True), returned, strict=True)]

    return run


def _without_padding(call: _Call, signature: Signature, split: RowSplit) -> _Call:
    mask, axis = str(split.mask), str(split.length_axis(signature))
    given, returned = places_of(signature.inputs, axis), places_of(signature.outputs, axis)

    def run(given_row: Tensors) -> Sequence[Array]:
        row = {name: array for name, array in given_row.items() if name != SKIP_PADDING}
        kept = row[mask]
        if not kept.size or kept[0, -1] or not kept.any():
            return call(row)
        length = max(int(np.flatnonzero(kept)[-1]) + 1, signature.axes[axis].min)
        outputs = dict(zip(signature.output_names, call(take_rows(row, given, range(length))), strict=True))
        if SKIP_PADDING in given_row or not returned:
            return [_padded(array, returned[n], kept.size) if n in returned else array for n, array in outputs.items()]
        rest = take_rows(dict(zip(outputs, call(row), strict=True)), returned, range(length, kept.size))
        return [
            np.concatenate([array, rest[n]], returned[n]) if n in returned else array for n, array in outputs.items()
        ]

    return run


def _padded(array: Array, axis: int, size: int) -> Array:
    """Pad with zeros. Where each position has one score, the padding gets the lowest, so that it is never chosen."""
    widths = [(0, size - held if index == axis else 0) for index, held in enumerate(array.shape)]
    return np.pad(array, widths, constant_values=array.min() if array.ndim == 2 and is_float(array) else 0)


def _joined(rows: Sequence[Array], axis: int) -> Array:
    """A model that cuts its output to the longest row of the batch gives a short row less by itself."""
    if len(shapes := {row.shape for row in rows}) > 1:
        full = np.max(list(shapes), 0)
        rows = [np.pad(row, [(0, missing) for missing in full - row.shape]) for row in rows]
    return np.concatenate(rows, axis)
