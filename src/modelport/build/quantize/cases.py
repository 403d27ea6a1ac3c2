"""What a pass needs to try a model on its cases within a time limit."""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import numpy as np

from modelport.build.core.job import Job
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case

Call: TypeAlias = Callable[[Tensors], Sequence[Array]]


class Clock:
    """What is left of the time that a step may spend."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def share(self, fraction: float) -> Clock:
        return Clock(self.left * fraction)


@contextmanager
def scratch(job: Job) -> Iterator[Path]:
    """A folder beside the target: the system's own may be small, or held in memory."""
    with tempfile.TemporaryDirectory(dir=job.target.parent, prefix=".trial-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def cases_within(paths: Sequence[Path], clock: Clock) -> Iterator[Case]:
    """The cases in order, for as long as there is time, and at least one."""
    for path in paths:
        yield read_case(path)
        if clock.left <= 0:
            return


def search_cases(job: Job) -> tuple[Path, ...]:
    return job.search or job.calibration


def race(calls: Sequence[Call], inputs: Sequence[Tensors], clock: Clock, rounds: int = 15) -> list[float]:
    """Seconds for each call over all the inputs: interleaved, and the least of several rounds."""
    best = np.full((len(calls), len(inputs)), math.inf)
    for _ in range(rounds):
        started = time.perf_counter()
        for row, call in enumerate(calls):
            for column, tensors in enumerate(inputs):
                start = time.perf_counter()
                call(tensors)
                best[row, column] = min(best[row, column], time.perf_counter() - start)
        if clock.left < time.perf_counter() - started:
            break
    return [float(total) for total in best.sum(1)]
