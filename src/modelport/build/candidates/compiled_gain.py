"""What a compiled artifact gains over its program as it is, for `load` to tell where it has no package."""

import contextlib
import dataclasses
import functools

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.candidates.opened import Opened
from modelport.build.candidates.race import time_against
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.runner import COMPILED, COMPILED_GAIN


def gain_option(candidate: WorkerCandidate, workload: Workload) -> dict[str, float]:
    if not candidate.plan.options.get(COMPILED) or candidate.timing is None:
        return {}
    run, timing = workload.run, candidate.timing
    plain = Opened(workload, dataclasses.replace(candidate.plan, options=candidate.options | {COMPILED: False}))
    with contextlib.suppress(StepError), contextlib.ExitStack() as cleanup, run.budget.phase("timing"):
        cleanup.callback(plain.release)
        ours = functools.partial(plain.run_round, candidate.stored)
        slower = time_against(run, ours, (candidate.run_round, timing), rematch=False)
        return {COMPILED_GAIN: round(slower.measure(run.request.objective) / timing.measure(run.request.objective), 2)}
    return {}
