"""Run the rows of a batch one at a time, for an artifact in which they would affect each other."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from modelport.core.signature import Signature, TensorSpec
from modelport.core.tensors import Array, Tensors

ROWS_APART = "rows_apart"  # The runtime option: for each entry, the axis along which its rows lie.

Places: TypeAlias = Mapping[str, int]  # For each tensor that has the rows, the index of their axis.
_Call: TypeAlias = Callable[[Tensors], Sequence[Array]]


def places_of(specs: Iterable[TensorSpec], axis: str) -> dict[str, int]:
    return {spec.name: spec.shape.index(axis) for spec in specs if axis in spec.shape}


def take_rows(tensors: Tensors, places: Places, rows: Sequence[int]) -> Tensors:
    return {name: array.take(rows, places[name]) if name in places else array for name, array in tensors.items()}


def one_row_at_a_time(call: _Call, signature: Signature, axis: str) -> _Call:
    """Every output has to have the `axis`."""
    given, returned = places_of(signature.inputs, axis), list(places_of(signature.outputs, axis).values())
    name, index = next(iter(given.items()))

    def run(inputs: Tensors) -> Sequence[Array]:
        count = inputs[name].shape[index]
        if count <= 1:
            return call(inputs)
        answers = [call(take_rows(inputs, given, [row])) for row in range(count)]
        return [_joined(rows, place) for rows, place in zip(zip(*answers, strict=True), returned, strict=True)]

    return run


def _joined(rows: Sequence[Array], axis: int) -> Array:
    """A model that cuts its output to the longest row of the batch gives a short row less by itself."""
    if len(shapes := {row.shape for row in rows}) > 1:
        full = np.max(list(shapes), 0)
        rows = [np.pad(row, [(0, missing) for missing in full - row.shape]) for row in rows]
    return np.concatenate(rows, axis)
