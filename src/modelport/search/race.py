"""Rank candidates by timing each against the leader, and choose."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from modelport.core.errors import StepError
from modelport.reference.evidence import Reference
from modelport.search import source_tasks
from modelport.search.trial import Trial
from modelport.search.workshop import Workshop
from modelport.system import stopwatch
from modelport.system.timing import Timing, interleave, relative, typical

# Timings this close are a tie, which goes to the more exact artifact, and then to the simpler one.
_LOSSY_HANDICAP = 1.05
_COMPLEXITY_HANDICAP = 1.015
CLOSE = 1.3
_REMATCH_SHARE = 0.04  # Of the budget, for each rival.
_REMATCH_ROUNDS = 15


class Race:
    def __init__(self, workshop: Workshop, study: Reference) -> None:
        self._workshop, self._study = workshop, study
        self._objective = workshop.request.objective
        self.source: Timing | None = None
        call = sum(entry.seconds_per_call * len(entry.timing) for entry in study.entries)
        self._cases = max(len(entry.timing) for entry in study.entries)
        self._seconds = min(max(0.4, 200 * call), 1.5, workshop.request.budget / 20)

    def measure(self, trial: Trial) -> float:
        """The figure that the objective wants low."""
        if self._objective == "size":
            return trial.size_bytes
        if trial.timing is None:
            return float("inf")
        return trial.timing.latency if self._objective == "latency" else trial.timing.interval

    def cost(self, trial: Trial) -> float:
        steps = max(map(len, trial.chains.values())) + len(trial.plan.options) + (trial.runtime != "onnxruntime")
        return self.measure(trial) * _COMPLEXITY_HANDICAP**steps * (1 if trial.is_exact else _LOSSY_HANDICAP)

    def best(self, trials: Sequence[Trial]) -> Trial | None:
        return min(trials, key=self.cost, default=None)

    def time(self, trial: Trial, rival: Trial | None, rematch: bool = False) -> None:
        """Sets the trial's timing. Only two candidates are ever in memory, whatever the number planned."""
        if rival is None or rival.timing is None:
            trial.timing = typical(interleave([trial.run_round], self._seconds / 2)[0])
            return
        pair = sum(each.run_round(0).latency for each in (trial, rival)) * self._cases
        contenders = [trial.run_round, rival.run_round]
        if rematch:
            affordable = int(_REMATCH_SHARE * self._workshop.request.budget / (pair + 0.3))
            ours, theirs = interleave(contenders, 2.5 * self._seconds, min(max(affordable, 3), _REMATCH_ROUNDS))
        else:
            ours, theirs = interleave(contenders, self._seconds)
        trial.timing = relative(ours, theirs, rival.timing)

    def finish(self, chosen: Trial, trials: Sequence[Trial]) -> None:
        """Time the source beside the chosen artifact, and put every timing on the scale of that moment."""
        workshop = self._workshop
        if chosen.timing is None:
            return
        with contextlib.suppress(StepError):
            source = workshop.source.limited(workshop.patience)
            source.call(source_tasks.load_for_timing, workshop.folder, self._study.entries)
            chosen.run_round(0)
            contenders = [chosen.run_round, lambda seconds: source.call(stopwatch.run_round, workshop.folder, seconds)]
            ours, theirs = interleave(contenders, self._seconds * (2 if workshop.request.search else 1))
            then, now = chosen.timing, typical(ours)
            for trial in trials:
                trial.timing = trial.timing and relative([trial.timing], [then], now)
            self.source = relative(theirs, ours, now)
