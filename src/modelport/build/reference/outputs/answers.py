"""Some of the source's answers for one output, laid out for statistics."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from modelport.build.core.fidelity import real_positions
from modelport.runtime.core.channels import outlier_level
from modelport.runtime.core.tensors import Array, Case, Tensors, is_float

_MOST_VALUES = 2_000_000  # For each output.
_LEAST_CALLS = 4
_MOST_FILLS = 4  # Masks that are added to each other give a few.


def as_rows(array: Array, has_rows: bool) -> Array:
    """The array in float64, with rows along axis 0 and at least one more axis. A complex number is two values."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], -1)
    rows = np.asarray(array if has_rows else array[None], np.float64)
    return rows if rows.ndim > 1 else rows[:, None]


def is_real(rows: Array, inputs: Tensors) -> Array:
    """False at values that are not finite, and at the padding of a sequence."""
    real = real_positions(inputs, rows.shape[:2])
    return np.asarray(np.isfinite(rows) & real.reshape(real.shape + (1,) * (rows.ndim - 2)))


@dataclass(frozen=True)
class Answers:
    """Each of `arrays` is one call's rows, with NaN wherever it holds no data. `likes` are that call's inputs' shapes.

    If the output `has_rows`, its first axis is that of an input. Otherwise a whole call is one row.

    Padding counts as no data, and so do magnitudes from the `outlier_level` up. Both are guesses. If they leave out
    more than the `fills`, which are outliers that are repeated constants, `unguessed` has the answers without them.
    """

    arrays: list[Array]
    likes: list[dict[tuple[int, ...], bool]]  # Whether the input of that shape holds floats.
    has_rows: bool
    outlier_level: float = math.inf
    fills: tuple[float, ...] = ()
    unguessed: Answers | None = None

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    def size(self, axis: int) -> int | None:
        """The size of an axis, or None if it varies."""
        sizes = {array.shape[axis] for array in self.arrays}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def channel_axes(self) -> list[int]:
        return [axis for axis in range(1, self.rank) if (self.size(axis) or 0) > 1]

    def by_channel(self, axis: int | None) -> Array:
        """[values, channels]. With no `axis`, there is one channel."""
        if axis is None:
            return np.concatenate([array.reshape(-1, 1) for array in self.arrays])
        return np.concatenate([np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis]) for array in self.arrays])

    def is_shaped_like(self, floats: bool) -> bool:
        """Whether it always has the shape of an input that holds floats, or of one that does not."""
        return all(like.get(array.shape) == floats for array, like in zip(self.arrays, self.likes, strict=True))


def gather_answers(cases: Iterable[Case]) -> dict[str, Answers]:
    """For each float output that has values, from as many of the first cases as memory allows."""
    kept: dict[str, list[tuple[Array, Tensors]]] = defaultdict(list)
    for case in cases:
        masks = {name: _without_floats(array) for name, array in case.inputs.items()}
        wanting = [name for name, array in case.outputs.items() if is_float(array) and not _is_enough(kept[name])]
        if not wanting:
            break
        for name in wanting:
            kept[name] += [(case.outputs[name], masks)] if case.outputs[name].size else []
    return {name: _laid_out(calls) for name, calls in kept.items() if calls}


def _without_floats(array: Array) -> Array:
    """Only the shape of a large float input is of use."""
    return np.broadcast_to(np.float32(np.nan), array.shape) if is_float(array) and array.ndim > 2 else array


def _is_enough(calls: list[tuple[Array, Tensors]]) -> bool:
    return len(calls) >= _LEAST_CALLS and sum(array.size for array, _ in calls) > _MOST_VALUES


def _laid_out(calls: list[tuple[Array, Tensors]]) -> Answers:
    calls = [(array, inputs) for array, inputs in calls if array.ndim == calls[0][0].ndim]
    has_rows = all(
        array.ndim and any(given.shape[:1] == array.shape[:1] for given in inputs.values()) for array, inputs in calls
    )
    every = [as_rows(array, has_rows) for array, _ in calls]
    pooled = np.concatenate([rows.ravel() for rows in every])
    level = outlier_level(pooled)
    outliers, counts = np.unique(pooled[np.isfinite(pooled) & (np.abs(pooled) >= level)], return_counts=True)
    fills = tuple(outliers.tolist()) if len(outliers) <= _MOST_FILLS and (counts > 1).all() else ()
    guessed, unguessed = [], []
    for rows, (_, inputs) in zip(every, calls, strict=True):
        guessed.append(np.where(is_real(rows, inputs) & (np.abs(rows) < level), rows, np.nan))
        unguessed.append(np.where(np.isfinite(rows) & ~np.isin(rows, fills), rows, np.nan))
    likes = [{given.shape: is_float(given) for given in inputs.values()} for _, inputs in calls]
    is_same = all(np.array_equal(*pair, equal_nan=True) for pair in zip(guessed, unguessed, strict=True))
    whole = None if is_same else Answers(unguessed, likes, has_rows, fills=fills)
    return Answers(guessed, likes, has_rows, level, fills, whole)
