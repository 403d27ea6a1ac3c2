"""What a pass needs to try a model on its cases, within a quota that is counted and never timed."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from modelport.build.core.job import Job
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case

Call: TypeAlias = Callable[[Tensors], Sequence[Array]]


class Quota:
    """The calls of the model that a step may still make. So a busy machine builds the same artifact as an idle one.

    Writing and opening a trial counts as the job's `calls_per_build`.
    """

    def __init__(self, calls: float, parent: Quota | None = None) -> None:
        self.left, self._parent = calls, parent

    def spend(self, calls: float = 1) -> None:
        self.left -= calls
        if self._parent:
            self._parent.spend(calls)

    def share(self, fraction: float) -> Quota:
        """What is spent from the share is spent from this quota too."""
        return Quota(self.left * fraction, self)


@contextmanager
def scratch(job: Job) -> Iterator[Path]:
    """A folder beside the target: the system's own may be small, or held in memory."""
    with tempfile.TemporaryDirectory(dir=job.target.parent, prefix=".trial-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def cases_within(paths: Sequence[Path], quota: Quota) -> Iterator[Case]:
    """The cases in order, for as long as the quota lasts, and at least one."""
    for path in paths:
        quota.spend()
        yield read_case(path)
        if quota.left <= 0:
            return


def search_cases(job: Job) -> tuple[Path, ...]:
    return job.search or job.calibration
