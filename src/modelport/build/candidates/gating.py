"""Hold one candidate's opened artifacts to all the gates that apply to them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

from modelport.build.candidates.elsewhere import check_elsewhere
from modelport.build.candidates.opened import Opened
from modelport.build.candidates.steps import Stored
from modelport.build.core.plan import Plan
from modelport.build.verify.sequence import Scope, Trial
from modelport.build.verify.verdict import USABLE, Verdict
from modelport.build.workloads.calls import Assembly, Workload
from modelport.runtime.core.domain import Domain
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.runner import GENERATES, KERNELS, Artifact

_MOST_BYTES_AHEAD = 300 << 20


class Gating:
    """The `plan` has all the runtime's options. With `elsewhere`, what passes here is tried on the run's platform."""

    def __init__(self, workload: Workload, plan: Plan, opened: Opened) -> None:
        self._workload, self._plan, self._opened = workload, plan, opened
        self._run, self._verifiers = workload.run, workload.verifiers
        self._passed_here: dict[tuple[str, str], Verdict] = {}

    def has_passed_here(self, entry: str, stored: Stored) -> bool:
        return (entry, stored.key) in self._passed_here

    def check_entry(
        self, entry: str, stored: Stored, elsewhere: bool, inherited: Domain, has_fallback: bool
    ) -> Verdict:
        """Hold one entry to its gate. `inherited` is the domain of the artifact that this one was made from."""
        scope = Scope(
            self._plan.sizes(entry),
            dataclasses.replace(inherited, empty=()),
            has_fallback=has_fallback and not stored.has_kv_cache,
            reopen=lambda: self._opened.worker({entry: stored}).limited(self._verifiers[entry].time_limit),
        )
        here = self._passed_here.get((entry, stored.key)) or self._check_here(entry, stored, scope)
        if here.status not in USABLE:
            return here
        self._passed_here[entry, stored.key] = here
        if not (elsewhere and self._run.elsewhere):
            return here
        settled = dataclasses.replace(_settled(scope, here), is_emulated=self._run.elsewhere.is_emulated)
        return self._elsewhere(lambda opened: self._judge(opened, entry, stored, settled), here)

    def check_together(self, stored: Mapping[str, Stored], artifact: Artifact, elsewhere: bool) -> Verdict | None:
        has_kv_cache = any(each.has_kv_cache for each in stored.values())

        def check(opened: Opened) -> Verdict | None:
            open_all = functools.partial(opened.worker, stored)
            assembly = Assembly(artifact, self._plan.precision, has_kv_cache, opened.platform, open_all)
            return self._workload.check_together(assembly)

        here = check(self._opened)
        return self._elsewhere(check, here) if elsewhere and here and here.status in USABLE else here

    def _elsewhere(self, check: Callable[[Opened], Verdict | None], here: Verdict) -> Verdict:
        return check_elsewhere(self._workload, self._with_options(self._opened.row_options), check, here)

    def _with_options(self, options: Mapping[str, object]) -> Plan:
        return dataclasses.replace(self._plan, options={**self._plan.options, **options})

    def _check_here(self, entry: str, stored: Stored, scope: Scope) -> Verdict:
        is_tuning = self._plan.endings == ((),)
        if not self._plan.has_kernels or is_tuning:
            verdict = self._judge(self._opened, entry, stored, scope)
        else:
            with self._opening_without_kernels(entry, stored) as plain:
                verdict = self._judge(self._opened, entry, stored, scope)
                if verdict.status in USABLE:
                    verdict = self._without_kernels(plain(), entry, stored, _settled(scope, verdict)) or verdict
        return self._verifiers[entry].noting_sizes(verdict, self._plan.name, scope.sizes)

    def _judge(self, opened: Opened, entry: str, stored: Stored, scope: Scope, calls_only: bool = False) -> Verdict:
        worker = opened.worker({entry: stored}).limited(self._verifiers[entry].time_limit)
        export, has_fixed_ranges = stored.lineage[0].built, any(each.built.has_fixed_ranges for each in stored.lineage)
        trial = Trial(
            entry, worker, self._plan.precision, scope, stored.has_kv_cache, export, has_fixed_ranges, calls_only
        )
        return self._workload.check_entry(trial)

    @contextlib.contextmanager
    def _opening_without_kernels(self, entry: str, stored: Stored) -> Iterator[Callable[[], Opened]]:
        """Unpacking the weights takes one core for seconds, so a small model's go on beside the gate."""
        # Unpacking a language model's weights ahead of the calls would take several times the source's memory.
        options = {KERNELS: False, GENERATES: False, "literal": stored.has_kv_cache}
        plain = Opened(self._workload, self._with_options(options))
        try:
            with ThreadPoolExecutor(1) as pool:
                is_ahead = stored.size_bytes < _MOST_BYTES_AHEAD and self._run.request.threads > 1
                if is_ahead:
                    plain.start()  # From this thread, as every worker is.
                opening = [pool.submit(plain.worker, {entry: stored})] if is_ahead else []

                def finished() -> Opened:
                    wait(opening)  # If it failed, so will the next use.
                    return plain

                yield finished
        finally:
            plain.release()

    def _without_kernels(self, plain: Opened, entry: str, stored: Stored, scope: Scope) -> Verdict | None:
        """A rejection, if the file is wrong in a runtime that runs the operators' functions in their place."""
        verifier = self._verifiers[entry]
        try:
            worker = plain.worker({entry: stored}).limited(verifier.time_limit)
            if self._run.request.thorough:
                verdict = self._judge(plain, entry, stored, scope, calls_only=True)
                reason = None if verdict.status in USABLE else verdict.reason
            else:
                twin = None if self._plan.is_exact else self._opened.worker({entry: stored})
                reason = verifier.spot_check(worker, twin, scope, stored.has_kv_cache)
        except StepError as error:
            reason = str(error)
        return Verdict("rejected", f"without modelport's kernels, {reason}") if reason else None


def _settled(scope: Scope, verdict: Verdict) -> Scope:
    """The scope for another run of the artifact that got this verdict."""
    return Scope(scope.sizes, verdict.domain, is_settled=True)
