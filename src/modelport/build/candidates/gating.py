"""Hold one candidate's opened artifacts to all the gates that apply to them."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping

from modelport.build.candidates.elsewhere import chain_elsewhere, gate_elsewhere
from modelport.build.candidates.opened import Opened
from modelport.build.candidates.steps import Stored
from modelport.build.core.plan import Plan
from modelport.build.core.request import Artifact
from modelport.build.verify.verdict import USABLE, Verdict
from modelport.build.verify.verifier import Scope, Verifier
from modelport.build.workers.run import Run
from modelport.build.workloads.together import verify_chain, verify_generation
from modelport.runtime.core.domain import Domain
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.runner import GENERATES, KERNELS
from modelport.runtime.rpc.worker import Worker


class Gating:
    """The `plan` has all the runtime's options. With `elsewhere`, what passes here is tried on the run's platform."""

    def __init__(self, run: Run, plan: Plan, opened: Opened, verifiers: Mapping[str, Verifier]) -> None:
        self._run, self._plan, self._opened, self._verifiers = run, plan, opened, verifiers
        self._passed_here: dict[tuple[str, str], Verdict] = {}

    def has_passed_here(self, entry: str, stored: Stored) -> bool:
        return (entry, stored.key) in self._passed_here

    def check_entry(
        self, entry: str, stored: Stored, elsewhere: bool, inherited: Domain, has_fallback: bool
    ) -> Verdict:
        """`inherited` is the domain of the artifact that this one was made from."""
        scope = Scope(
            self._plan.sizes(entry),
            dataclasses.replace(inherited, empty=()),
            has_fallback=has_fallback and not stored.has_cache,
            reopen=lambda: self._opened.worker({entry: stored}).limited(self._verifiers[entry].time_limit),
        )
        here = self._passed_here.get((entry, stored.key)) or self._check_here(entry, stored, scope)
        if here.status not in USABLE:
            return here
        self._passed_here[entry, stored.key] = here
        gate = functools.partial(self._whole_gate, entry, stored, _settled(scope, here))
        return self._elsewhere({entry: stored}, gate, here) if elsewhere else here

    def check_chained(self, stored: Mapping[str, Stored], artifact: Artifact, elsewhere: bool) -> Verdict:
        """The entries together."""
        has_cache = any(each.has_cache for each in stored.values())
        generate = functools.partial(self._with_generation, Verdict("verified"))
        if has_cache:
            here = generate(self._opened.worker(stored))
        else:
            here = verify_chain(self._run, artifact, self._plan.is_exact)
            if here.status in USABLE and (passages := self._run.reference.passages) and passages.has_long_recording:
                found = generate(self._opened.worker(stored))
                here = dataclasses.replace(here, generation=found.generation) if found.status in USABLE else found
        if not elsewhere or here.status not in USABLE:
            return here
        if has_cache:
            return self._elsewhere(stored, generate, here)
        return chain_elsewhere(self._run, self._plan, artifact, here)

    def _elsewhere(self, stored: Mapping[str, Stored], gate: Callable[[Worker], Verdict], here: Verdict) -> Verdict:
        return gate_elsewhere(self._run, self._with_options(self._opened.row_options), stored, gate, here)

    def _with_options(self, options: Mapping[str, object]) -> Plan:
        return dataclasses.replace(self._plan, options={**self._plan.options, **options})

    def _check_here(self, entry: str, stored: Stored, scope: Scope) -> Verdict:
        verdict = self._whole_gate(entry, stored, scope, self._opened.worker({entry: stored}))
        is_tuning = self._plan.endings == ((),)
        if self._plan.has_kernels and not is_tuning and verdict.status in USABLE:
            verdict = self._without_kernels(entry, stored, _settled(scope, verdict)) or verdict
        return self._verifiers[entry].noting_sizes(verdict, self._plan.name, scope.sizes)

    def _whole_gate(self, entry: str, stored: Stored, scope: Scope, worker: Worker) -> Verdict:
        verdict = self._call_by_call(entry, stored, scope, worker)
        if stored.has_cache and self._run.reference.is_language_model and verdict.status in USABLE:
            return self._with_generation(verdict, worker)
        return verdict

    def _call_by_call(self, entry: str, stored: Stored, scope: Scope, worker: Worker) -> Verdict:
        verifier = self._verifiers[entry]
        worker.limited(verifier.time_limit)
        if self._plan.is_exact:
            return verifier.exact(worker, stored.lineage[0].built, scope)
        if stored.has_cache:
            return dataclasses.replace(verifier.gross_faults(worker), domain=scope.domain)
        return verifier.lossy(worker, scope, any(each.built.has_fixed_ranges for each in stored.lineage))

    def _with_generation(self, verdict: Verdict, worker: Worker) -> Verdict:
        found = verify_generation(self._run, worker, self._plan.precision)
        is_enough = self._plan.is_exact and found.status in USABLE
        return verdict if is_enough else dataclasses.replace(found, domain=verdict.domain)

    def _without_kernels(self, entry: str, stored: Stored, scope: Scope) -> Verdict | None:
        """A rejection, if the file is wrong in a runtime that runs the operators' functions in their place."""
        verifier = self._verifiers[entry]
        # Unpacking a language model's weights ahead of the calls would take several times the source's memory.
        plain = Opened(self._run, self._with_options({KERNELS: False, GENERATES: False, "literal": stored.has_cache}))
        try:
            worker = plain.worker({entry: stored}).limited(verifier.time_limit)
            if self._run.request.thorough:
                verdict = self._call_by_call(entry, stored, scope, worker)
                reason = None if verdict.status in USABLE else verdict.reason
            else:
                twin = None if self._plan.is_exact else self._opened.worker({entry: stored})
                reason = verifier.spot_check(worker, twin, scope, stored.has_cache)
        except StepError as error:
            reason = str(error)
        finally:
            plain.release()
        return Verdict("rejected", f"without modelport's kernels, {reason}") if reason else None


def _settled(scope: Scope, verdict: Verdict) -> Scope:
    """For another run of the artifact that got this verdict."""
    return Scope(scope.sizes, verdict.domain, is_settled=True)
