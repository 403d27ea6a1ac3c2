"""Add the chosen artifact's time per operator to a report, where that is cheap."""

from __future__ import annotations

import contextlib
import dataclasses

from modelport.core.errors import ModelportError
from modelport.core.report import Report
from modelport.core.request import Artifact
from modelport.reference.evidence import Reference
from modelport.search.operators import PROFILED_RUNTIMES, RUNS, time_by_operator
from modelport.search.trial import Trial
from modelport.search.workshop import Workshop

_BUDGET_SHARE = 0.1
_START_SECONDS = 1.0
_LOADED_BYTES_PER_SECOND = 2e8


def with_operator_times(report: Report, chosen: Trial, study: Reference, workshop: Workshop) -> Report:
    plan, request = chosen.plan, workshop.request
    calls = RUNS * sum(entry.seconds_per_call for entry in study.entries)
    estimate = _START_SECONDS + calls + chosen.size_bytes / _LOADED_BYTES_PER_SECOND
    can_tell = chosen.runtime in PROFILED_RUNTIMES and chosen.timing is not None and not plan.on_gpu
    if not can_tell or estimate > _BUDGET_SHARE * request.budget:
        return report
    artifact = Artifact(chosen.runtime, {name: each.path for name, each in chosen.products.items()}, plan.options)
    threads, times = plan.options.get("threads", request.threads), {}
    # The profiler is an extra, so it gets a process of its own and its failure costs only the table.
    with contextlib.suppress(ModelportError), workshop.worker("operators") as worker:
        for entry in study.entries:
            case = entry.timing[len(entry.timing) // 2]
            times[entry.name] = worker.limited(10 + 3 * estimate).call(
                time_by_operator, artifact, entry.name, case, threads
            )
    entries = tuple(dataclasses.replace(entry, operator_ms=times.get(entry.name, {})) for entry in report.entries)
    return dataclasses.replace(report, entries=entries)
