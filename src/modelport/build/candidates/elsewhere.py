"""Hold an artifact that has passed here to its gate again, on the platform that will serve it."""

import dataclasses
from collections.abc import Callable

from modelport.build.candidates.opened import Opened
from modelport.build.core.plan import Plan
from modelport.build.verify.verdict import WORST_FIRST, Verdict
from modelport.build.workers.run import Run
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.errors import StepError


def check_elsewhere(
    workload: Workload, plan: Plan, check: Callable[[Opened], Verdict | None], here: Verdict
) -> Verdict:
    run, platform = workload.run, workload.run.elsewhere
    assert platform is not None
    opened = Opened(workload, plan, platform.name)
    with run.doing("emulating" if platform.is_emulated else "verifying", f"Verifying {plan.name} on {platform.name}"):
        try:
            there = check(opened)
        except StepError as error:
            there = Verdict("failed", str(error))
        finally:
            opened.release()
    assert there is not None
    return _together(here, there, run)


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
