"""Hold an artifact that has passed here to its gate again, on the platform that will serve it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Mapping

from modelport.build.candidates.opened import Opened
from modelport.build.candidates.steps import Stored
from modelport.build.core.budget import Phase
from modelport.build.core.plan import Plan
from modelport.build.core.request import Artifact
from modelport.build.verify.verdict import WORST_FIRST, Verdict
from modelport.build.workers.run import Run
from modelport.build.workloads.together import verify_chain
from modelport.runtime.core.errors import StepError
from modelport.runtime.rpc.worker import Worker


def gate_elsewhere(
    run: Run, plan: Plan, stored: Mapping[str, Stored], gate: Callable[[Worker], Verdict], here: Verdict
) -> Verdict:
    opened = Opened(run, plan, run.request.platform)
    with _verifying(run, plan):
        try:
            there = gate(opened.worker(stored))
        except StepError as error:
            there = Verdict("failed", str(error))
        finally:
            opened.release()
    return _together(here, there, run)


def chain_elsewhere(run: Run, plan: Plan, artifact: Artifact, here: Verdict) -> Verdict:
    with _verifying(run, plan):
        there = verify_chain(run, dataclasses.replace(artifact, platform=run.request.platform), plan.is_exact)
    return _together(here, there, run)


def _verifying(run: Run, plan: Plan) -> contextlib.AbstractContextManager[None]:
    assert run.elsewhere is not None
    phase: Phase = "emulating" if run.elsewhere.is_emulated else "verifying"
    return run.doing(phase, f"Verifying {plan.name} on {run.elsewhere.name}")


def _together(here: Verdict, there: Verdict, run: Run) -> Verdict:
    """The platform's figures are reported, but for a stream's, since those hold times."""
    is_worse = WORST_FIRST.index(there.status) < WORST_FIRST.index(here.status)
    return dataclasses.replace(
        there,
        status=there.status if is_worse else here.status,
        reason=f"on {run.request.platform}, {there.reason}" if is_worse else here.reason,
        stream=here.stream,
        domain=here.domain,
        warnings=here.warnings or there.warnings,
    )
