"""Group-wise weight quantization to 8 or 4 bits, with GPTQ-style rounding and a multiplier for each group."""

from dataclasses import dataclass

import numpy as np

from modelport.build.quantize.rounding import round_with_feedback
from modelport.runtime.core.tensors import Array

GROUP = 32
_MOST_MULTIPLIER = 127
# A row in int16 has a Euclidean length of 32,000. With columns no longer than this, no sum can leave 32 bits.
_LONGEST = 66000
_USUAL_LENGTH = 58000
# How many steps a group's largest weight may be from zero. It lies on the side that has one value more.
_REACHES = {8: (127.0,), 4: (7.0, 7.5, 8.0, 8.5, 9.0)}
_AT_A_TIME = 1 << 17  # Weights, which then stay in the cache.


@dataclass(frozen=True)
class GroupWeights:
    """A weight is its value, times its group's multiplier, times its column's scale. Inputs are padded to groups."""

    values: Array
    multipliers: Array  # [groups, columns]
    scales: Array

    def whole(self) -> Array:
        """The weights in units of their column's scale."""
        grouped = self.values.reshape(len(self.multipliers), GROUP, -1)
        return np.multiply(grouped, self.multipliers[:, None], dtype=np.float32).reshape(self.values.shape)


def round_in_groups(weight: Array, bits: int, sample: Array | None = None) -> GroupWeights:
    """Quantize in groups. With a `sample` of centred inputs, GPTQ-style, the liveliest first (act-order)."""
    inputs, low = len(weight), -(1 << bits - 1)
    power = np.ones(inputs, np.float32) if sample is None else np.einsum("ij,ij->j", sample, sample)
    padded = np.pad(weight, [(0, -inputs % GROUP), (0, 0)]) if inputs % GROUP else weight
    importance = np.pad(np.sqrt(power), (0, -inputs % GROUP)).reshape(-1, GROUP)
    width = max(16, _AT_A_TIME // len(padded))
    parts = [_choose_scales(padded[:, at : at + width], importance, bits) for at in range(0, weight.shape[1], width)]
    multipliers, scales = (np.concatenate(each, -1) for each in zip(*parts, strict=True))
    values = np.zeros(padded.shape, np.int8)
    if sample is None or len(sample) < 2:
        for group, rows in enumerate(padded.reshape(len(multipliers), GROUP, -1)):
            values[group * GROUP : (group + 1) * GROUP] = np.rint(rows / (multipliers[group] * scales)).clip(low, ~low)
    else:
        order = np.argsort(-power, kind="stable")
        exact = weight[order]
        exact /= scales
        round_with_feedback(exact, sample[:, order], _Groups(order, multipliers, values, low))
    rounded = GroupWeights(values, multipliers.astype(np.int8), scales)
    whole = rounded.whole()
    is_too_long = sample is not None and np.einsum("ij,ij->j", whole, whole).max() > _LONGEST**2
    return round_in_groups(weight, bits) if is_too_long else rounded


def _choose_scales(weight: Array, importance: Array, bits: int) -> tuple[Array, Array]:
    """The multipliers with the least error where it counts, and the columns' scales."""
    groups, low = np.ascontiguousarray(weight).reshape(len(importance), GROUP, -1), -(1 << bits - 1)
    highest, lowest = groups.max(1), groups.min(1)
    largest, reaches = np.where(highest > -lowest, highest, lowest), _REACHES[bits]
    lengths = np.sqrt(np.einsum("gij,gij->j", groups, groups))
    scales = np.maximum(np.abs(largest).max(0) / (reaches[0] * _MOST_MULTIPLIER), lengths / _USUAL_LENGTH)
    scales = np.where(scales > 0, scales, 1).astype(np.float32)
    best, least = np.zeros_like(largest), np.full_like(largest, np.inf)
    for reach in reaches:
        sizes = np.clip(np.ceil(np.abs(largest) / (reach * scales)), 1, _MOST_MULTIPLIER)
        tried = np.where(largest > 0, -sizes, sizes)
        if len(reaches) == 1:
            return tried, scales
        exact = groups / (tried * scales)[:, None]
        exact -= np.rint(exact).clip(low, ~low)
        error = np.einsum("gij,gi->gj", np.square(exact, out=exact), importance) * np.square(tried)
        best, least = np.where(error < least, tried, best), np.minimum(error, least)
    return np.where(best == 0, 1, best), scales


class _Groups:
    def __init__(self, order: Array, multipliers: Array, values: Array, low: int) -> None:
        self._order, self._multipliers, self._values, self._low = order.tolist(), multipliers, values, low
        self._next = 0

    def begin_run(self, rows: Array) -> None:
        pass

    def snap(self, index: int, row: Array) -> Array:
        place, self._next = self._order[self._next], self._next + 1
        multiplier = self._multipliers[place // GROUP]
        np.rint(np.divide(row, multiplier, out=row), out=row)
        self._values[place] = np.minimum(np.maximum(row, self._low, out=row), ~self._low, out=row)
        np.multiply(row, multiplier, out=row)
        return row
