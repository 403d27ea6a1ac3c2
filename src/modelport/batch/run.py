"""Run the jobs that are missing. One failure does not stop the rest."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.batch import job as one
from modelport.batch.inputs import files_read, fingerprint
from modelport.batch.job import JobResult
from modelport.batch.jobs import BatchJob
from modelport.build.system.bundles import check_destination

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Work:
    """A job that has to run. `number` is its place in the file."""

    number: int
    job: BatchJob
    files: list[Path]
    fingerprint: str
    replace: bool


def triage(jobs: Sequence[BatchJob], force: bool, results: list[JobResult]) -> Iterator[Work]:
    """Fills in the results of the jobs that need not or cannot run. Lazily: a job may read an earlier one's output."""
    for number, job in enumerate(jobs):
        try:
            files = files_read(job)
            key, forced = fingerprint(job, files), force or job.options.get("force", False)
            is_ours, result = one.earlier(job, key)
            if result and not force:
                results[number] = result
                continue
            check_destination(job.path(job.output), is_ours or forced)
        except Exception as error:
            results[number] = one.failed(job, error)
            continue
        yield Work(number, job, files, key, is_ours or forced)


def run_here(works: Iterator[Work], results: list[JobResult], progress: Progress) -> None:
    """One job at a time, since each one times its candidates."""
    for work in works:
        tell = functools.partial(_tell, progress, f"{work.number + 1}/{len(results)} {work.job.name}")
        try:
            with one.delivering(work.job, work.fingerprint, work.replace) as (scratch, take):
                result, bundle = one.build(work.job, scratch, tell)
                take(result, bundle)
        except Exception as error:
            result = one.failed(work.job, error)
        results[work.number] = result


def _tell(progress: Progress, label: str, step: str) -> None:
    progress(f"{label}: {step}")
