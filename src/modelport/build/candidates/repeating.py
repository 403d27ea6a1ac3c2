"""Build new weights as an earlier bundle was built, or say why that takes a search."""

import dataclasses
from collections.abc import Mapping, Sequence

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.candidates.proposals import Proposals
from modelport.build.candidates.recording import Recorder
from modelport.build.core.like import Like
from modelport.build.core.plan import Move, Plan, Route, exact_plan
from modelport.build.core.table import Format, Step, records
from modelport.build.quantize.earlier import REPAIR, REPEAT, as_option
from modelport.build.search.agenda import Agenda
from modelport.build.search.loop import SearchLoop
from modelport.build.verify.verdict import PASSED
from modelport.build.workloads.calls import Workload
from modelport.runtime.bundle.build_record import BuildRecord, StepRecord
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.core.errors import InputError

_REPAIRS_DB = (1.0, 5.0)  # How much quieter than the rejected mix each repair aims to be.


class SearchNeeded(Exception):
    """Its text says why the bundle cannot be followed."""


class Repeater:
    def __init__(
        self,
        like: Like,
        workload: Workload,
        agenda: Agenda,
        proposals: Proposals,
        candidates: Mapping[str, WorkerCandidate],
        recorder: Recorder,
    ) -> None:
        self._like, self._workload, self._agenda, self._proposals = like, workload, agenda, proposals
        self._run, self._candidates, self._recorder = workload.run, candidates, recorder

    def repeat(self, loop: SearchLoop) -> list[WorkerCandidate]:
        """The candidates for the bundle, the default first. Raises SearchNeeded."""
        default, *others = self._like.artifacts
        if self._run.request.objective != (self._like.manifest.objective or "latency"):
            raise SearchNeeded(f"it was built for {self._like.manifest.objective or 'latency'}")
        kept = [self._rebuild(default, loop)]
        if (default.status, kept[0].status) == ("verified", "unjudged") and "precision" in self._like.taken:
            raise InputError(f"{self._like.name} is verified, but now {_fate_of(kept[0])}. Add samples.")
        if kept[0] not in self._agenda.finalists():
            raise SearchNeeded(_fate_of(kept[0]))
        for record in others:
            try:
                kept.append(self._rebuild(record, loop))
            except SearchNeeded as reason:
                self._run.warnings.append(f"{record.name} was left out, since {reason}.")
        if not any(each.can_be_fallback and each.status == "verified" for each in kept):
            root = loop.decide(kept[0].root.plan)
            if root.status == "verified" and self._agenda.is_worth_having(root.plan):
                kept.insert(1, kept[0].root)
        return kept

    def _rebuild(self, record: ArtifactRecord, loop: SearchLoop) -> WorkerCandidate:
        build = self._build_of(record)
        routes: dict[str, tuple[Route, ...]] = {entry: (_route(each.route),) for entry, each in build.entries.items()}
        exact = dataclasses.replace(exact_plan(build.base), own_ways=routes)
        root = self._candidates[loop.decide(exact, is_kept=False).name]
        if root.status not in PASSED:
            raise SearchNeeded(_fate_of(root))
        if any(self._recorder.hash_graph(root, entry) != each.graph for entry, each in build.entries.items()):
            raise SearchNeeded("the model's graph has changed")
        plan = exact if record.name == exact.name else self._plan(record, build, exact)
        is_default = record.name == self._like.manifest.default
        if not (self._agenda.is_wanted(plan) if is_default else self._agenda.is_worth_having(plan)):
            raise SearchNeeded(f"the flags rule out {record.name}")
        if (candidate := self._candidates[loop.decide(plan).name]).status not in PASSED:
            raise SearchNeeded(_fate_of(candidate))
        return candidate

    def _build_of(self, record: ArtifactRecord) -> BuildRecord:
        if (build := record.build) is None:
            raise SearchNeeded("it is from an earlier release, and does not say how it was built")
        if build.entries.keys() != self._workload.verifiers.keys():
            raise SearchNeeded("the model's entries have changed")
        steps = {step.step for each in build.entries.values() for step in (*each.route, *each.passes)}
        if unknown := (steps - records(Step).keys()) | ({build.base, record.format} - records(Format).keys()):
            raise SearchNeeded(f'this modelport lacks "{min(unknown)}"')
        if not self._proposals.can_reach(build.base):
            raise SearchNeeded(f"the model cannot be written as {build.base}")
        return build

    def _plan(self, record: ArtifactRecord, build: BuildRecord, exact: Plan) -> Plan:
        ways = {entry: _endings(each.passes) for entry, each in build.entries.items()}
        endings = max(ways.values(), key=lambda each: len(each[0]))
        options = self._runtime_options(record, build)
        plan = Plan(record.name, record.format, record.precision, (exact,), endings, options, build.amend, ways)
        offered = [
            each for each in self._proposals.search_plans() if (each.kind, each.on_gpu) == (plan.kind, plan.on_gpu)
        ]
        usable = [each for each in offered if not (each.obstacle or each.cannot_run)]
        if not usable or (options.get("compute") == "bf16" and not self._proposals.cpu.has_bf16):
            why = next((each.obstacle or each.cannot_run for each in offered), None)
            why = why or next(filter(None, (entry.why_unjudged() for entry in self._run.reference.entries)), None)
            raise SearchNeeded(f"{record.name} cannot be had: {why or 'this machine or the flags rule it out'}")
        # One that is built for a range of sizes, or for one GPU, is planned anew for these samples and this machine.
        anew = next((each for each in usable if each.name == record.name), usable[0])
        return anew if plan.on_gpu or "profile" in record.options else plan

    def _runtime_options(self, record: ArtifactRecord, build: BuildRecord) -> dict[str, object]:
        threads, options = self._run.request.threads, dict[str, object](build.options)
        for name in ("threads", "streams"):
            count = options.pop(name, None)
            if isinstance(count, int) and 0 < count < min(threads, self._like.manifest.threads):
                options[name] = count
        if "specialize" in record.options and (fixed := self._workload.fixed_sizes()):
            options["specialize"] = fixed
        return options


def _fate_of(candidate: WorkerCandidate) -> str:
    reason = candidate.verdict and candidate.verdict.reason
    return f"{candidate.name} is {candidate.status} ({str(reason).splitlines()[0]})"


def _route(steps: Sequence[StepRecord]) -> Route:
    return tuple(Move(each.step, dict(each.options)) for each in steps)


def _endings(passes: Sequence[StepRecord]) -> tuple[Route, ...]:
    """The same passes with the same mix, and then with that mix repaired."""

    def with_mix(key: str, **more: float) -> Route:
        return tuple(
            Move(each.step, {**each.options, key: as_option(each.layers), **more} if each.layers else {**each.options})
            for each in passes
        )

    repairs = [with_mix(REPAIR, quieter_db=each) for each in _REPAIRS_DB if any(step.layers for step in passes)]
    return with_mix(REPEAT), *repairs
