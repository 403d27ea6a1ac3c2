"""A candidate's time in each type of operator, where that is cheap to find."""

import contextlib
import dataclasses

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.core.report import Report
from modelport.build.workers import artifact_tasks
from modelport.build.workers.run import Run
from modelport.runtime.core.errors import ModelportError

_BUDGET_SHARE = 0.1
_PROFILED_CALLS = 5
_START_SECONDS = 1.0
_LOADED_BYTES_PER_SECOND = 2e8


def profile_operators(candidate: WorkerCandidate, run: Run) -> dict[str, dict[str, float]]:
    """Milliseconds by entry and type. Entries that could not be profiled are left out."""
    format, options = candidate.format, candidate.plan.options
    estimate = _START_SECONDS + _PROFILED_CALLS * run.call_seconds + candidate.size_bytes / _LOADED_BYTES_PER_SECOND
    can_tell = format.operator_times and candidate.timing is not None and not candidate.plan.on_gpu
    if not can_tell or estimate > _BUDGET_SHARE * run.request.budget:
        return {}
    threads, times = options.get("threads", run.request.threads), {}
    # The profiler is an extra, so its failure is no error.
    with (
        contextlib.suppress(ModelportError),
        run.budget.phase("timing"),
        run.pool.borrowed(format.engine.library, "operators") as worker,
    ):
        worker.limited(10 + 3 * estimate)
        for entry in run.reference.entries:
            path, case = candidate.stored[entry.name].path, entry.timing[len(entry.timing) // 2]
            times[entry.name] = worker.call(artifact_tasks.time_operators, format.name, path, case, threads, options)
    return times


def with_operator_times(report: Report, chosen: WorkerCandidate, run: Run) -> Report:
    times = profile_operators(chosen, run)
    entries = tuple(dataclasses.replace(entry, operator_ms=times.get(entry.name, {})) for entry in report.entries)
    return dataclasses.replace(report, entries=entries)
