"""A candidate that is really built, timed and verified, by the run's workers."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias, cast

from modelport.build.candidates.advice import advise
from modelport.build.candidates.attempts import (
    RouteAttempt,
    most_telling,
    point_to_rounding,
    with_mend,
    with_the_others,
)
from modelport.build.candidates.gating import Gating
from modelport.build.candidates.opened import Opened
from modelport.build.candidates.race import time_against
from modelport.build.candidates.steps import Steps, Stored
from modelport.build.core.job import method_names
from modelport.build.core.plan import Move, Plan, Route
from modelport.build.core.table import Format, Step, records
from modelport.build.reference.code import merge_code
from modelport.build.search.candidate import CandidateState, Stage
from modelport.build.search.routes import find_routes, with_earlier_first
from modelport.build.system.timing import Timing
from modelport.build.verify import on_artifact
from modelport.build.verify.verdict import PASSED, WORST_FIRST, Verdict
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.domain import DOMAINS, Domain, narrowness
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.rows import PADDING_SWITCH
from modelport.runtime.engines.runner import COMPILED, SKIPPED_PADDING, Artifact

Check: TypeAlias = Callable[[str, Stored], Verdict | None]
Way: TypeAlias = tuple[Stored | None, Route]  # Where to start, and the steps from there.

CHAINED = "(chained)"  # What the report calls the entries together.
_ROUTES_ONCE_MET = 3  # With an artifact in hand, a format that needs more repairs than this is not worth the wait.
_COMPILE_SECONDS = 30.0
_MIXED_ROWS = "a row's answer depends on the other rows of its batch, and this model cannot be run one row at a time"
_ROUNDING = (
    "Two routes agree with each other and miss by a hair, which points to rounding and not to a fault. "
    "If that error is acceptable, allow it with --atol."
)


class WorkerCandidate(CandidateState):
    """`timing` is on the scale of the run's first measurement, until all are rescaled at its end.

    `verdicts` are by entry, and `chained` is that of the entries together. `others` are all the run's candidates.
    """

    def __init__(self, plan: Plan, workload: Workload, steps: Steps, others: Mapping[str, WorkerCandidate]) -> None:
        super().__init__(plan)
        self._workload, self._steps, self._others = workload, steps, others
        self._run, self.verifiers = workload.run, workload.verifiers
        self.format = records(Format)[plan.format]
        is_joint = any(step.joint and step.gives == plan.format for step in records(Step).values())
        self.methods = method_names(list(self.verifiers)) if is_joint else {}
        self.base: WorkerCandidate | None = None
        self.stored: dict[str, Stored] = {}
        self.verdicts: dict[str, Verdict] = {}
        self.chained: Verdict | None = None
        self.timing: Timing | None = None
        self.draft_snr_db: float | None = None
        self.awaits_emulator = self._run.elsewhere is not None and self._run.elsewhere.is_emulated

    @functools.cached_property
    def opened(self) -> Opened:
        return Opened(self._workload, dataclasses.replace(self.plan, options=self._planned_options))

    @functools.cached_property
    def _gating(self) -> Gating:
        plan = dataclasses.replace(self.plan, options=self._planned_options)
        return Gating(self._workload, plan, self.opened)

    @property
    def _is_gated_elsewhere(self) -> bool:
        return self._run.elsewhere is not None and not self.awaits_emulator

    @property
    def _planned_options(self) -> dict[str, object]:
        return self.plan.options | ({"methods": self.methods} if self.methods else {}) | self._workload.runtime_options

    @property
    def has_kv_cache(self) -> bool:
        return any(stored.has_kv_cache for stored in self.stored.values())

    @property
    def options(self) -> dict[str, object]:
        """The options of the artifact's runtime."""
        masks: dict[str, dict[str, str]] = {SKIPPED_PADDING: {}, PADDING_SWITCH: {}}
        for entry, built in ((entry, each.built) for entry, each in self.stored.items()):
            if built.skipped_padding:
                masks[PADDING_SWITCH if built.has_padding_switch else SKIPPED_PADDING][entry] = built.skipped_padding
        rows = self.opened.row_options if self.stored else {}
        domains = {entry: each.domain.as_option() for entry, each in self.verdicts.items() if each.domain != Domain()}
        more: dict[str, object] = {**masks, DOMAINS: domains}
        return self._planned_options | rows | {name: value for name, value in more.items() if value}

    @property
    def root(self) -> WorkerCandidate:
        """The exact candidate that it was built from, or itself."""
        return self.base.root if self.base else self

    @property
    def narrowness(self) -> tuple[int, int]:
        return narrowness(self.options)

    @property
    def size_bytes(self) -> int:
        return sum(stored.size_bytes for stored in {each.key: each for each in self.stored.values()}.values())

    @property
    def measure(self) -> float:
        if self.timing is None:
            return 0.0
        objective = self._run.request.objective
        if objective == "size":
            return self.size_bytes
        return self.timing.measure(objective)

    @property
    def complexity(self) -> int:
        steps = max((len(stored.lineage) for stored in self.stored.values()), default=0)
        return steps + len(self._planned_options) + bool(self.format.engine.needs)

    def seconds_to_finish(self) -> float:
        run, entries = self._run, self._run.reference.entries
        seconds = sum(entry.check_seconds for entry in entries)
        if not self.plan.is_exact:
            seconds += sum(entry.holdout_seconds for entry in entries) * (0.3 if run.has_holdout else 1.3)
        if self.stage < Stage.BUILT:
            builds = 2 if self.plan.has_draft else self.plan.endings != ((),) or not self.plan.bases
            seconds += 1 + 8 * run.call_seconds + builds * self._steps.export_seconds
            seconds += _COMPILE_SECONDS * len(entries) * self._has_to_compile()
        return seconds

    def _has_to_compile(self) -> bool:
        """A plan that only adds to a compiled one shares its package."""
        built = {name for name, each in self._others.items() if each.stored and each.plan.options.get(COMPILED)}
        return bool(self.plan.options.get(COMPILED)) and built.isdisjoint(base.name for base in self.plan.bases)

    def build(self, base: CandidateState | None, draft: bool) -> None:
        with self._run.doing("building", f"{'Drafting' if draft else 'Building'} {self.name}"):
            self._walk(cast(WorkerCandidate | None, base), self._check_draft if draft else self._check_it_runs, draft)

    def verify(self, base: CandidateState | None) -> None:
        if not self.plan.is_exact and self._workload.needs_holdout(has_kv_cache=True):
            self._run.run_holdout()
        title = "Verifying" if self.stage is Stage.BUILT else "Building and verifying"
        with self._run.doing("verifying", f"{title} {self.name}"):
            made_from = cast(WorkerCandidate | None, base)
            self._walk(made_from, functools.partial(self._check_gate, made_from), draft=False)

    def time(self, rival: CandidateState | None, rematch: bool = False) -> None:
        other = cast(WorkerCandidate | None, rival)
        self.timing = None
        with self._run.doing("timing", f"Timing {self.name}"):
            pace = (other.run_round, other.timing) if other and other.timing else None
            self.timing = time_against(self._run, self.run_round, pace, rematch)

    def run_round(self, seconds: float) -> Timing:
        return self.opened.run_round(self.stored, seconds)

    def rest(self) -> None:
        if self.stage is not Stage.PLANNED:
            self.opened.release()

    def _walk(self, base: WorkerCandidate | None, check: Check, draft: bool) -> None:
        """For each entry, take the first way whose artifact passes the `check`."""
        self.base = base
        groups = [list(self.verifiers)] if self.methods else [[entry] for entry in self.verifiers]
        attempts: list[RouteAttempt] = []
        for entries in groups:
            attempts += self._first_usable(entries, base, check, draft)
            can_stay = base is not None and not self.methods and attempts[-1].is_declined
            if not attempts[-1].is_usable and not can_stay:
                self._keep(attempts)
                return
        if base and not all(each.is_declined for each in attempts):
            # Beside others, an entry that a step has nothing to do for stays as it is.
            attempts = [
                self._attempt(each.entry, (base.stored[each.entry], ()), check, draft) if each.is_declined else each
                for each in attempts
            ]
        self._keep(attempts)

    def _first_usable(
        self, entries: Sequence[str], base: WorkerCandidate | None, check: Check, draft: bool
    ) -> list[RouteAttempt]:
        """Entries that share a file go one way together. If no way works, the last attempt says why."""
        failed: list[RouteAttempt] = []
        ways = self._ways(entries[0], base)
        while ways:
            way, passed = ways.pop(0), list[RouteAttempt]()
            for entry in entries:
                attempt = self._attempt(entry, way, check, draft)
                if not attempt.is_usable:
                    failed.append(attempt)
                    break
                passed.append(attempt)
            else:
                return passed
            if base is None and (mended := with_mend(failed[-1])):
                ways.insert(0, (None, mended))
            elif point_to_rounding(failed):
                break
        return [self._explain(failed)]

    def _ways(self, entry: str, base: WorkerCandidate | None) -> list[Way]:
        run, plan = self._run, self.plan
        if base and plan.amend:
            last = base.stored[entry]
            return [(last.parent, (dataclasses.replace(last.move, options=last.move.options | plan.amend),))]
        if base:
            return [(base.stored[entry], route) for route in plan.own_ways.get(entry, plan.endings)]
        reference = run.reference.entry(entry)
        # Where the entries share a file, one route has to repair the code of them all.
        code = merge_code([each.code for each in run.reference.entries]) if self.methods else reference.code
        frameworks = self._workload.frameworks(reference)
        routes = [route for each in frameworks for route in find_routes(each, plan.format, code, run.request)]
        # What passed in one format is the likeliest to pass when it is converted onward.
        passed = [other.stored[entry] for other in self._others.values() if other.status == "verified"]
        proven = [tuple(each.move for each in stored.lineage) for stored in passed]
        routes.sort(key=lambda route: route[:-1] not in proven)
        routes = with_earlier_first(routes, plan.own_ways.get(entry, ()))
        is_optional = run.budget.is_met and not run.request.thorough
        return [(None, route) for route in routes[: _ROUTES_ONCE_MET if is_optional else None]]

    def _attempt(self, entry: str, way: Way, check: Check, draft: bool) -> RouteAttempt:
        start, route = way
        if start is None:
            self.opened.start()
        try:
            stored = self._steps.follow(route, start, entry, not self.plan.is_exact, draft)
        except StepError as error:
            return RouteAttempt(entry, route, None, Verdict("failed", str(error)))
        if stored.built.declined:
            return RouteAttempt(entry, route, None, Verdict("skipped", stored.built.declined))
        if self.plan.cannot_run or not self._run.request.check:
            reason = self.plan.cannot_run or "its checks were switched off"
            return RouteAttempt(entry, route, stored, Verdict("not-run", reason))
        try:
            self.opened.worker({entry: stored})
        except StepError as error:
            reason = str(error) if self.plan.options.get(COMPILED) else f"it does not load: {error}"
            return RouteAttempt(entry, route, None, Verdict("failed", reason))
        try:
            generates = stored.has_kv_cache or self._workload.feeds_generation(entry)
            mixed = None if self.plan.is_exact or draft or generates else self._keep_rows_apart(entry, stored)
            return RouteAttempt(entry, route, stored, mixed or check(entry, stored))
        except StepError as error:
            return RouteAttempt(entry, route, stored, Verdict("failed", str(error)))

    def _keep_rows_apart(self, entry: str, stored: Stored) -> Verdict | None:
        """It comes before the timing, which then includes what that costs. Gives a rejection if it cannot be done."""
        verifier = self.verifiers[entry]
        if not verifier.knows_rows_of(stored.key):
            self.opened.keep_rows_apart(entry, None)
        mixes = verifier.mixes_rows(self.opened.worker({entry: stored}), stored.key)
        rows = verifier.reference.shared.rows
        self.opened.keep_rows_apart(entry, rows.split if rows and mixes else None)
        return Verdict("rejected", _MIXED_ROWS) if rows and mixes and rows.split is None else None

    def _check_it_runs(self, entry: str, stored: Stored) -> None:
        self.opened.warm_up(entry, stored, self.verifiers[entry].time_limit)

    def _check_draft(self, entry: str, stored: Stored) -> None:
        """Its noise on a few samples tells the planners whether the plainest recipes have any chance."""
        self._check_it_runs(entry, stored)
        samples = tuple(check for check in self._run.reference.entry(entry).checks if check.kind == "sample")
        task, gate = on_artifact.rough_snr_db, self._run.request.gate
        snr_db = self.opened.worker({entry: stored}).call(task, entry, samples[1:4] or samples, gate)
        self.draft_snr_db = snr_db if self.draft_snr_db is None else min(snr_db, self.draft_snr_db)

    def _check_gate(self, base: WorkerCandidate | None, entry: str, stored: Stored) -> Verdict:
        inherited = base.verdicts[entry].domain if base and entry in base.verdicts else Domain()
        return self._gating.check_entry(entry, stored, self._is_gated_elsewhere, inherited, self._has_fallback())

    def _has_fallback(self) -> bool:
        """Whether the bundle can hold an exact artifact beside this one, and `load` will be there to choose."""
        request, platform = self._run.request, self._run.platform
        if not request.search or request.objective == "size" or (platform and not platform.runs_python):
            return False
        others = (each for each in self._others.values() if each is not self and each.status == "verified")
        exact = (each.plan for each in others if each.can_be_fallback and not each.plan.is_interim)
        return any(plan.format in (request.formats or (plan.format,)) for plan in exact)

    def _explain(self, attempts: Sequence[RouteAttempt]) -> RouteAttempt:
        told = most_telling(attempts)
        verdict = told.verdict
        assert verdict is not None
        is_right_here = told.stored is not None and self._gating.has_passed_here(told.entry, told.stored)
        if point_to_rounding(attempts):
            told = attempts[-1]
            assert told.verdict is not None
            verdict = dataclasses.replace(told.verdict, reason=f"{told.verdict.reason}\n  {_ROUNDING}")
        elif told.stored and self.plan.is_exact and not self.plan.on_gpu and not is_right_here:
            artifact = Artifact(self.format.runtime, {told.entry: told.stored.path})
            advice = self._advice(told.entry, told.stored) if verdict.mismatch else []
            verdict = self.verifiers[told.entry].explain(verdict, artifact, advice)
        return dataclasses.replace(told, verdict=with_the_others(verdict, told, attempts))

    def _advice(self, entry: str, stored: Stored) -> list[str]:
        """Advice on a rejection. None once the run has an artifact, since finding it takes time."""
        verifier, export = self.verifiers[entry], stored.lineage[0]
        step = records(Step)[export.move.step]

        def unfrozen_format() -> str | None:
            with contextlib.suppress(StepError):
                return self._steps.follow((Move(step.unfrozen),), None, entry).format.name if step.unfrozen else None
            return None

        if self._run.request.search and self._run.budget.is_met:
            return []
        try:
            misses = verifier.misses(self.opened.worker({entry: stored}).limited(verifier.time_limit))
        except StepError:
            return []
        at_line = step.way_out if export.built.frozen else ""
        return list(advise(misses, verifier.checks, verifier.reference.signature, at_line, unfrozen_format))

    def _keep(self, attempts: Sequence[RouteAttempt]) -> None:
        """Settle the candidate, unless all its entries were only built."""
        if any(not each.is_usable and not each.is_declined for each in attempts):
            attempts = [each for each in attempts if not each.is_declined]
        stored = {each.entry: each.stored for each in attempts if each.stored}
        if [each.key for each in stored.values()] != [each.key for each in self.stored.values()]:
            self.timing = None
        self.stored = stored
        self.verdicts = {each.entry: each.verdict for each in attempts if each.verdict}
        if not self.verdicts:
            return
        entry = min(self.verdicts, key=lambda name: WORST_FIRST.index(self.verdicts[name].status))
        worst, place = self.verdicts[entry], entry if len(self.verifiers) > 1 else None
        if worst.status in PASSED:
            artifact = Artifact(self.format.runtime, {name: each.path for name, each in stored.items()}, self.options)
            self.chained = self._gating.check_together(stored, artifact, self._is_gated_elsewhere)
            if self.chained and WORST_FIRST.index(self.chained.status) < WORST_FIRST.index(worst.status):
                worst, place = self.chained, CHAINED
        self.settle(dataclasses.replace(worst, reason=f"{place}: {worst.reason}") if place and worst.reason else worst)
