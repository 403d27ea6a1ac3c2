"""Count the decisions that an artifact takes otherwise than the source."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from modelport.build.core.fidelity import Decision, Meaning
from modelport.build.reference.outputs.statistics import OutputStatistics
from modelport.runtime.core.gate import MIN_HOLDOUT_ROWS
from modelport.runtime.core.tensors import Array

_MOST_CONTESTS = 20_000  # That are kept of one call.
_MOST_RANKED = 256
_LEAST_RANKED = 20
_BY_CHANCE = 0.05  # How often an artifact that is just good enough may be faulted for one of its classes.
_WELL_SHOWN = 10  # Rows of a class.
_LEAST_CLOSE = 20
_REACH = 6.0  # Times the errors' root mean square. Leads beyond it say nothing of how often one flips.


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
    wanted, given = (np.moveaxis(scores, meaning.axis, -1) for scores in (expected, got))
    data = np.moveaxis(data, meaning.axis, -1)
    rows = data.sum(-1) > 1
    wanted, given = (np.where(data, scores, -np.inf)[rows] for scores in (wanted, given))
    if not len(wanted):
        return Contests(*[np.empty(0, int)] * 5)
    pair = np.argpartition(wanted, -2, axis=-1)[:, -2:]
    lead, rival = (np.diff(np.take_along_axis(scores, pair, -1))[:, 0] for scores in (wanted, given))
    chosen = wanted.argmax(-1)
    kinds = chosen if has_classes else np.full(len(lead), -1)
    return Contests(lead, rival, given.argmax(-1) == chosen, kinds, np.ones(len(lead), bool))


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
    """Every decision counts in the agreement. `seen` and `lost` count the clear ones, by class or label."""

    def __init__(self, decision: Decision, stats: OutputStatistics) -> None:
        self.decision, self._stats = decision, stats
        self._near_tie = stats.near_ties.get(decision, 0.0)
        self._reset()

    def _reset(self) -> None:
        self._seen, self._lost = Counter[int](), Counter[int]()
        self._kept: list[Array] = []
        self.total = self._flips = self._contests = 0

    def add(self, expected: Array, got: Array, data: Array) -> None:
        meaning = self._stats.meaning
        if self.decision == "threshold":
            self._count(thresholds(expected, got, data, meaning))
        else:
            self._count(choices(expected, got, data, meaning, self.decision == "class"))

    def _count(self, contests: Contests) -> None:
        clear, flipped = contests.lead > self._near_tie, contests.is_kept == 0
        for tally, chosen in ((self._seen, contests.counted > 0), (self._lost, flipped)):
            kinds, counts = np.unique(contests.kinds[clear & chosen], return_counts=True)
            tally.update(dict(zip(kinds.tolist(), counts.tolist(), strict=True)))
        swing = np.nan_to_num(np.abs(contests.rival - contests.lead), nan=np.inf, posinf=np.inf)
        self._kept.append(np.stack([contests.lead, swing], 1)[:: 1 + len(swing) // _MOST_CONTESTS])
        self.total += int(np.count_nonzero(contests.counted))
        self._flips += int(flipped.sum())
        self._contests += len(swing)

    def agreement(self) -> float | None:
        return 1 - self._flips / self.total if self.total else None

    def expected_loss(self) -> float:
        """The share of decisions that such errors flip on other inputs like these. 0 where it is not estimated.

        A count of two or three flips is mostly luck. How densely the close decisions lie is known much better, and so
        is how far the errors move them. Pairs of rows are many, and so is a count of them. A threshold that is only
        possible may lie in the tail of a quantity, where the few values beyond it say nothing.
        """
        meaning, (contests, share) = self._stats.meaning, self.contests()
        is_doubtful = self.decision == "threshold" and not (meaning.is_certain or meaning.is_probability)
        if self.decision == "order" or is_doubtful or len(contests) < MIN_HOLDOUT_ROWS or not self.total:
            return 0.0
        closest = np.argsort(contests[:, 0])[: max(_LEAST_CLOSE, round(2 * math.sqrt(len(contests))))]
        leads, swings = contests[closest].T
        reach = min(float(leads[-1]), _REACH * math.sqrt(np.square(swings).mean()))
        if not reach > 0:
            return 0.0
        close = 2 * float(np.maximum(1 - leads / reach, 0).sum())  # The nearest to a tie say most.
        # Half of the errors widen the lead. One deviation more than was counted leans towards refusing.
        flips = (close + math.sqrt(close)) * np.minimum(swings / reach, 1).mean() / 2
        return float(flips / len(contests) / share)

    def contests(self) -> tuple[Array, float]:
        """Each decision's lead and how far the error moved it; and the share of them that make up the total."""
        return np.concatenate([np.empty((0, 2)), *self._kept]), max(self.total, 1) / max(self._contests, 1)

    def lost_class(self, allowed: float) -> str | None:
        seen = {kind: count for kind, count in self._seen.items() if kind >= 0}
        if (kind := most_lost(seen, self._lost, allowed)) is None:
            return None
        word = "label" if self.decision == "threshold" else "class"
        return f"loses {word} {kind} in {self._lost[kind]} of the {seen[kind]} rows where the source gives it"


def most_lost(seen: Mapping[int, int], lost: Counter[int], allowed: float) -> int | None:
    """A class that loses more of its rows than chance explains, if `allowed` of all rows may be lost."""
    for kind in sorted(seen, key=lambda kind: -lost[kind] / seen[kind]):
        if lost[kind] <= allowed * seen[kind]:
            break
        is_rare_and_gone = 2 * lost[kind] > seen[kind] and statistics.median(seen.values()) >= _WELL_SHOWN
        if is_rare_and_gone or _probability_of(lost[kind], seen[kind], allowed) * len(seen) < _BY_CHANCE:
            return kind
    return None


class OrderTally(DecisionTally):
    """Every pair of rows is a decision: which of the two scores higher."""

    def __init__(self, stats: OutputStatistics) -> None:
        super().__init__("order", stats)
        self._scores: list[Array] = []

    def add(self, expected: Array, got: Array, data: Array) -> None:
        self._scores.append(np.stack([expected[data], got[data]]))

    def finish(self) -> None:
        scores = np.concatenate([np.empty((2, 0)), *self._scores], 1)[:, :_MOST_RANKED]
        self._reset()
        if scores.shape[1] < _LEAST_RANKED:
            return
        lower, higher = np.triu_indices(scores.shape[1], 1)
        scores = scores[:, np.argsort(scores[0])]
        lead, rival = scores[:, higher] - scores[:, lower]
        lead, rival = lead[lead > 0], rival[lead > 0]  # Equal scores have no order to keep.
        self._count(Contests(lead, rival, rival > 0, np.full(len(lead), -1), np.ones(len(lead), bool)))


def _probability_of(lost: int, count: int, rate: float) -> float:
    """Chernoff's bound on losing so many of `count` rows or more, where each is lost at this `rate`."""
    share, rate = lost / count, max(rate, 1e-12)
    rest = (1 - share) * math.log((1 - share) / (1 - rate)) if share < 1 else 0.0
    return math.exp(-count * (share * math.log(share / rate) + rest))
