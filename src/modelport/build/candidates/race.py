"""Time a candidate against the leader, and at last the source against the winner."""

from collections.abc import Callable
from typing import TypeAlias

from modelport.build.system import stopwatch
from modelport.build.system.timing import Timing, interleave, relative, typical
from modelport.build.workers.run import Run
from modelport.build.workloads.calls import Workload

Round: TypeAlias = Callable[[float], Timing]

_CLEAR = 1.3  # A lead like this needs no more rounds to show.
_REMATCH_SHARE = 0.02  # Of the budget, for each rival.
_REMATCH_ROUNDS = 9


def _seconds(run: Run) -> float:
    """The time allowed for one race."""
    one_pass = sum(entry.seconds_per_call * len(entry.timing) for entry in run.reference.entries)
    return min(max(0.3, 50 * one_pass), 0.7, run.request.budget / 20)


def time_against(run: Run, ours: Round, pace: tuple[Round, Timing] | None, rematch: bool) -> Timing:
    """`pace` is the rival and its timing, on whose scale the result is. Only these two need be in memory."""
    seconds = _seconds(run)
    if pace is None:
        return ours(seconds / 6)
    theirs, anchor = pace
    if not rematch:
        mine, others = interleave([ours, theirs], seconds, clear=_CLEAR)
        return relative(mine, others, anchor)
    pair = (ours(0).latency + theirs(0).latency) * max(len(entry.timing) for entry in run.reference.entries)
    affordable = int(_REMATCH_SHARE * run.request.budget / (pair + 0.1))
    mine, others = interleave([ours, theirs], seconds, min(max(affordable, 3), _REMATCH_ROUNDS), 2 * _CLEAR - 1)
    return relative(mine, others, anchor)


def time_source(workload: Workload, winner: Round) -> tuple[Timing, Timing]:
    """The winner's timing and the source's, side by side. Raises StepError."""
    run = workload.run
    workload.load_source_for_timing()

    def source(seconds: float) -> Timing:
        return run.source.call(stopwatch.run_round, run.folder, seconds)

    ours, theirs = interleave([winner, source], _seconds(run) * (1 if run.request.search else 0.5), least=2)
    return typical(ours), relative(theirs, ours, typical(ours))
