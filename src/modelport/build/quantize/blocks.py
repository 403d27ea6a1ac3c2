"""Weights to 8-bit integers whose products can be summed in 16 bits, eight at a time.

Without VNNI, x86 multiplies bytes into 16-bit sums, and widening those takes as long as the products. So the weights of
each 16 inputs are split in two sets, each with a multiplier of its own. Neither the positive nor the negative integers
of a set add up to more than 128, so its sum fits for any input, and is widened once.
"""

from dataclasses import dataclass

import numpy as np

from modelport.build.quantize.rounding import PAIR_LIMIT, RUN, round_with_feedback
from modelport.runtime.core.tensors import Array

_SET_OF = np.arange(RUN) % 4 // 2
_FILL = PAIR_LIMIT - 3  # The rest is left for rounding.
_MOST_MULTIPLIER = 120
_HEADROOM = 0.9  # Offsetting errors makes some sets a little larger.


@dataclass(frozen=True)
class BlockWeights:
    """A weight is its value, times its set's multiplier, times its column's scale."""

    values: Array
    multipliers: Array  # [blocks, 2, columns]
    scales: Array

    def whole(self) -> Array:
        """The weights in units of their column's scale."""
        by_input = self.multipliers[:, _SET_OF].reshape(-1, len(self.scales))[: len(self.values)]
        return np.multiply(self.values, by_input, dtype=np.float32)


def set_scales(weight: Array) -> Array:
    """[blocks, 2, columns]: the finest scale at which each set fits."""
    if missing := -len(weight) % RUN:
        weight = np.pad(weight, [(0, missing), (0, 0)])
    sets = weight.reshape(-1, 4, 2, 2, weight.shape[1])
    larger_side: Array = (np.abs(sets).sum((1, 3)) + np.abs(sets.sum((1, 3)))) / 2
    return larger_side / _FILL


def round_in_blocks(weight: Array, sample: Array | None = None) -> BlockWeights:
    """Quantize in blocks. With a `sample` of centred inputs, the rounding is GPTQ-style."""
    # Even inputs that are all 255 cannot then overflow a column's 32-bit sum.
    most = int(np.clip(2**31 // (255 * PAIR_LIMIT * 2 * -(-len(weight) // RUN)), 1, _MOST_MULTIPLIER))
    scales = set_scales(weight).max((0, 1)) / (_HEADROOM * most)
    scales = np.where(scales > 0, scales, 1).astype(np.float32)
    exact, grid = np.ascontiguousarray(weight / scales), _Sets(most)
    if sample is not None and len(sample) > 1:
        round_with_feedback(exact, sample, grid)
    else:
        for index, row in enumerate(exact):
            if index % RUN == 0:
                grid.begin_run(exact[index : index + RUN])
            grid.snap(index, row)
    return BlockWeights(np.stack(grid.values), np.stack(grid.multipliers).astype(np.uint8), scales)


class _Sets:
    def __init__(self, most: int) -> None:
        self._most = most
        self.values: list[Array] = []
        self.multipliers: list[Array] = []

    def begin_run(self, rows: Array) -> None:
        self.multipliers.append(np.clip(np.ceil(set_scales(rows)[0]), 1, self._most))
        # What each set may still take on either side. One less than the limit, so that a lone weight fits a byte.
        self._above = np.full_like(self.multipliers[-1], PAIR_LIMIT - 1)
        self._below = -self._above

    def snap(self, index: int, row: Array) -> Array:
        which = _SET_OF[index % RUN]
        multiplier, above, below = self.multipliers[-1][which], self._above[which], self._below[which]
        value = np.maximum(np.minimum(np.rint(row / multiplier), above), below)
        positive = np.maximum(value, 0)
        above -= positive
        below -= value - positive
        self.values.append(value.astype(np.int8))
        np.multiply(value, multiplier, out=row)
        return row
