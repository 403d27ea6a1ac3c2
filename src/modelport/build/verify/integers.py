"""Count the values of an integer output that an artifact keeps."""

import math
from collections import Counter

import numpy as np

from modelport.build.reference.outputs.channels import NARROW
from modelport.build.reference.outputs.decisions import most_lost
from modelport.runtime.core.tensors import Array

_MOST_COLUMNS = 4096
_FEW_VALUES = 32  # So few are classes or flags, of which the rare ones matter most.


class IntegerTally:
    """Each column of a narrow output has to agree by itself. One of a wide output may not be worse beyond chance."""

    def __init__(self) -> None:
        self._same, self._counts = Counter[int](), Counter[int]()
        self._widths: set[int] = set()
        self._sides = [(Counter[int](), Counter[int]()) for _ in range(2)]  # By the source's value, and the artifact's.

    def add(self, expected: Array, got: Array) -> None:
        is_same = expected == got
        self._widths.add(width := expected.shape[-1] if expected.ndim > 1 else 1)
        columns = is_same.reshape(-1, width if 0 < width <= _MOST_COLUMNS else 1)
        self._same.update(dict(enumerate(columns.sum(0).tolist())))
        self._counts.update(dict.fromkeys(range(columns.shape[1]), len(columns)))
        for values, (seen, lost) in zip((expected, got), self._sides, strict=True):
            for tally, chosen in ((seen, values), (lost, values[~is_same])) if len(seen) <= _FEW_VALUES else ():
                tally.update(dict(zip(*(each.tolist() for each in np.unique(chosen, return_counts=True)), strict=True)))

    @property
    def wrong_share(self) -> float:
        return 1 - self._same.total() / self._counts.total() if self._counts.total() else 0.0

    @property
    def _is_narrow(self) -> bool:
        return len(self._widths) == 1 and max(self._widths) <= NARROW

    def _columns(self) -> list[tuple[int, int]]:
        """How many values agree, of how many: for each column of a narrow output, or for all of a wide one."""
        if self._is_narrow:
            return [(self._same[column], count) for column, count in self._counts.items() if count]
        return [(self._same.total(), self._counts.total())] if self._counts.total() else []

    def agreement(self) -> float | None:
        return min((same / count for same, count in self._columns()), default=None)

    def expected_loss(self) -> float:
        """A count of two or three flips is mostly luck. One deviation more than was counted leans towards refusing."""
        flips = [(count - same, count) for same, count in self._columns()]
        return max(((lost + math.sqrt(lost)) / count for lost, count in flips), default=0.0)

    def lost_column(self, allowed: float) -> str | None:
        lost = self._counts - self._same
        if len(self._widths) != 1 or self._is_narrow or not lost:
            return None
        if (column := most_lost(self._counts, lost, allowed)) is None:
            return None
        return f"differs in column {column} on {lost[column]} of {self._counts[column]} rows"

    def lost_value(self, allowed: float) -> str | None:
        for (seen, lost), (verb, who) in zip(self._sides, (("loses", "the source"), ("invents", "it")), strict=True):
            if len(seen) <= _FEW_VALUES and (value := most_lost(seen, lost, allowed)) is not None:
                return f"{verb} the value {value} in {lost[value]} of the {seen[value]} places where {who} gives it"
        return None
