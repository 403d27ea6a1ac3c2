"""Count the decisions that an artifact takes otherwise than the source."""

from __future__ import annotations

import math
import statistics
from collections import Counter
from dataclasses import dataclass

import numpy as np

from modelport.core.fidelity import Decision, Meaning
from modelport.core.tensors import Array
from modelport.fidelity.yardstick import NEAR_TIE, Yardstick, in_logs

_MOST_CONTESTS = 20_000  # That are kept of one call.
_MOST_RANKED = 256
_LEAST_RANKED = 20
_BY_CHANCE = 0.05  # How often an artifact that is just good enough may be faulted for one of its classes.
_WELL_SHOWN = 10  # Rows of a class.


@dataclass(frozen=True)
class Contests:
    """Decisions, each with the source's `lead` for its answer, and the artifact's for that same answer.

    `rival` is the artifact's lead over the source's runner-up. `kinds` are the classes or labels that the source
    gives, or -1. Only those that are `counted` make up the total, though a flip of any other counts against it.
    """

    lead: Array
    rival: Array
    is_kept: Array
    kinds: Array
    counted: Array


def choices(expected: Array, got: Array, data: Array, meaning: Meaning, has_classes: bool) -> Contests:
    wanted, given = (np.moveaxis(in_logs(scores, meaning), meaning.axis, -1) for scores in (expected, got))
    data = np.moveaxis(data, meaning.axis, -1)
    rows = data.sum(-1) > 1
    wanted, given = (np.where(data, scores, -np.inf)[rows] for scores in (wanted, given))
    if not len(wanted):
        return Contests(*[np.empty(0, int)] * 5)
    pair = np.argpartition(wanted, -2, axis=-1)[:, -2:]
    lead, rival = (np.diff(np.take_along_axis(scores, pair, -1))[:, 0] for scores in (wanted, given))
    kinds = pair[:, 1] if has_classes else np.full(len(lead), -1)
    return Contests(lead, rival, given.argmax(-1) == pair[:, 1], kinds, np.ones(len(lead), bool))


def thresholds(expected: Array, got: Array, data: Array, meaning: Meaning) -> Contests:
    """Most labels are absent from most rows, so agreement is a share of those that either side gives."""
    axis = meaning.axis or None
    wanted, given, data = (
        each.reshape(-1, 1) if axis is None else np.moveaxis(each, axis, -1).reshape(-1, each.shape[axis])
        for each in (expected, got, data)
    )
    if meaning.channels:
        data = data & np.isin(np.arange(data.shape[1]), meaning.channels)
    limit = 0.5 if meaning.is_probability else 0.0
    labels = np.nonzero(data)[1]
    wanted, given = wanted[data] - limit, given[data] - limit
    is_given, is_kept = wanted > 0, (wanted > 0) == (given > 0)
    rival = np.where(is_given, given, -given)
    return Contests(np.abs(wanted), rival, is_kept, np.where(is_given, labels, -1), is_given | ~is_kept)


class DecisionTally:
    """`seen` and `lost` count rows by the source's class or label."""

    def __init__(self, decision: Decision, yardstick: Yardstick) -> None:
        self.decision, self._yardstick = decision, yardstick
        self._near_tie = yardstick.near_ties.get(decision, 0.0)
        self._seen, self._lost = Counter[int](), Counter[int]()
        self._kept: list[Array] = []
        self._contests = 0

    def add(self, expected: Array, got: Array, data: Array) -> None:
        meaning = self._yardstick.meaning
        if self.decision == "threshold":
            self._count(thresholds(expected, got, data, meaning))
        else:
            self._count(choices(expected, got, data, meaning, self.decision == "class"))

    def _count(self, contests: Contests) -> None:
        clear = contests.lead > self._near_tie
        for tally, chosen in ((self._seen, contests.counted), (self._lost, contests.is_kept == 0)):
            kinds, counts = np.unique(contests.kinds[clear & (chosen > 0)], return_counts=True)
            tally.update(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))
        swing = np.nan_to_num(np.abs(contests.rival - contests.lead), nan=np.inf, posinf=np.inf)
        every = 1 + int(clear.sum()) // _MOST_CONTESTS
        self._kept.append(np.stack([contests.lead, swing], 1)[clear][::every])
        self._contests += int(clear.sum())

    @property
    def total(self) -> int:
        return self._seen.total()

    def agreement(self) -> float | None:
        return 1 - self._lost.total() / self.total if self.total else None

    def contests(self) -> tuple[Array, float]:
        """Each clear decision's lead and how far the error moved it; and the share of them that make up the total."""
        return np.concatenate([np.empty((0, 2)), *self._kept]), max(self.total, 1) / max(self._contests, 1)

    def lost_class(self, allowed: float) -> str | None:
        """A class that loses more of its rows than chance explains, if `allowed` of all rows may be lost."""
        seen = {kind: count for kind, count in self._seen.items() if kind >= 0}
        for kind in sorted(seen, key=lambda kind: -self._lost[kind] / seen[kind]):
            count, lost = seen[kind], self._lost[kind]
            if lost <= allowed * count:
                break
            is_rare_and_gone = 2 * lost > count and statistics.median(seen.values()) >= _WELL_SHOWN
            if is_rare_and_gone or _chance_of(lost, count, allowed) * len(seen) < _BY_CHANCE:
                word = "label" if self.decision == "threshold" else "class"
                return f"loses {word} {kind} in {lost} of the {count} rows where the source gives it"
        return None


class OrderTally(DecisionTally):
    """Every pair of rows is a decision: which of the two scores higher."""

    def __init__(self, yardstick: Yardstick) -> None:
        super().__init__("order", yardstick)
        self._scores: list[Array] = []

    def add(self, expected: Array, got: Array, data: Array) -> None:
        self._scores.append(np.stack([expected[data], got[data]]))

    def finish(self) -> None:
        scores = np.concatenate([np.empty((2, 0)), *self._scores], 1)[:, :_MOST_RANKED]
        self._seen, self._lost, self._kept, self._contests = Counter(), Counter(), [], 0
        if scores.shape[1] < _LEAST_RANKED:
            return
        if self._yardstick.meaning.is_probability:
            scores = np.clip(scores, 1e-30, 1 - 1e-6)
            scores = np.log(scores / (1 - scores))
        # The standard deviation that these quartiles would mean, which a few large scores do not raise.
        low, high = np.percentile(scores[0], (25, 75))
        self._near_tie = NEAR_TIE * float(high - low) / 1.35
        lower, higher = np.triu_indices(scores.shape[1], 1)
        scores = scores[:, np.argsort(scores[0])]
        lead, rival = scores[:, higher] - scores[:, lower]
        self._count(Contests(lead, rival, rival > 0, np.full(len(lead), -1), np.ones(len(lead), bool)))


def _chance_of(lost: int, count: int, rate: float) -> float:
    """Chernoff's bound on losing so many of `count` rows or more, where each is lost at this `rate`."""
    share, rate = lost / count, max(rate, 1e-12)
    rest = (1 - share) * math.log((1 - share) / (1 - rate)) if share < 1 else 0.0
    return math.exp(-count * (share * math.log(share / rate) + rest))
