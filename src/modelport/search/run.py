"""The main job: try the planned candidates within the budget, choose, and write the bundle."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path

from modelport.backends.paddle import plans as lite_plans
from modelport.backends.tensorrt.plans import GpuPlanner, check_libraries, name_of
from modelport.core.cpu import this_cpu
from modelport.core.errors import InputError, StepError, VerificationError, install_hint, is_installed
from modelport.core.progress import Progress
from modelport.core.report import Report
from modelport.core.request import Request, SourceRef
from modelport.core.table import Format, records
from modelport.reference.code import merge_code
from modelport.reference.evidence import Reference
from modelport.search import artifact_tasks, plans
from modelport.search.judge import Judge
from modelport.search.operator_times import with_operator_times
from modelport.search.plans import Chain, Plan
from modelport.search.publish import Renderer, publish
from modelport.search.race import CLOSE, Race
from modelport.search.summary import summarise, unverifiable
from modelport.search.trial import USABLE, Trial
from modelport.search.workshop import Workshop, open_workshop
from modelport.sources.live import Live

_MAX_STEP_SHARE = 0.35  # Of the budget, for one step that searches.
_CHEAP_CHECK_SECONDS = 3.0


def run(
    ref: SourceRef, objects: Live, request: Request, output: Path, force: bool, progress: Progress, render: Renderer
) -> Report:
    """Raises VerificationError, with the report, when there is nothing to hand over."""
    began = time.monotonic()
    with open_workshop(ref, request, progress) as workshop:
        libraries = check_libraries(workshop)
        lossy = bool(set(request.precisions) - {"fp32"}) or (request.search and not request.precisions)
        try:
            study = workshop.study(objects, lossy)
        except VerificationError as error:
            raise VerificationError(str(error), unverifiable(ref, request, str(error))) from None
        search = _Search(workshop, study, GpuPlanner(workshop, study, libraries))
        kept = search.optimize() if request.search else search.export()
        listed = [
            trial for trial in search.trials.values() if search.is_wanted(trial.plan) or trial in kept or not kept
        ]
        if kept:
            progress("Timing the source model")
            search.race.finish(kept[0], listed)
        report = summarise(workshop, search.study, search.judges, listed, kept, search.race)
        if kept:
            report = with_operator_times(report, kept[0], search.study, workshop)
        report = dataclasses.replace(report, seconds=time.monotonic() - began)
        if not kept:
            raise VerificationError(_nothing_passed(report, request), report)
        progress("Writing the bundle")
        return publish(workshop, search.study, kept, dataclasses.replace(report, output=str(output)), force, render)


def _nothing_passed(report: Report, request: Request) -> str:
    unusable = [each for each in report.candidates if each.status not in USABLE]
    bad = [each for each in unusable if each.status != "skipped"] or unusable
    lines = [f"{each.name} {each.status}: {each.reason}" for each in bad[:3]]
    return "\n".join(["No artifact passed." if request.search else "Nothing was written.", *lines])


class _Search:
    def __init__(self, workshop: Workshop, study: Reference, gpu: GpuPlanner) -> None:
        self._gpu = gpu
        self._workshop, self.study, self._request = workshop, study, workshop.request
        self.judges = [Judge(workshop, evidence) for evidence in study.entries]
        self.race = Race(workshop, study)
        self.trials: dict[str, Trial] = {}
        self._call_seconds = sum(entry.seconds_per_call for entry in study.entries)
        self._check_seconds = sum(entry.check_seconds for entry in study.entries)
        self._can_judge = all(entry.can_judge_lossy for entry in study.entries)
        self._export_seconds = 0.0
        reachable = [name for name in records(Format) if plans.ladder(name, study.entries[0], self._request.opset)]
        if other := [format for format in self._request.formats if format not in reachable]:
            raise InputError(f"{study.name} cannot be written as {other[0]}. Choose from {', '.join(reachable)}.")
        if self._request.gate.max_drop is not None and not any(judge.metric(None) for judge in self.judges):
            raise InputError("--max-drop needs a task metric. Give labelled samples, or define get_metric().")

    def is_wanted(self, plan: Plan) -> bool:
        request = self._request
        if plan.is_interim:
            return False
        precisions = request.precisions or (() if request.search else ("fp32",))
        return plan.format in (request.formats or (plan.format,)) and plan.precision in (
            precisions or (plan.precision,)
        )

    def export(self) -> list[Trial]:
        """Exactly what was asked for, or nothing."""
        kept: list[Trial] = []
        for format in self._request.formats:
            for precision in self._request.precisions or ("fp32",):
                if records(Format)[format].gpu:
                    trial = self._descend(self._gpu.lineage(format, precision))
                elif format == lite_plans.FORMAT:
                    trial = self._descend(lite_plans.lineage(self._request, precision))
                else:
                    trial = self._exact(format)
                if precision != trial.plan.precision and trial.ruling.status == "verified":
                    plan = plans.lossy_plan(format, precision, self._is_convolutional())
                    trial = self.trials.get(plan.name) or self._climb(plan)
                if trial.ruling.status in ("verified", "unjudged"):
                    self._time(trial, kept[0] if kept else None)
                kept.append(trial)
                self._rest(kept[:1])
        return kept if all(trial.ruling.status in USABLE for trial in kept) else []

    def optimize(self) -> list[Trial]:
        """The winner, and then the fastest exact artifact if that is another."""
        request, workshop = self._request, self._workshop
        asked_lossy = bool(request.precisions) and "fp32" not in request.precisions
        if not self._can_judge and request.precisions != ("fp32",):
            least = min(self.study.entries, key=lambda entry: entry.holdout_rows)
            then = "Lossy artifacts are unjudged" if asked_lossy else "Only exact artifacts were tried"
            workshop.warnings.append(f"{then}: {least.describe_holdout()}. Add samples.")
        if {"onnx", "openvino"} & set(request.formats or ("onnx",)):
            self._consider(plans.exact_plan("onnx"), needed=True)
        for format, precision in self._gpu.wanted():
            if precision == "fp32" or self._can_judge or precision in request.precisions:
                self._consider_on_gpu(format, precision)
        for plan in plans.search_plans(request, self._is_convolutional(), this_cpu().has_bf16):
            if plan is plans.TUNE:
                self._tune()
            elif plan.precision == "fp32" or self._can_judge or plan.precision in request.precisions:
                self._consider(plan)
        if lite_plans.FORMAT in request.formats:
            self._consider_lite()
        self._time_finalists()
        winner = self._leader()
        exact = self.race.best(
            [t for t in self.trials.values() if t.is_exact and self._is_finalist(t, any_precision=True)]
        )
        if winner and winner.plan.on_gpu:  # What the bundle falls back on should need no GPU.
            on_cpu = [t for t in self.trials.values() if t.is_exact and not t.plan.on_gpu]
            if spare := self.race.best([t for t in on_cpu if self._is_finalist(t, any_precision=True)]):
                return [winner, spare]
        return [] if winner is None else [winner] if exact is None or winner.is_exact else [winner, exact]

    def _consider_on_gpu(self, format: str, precision: str) -> None:
        plan = Plan(name_of(format, precision), format, precision)
        if not self.is_wanted(plan) or not plans.ladder(format, self.study.entries[0], self._request.opset):
            return
        earlier = self.trials.get(name_of(format, "fp32"))
        if earlier and earlier.ruling.status in ("skipped", "failed"):
            return
        if obstacle := self._gpu.obstacle(format):
            self._new(plan).settle("skipped", obstacle)
        elif self._leader() and self._spare() < 2 * self._check_seconds + self._export_seconds:
            self._new(plan).settle("skipped", f"the budget of {self._request.budget:g} s ran out")
        elif (trial := self._descend(self._gpu.lineage(format, precision))).ruling.status in ("verified", "unjudged"):
            self._time(trial, self._leader() or self._leader(exact=True))
        self._rest([self._leader() or self._leader(exact=True)])

    def _consider_lite(self) -> None:
        """Only fp32 is right on x86. Its calls cross to another process, so it is tried only when asked for."""
        if (trial := self._descend(lite_plans.lineage(self._request, "fp32"))).ruling.status == "verified":
            self._time(trial, self._leader())

    def _descend(self, lineage: Sequence[Plan]) -> Trial:
        """The last of these plans, if each one before it passes."""
        *before, plan = lineage
        for step in before:
            if self._request.search and not step.is_interim:
                self._consider(step, needed=True)
            ruling = (self.trials.get(step.name) or self._climb(step)).ruling
            if ruling.status not in ("verified", "unjudged") and (self._request.check or ruling.status != "not-run"):
                self._new(plan).settle(ruling.status, f"{step.name}, which it is built from: {ruling.reason}")
                return self.trials[plan.name]
        return self._climb(plan)

    def _is_finalist(self, trial: Trial, any_precision: bool = False) -> bool:
        plan = dataclasses.replace(trial.plan, precision=(self._request.precisions or ("fp32",))[0])
        if not trial.rulings or trial.timing is None or not self.is_wanted(plan if any_precision else trial.plan):
            return False
        # An unjudged artifact may win only where the user ruled the exact ones out.
        only_lossy = not self.is_wanted(dataclasses.replace(trial.plan, precision="fp32"))
        return trial.ruling.status == "verified" or (trial.ruling.status == "unjudged" and only_lossy)

    def _leader(self, exact: bool = False) -> Trial | None:
        trials = self.trials.values()
        return self.race.best([t for t in trials if self._is_finalist(t, exact) and (t.is_exact or not exact)])

    def _consider(self, plan: Plan, needed: bool = False) -> None:
        """Try a plan, if it is wanted or is the base of one that is, and the budget allows."""
        request = self._request
        in_format = plan.format in (request.formats or (plan.format,))
        if plan.name in self.trials or not (needed or self.is_wanted(plan) or (in_format and plan.precision == "fp32")):
            return
        if self._request.objective == "throughput" and "streams" not in plan.options:
            plan = dataclasses.replace(plan, options=plan.options | {"streams": request.threads})
        if not plans.ladder(plan.format, self.study.entries[0], request.opset):
            return
        earlier = self.trials.get(plan.if_rejected or "")
        if plan.if_rejected and not (earlier and earlier.ruling.status == "rejected"):
            return
        base, leader = self._base(plan), self._leader()
        missing = [need for need in records(Format)[plan.format].needs if not is_installed(need.module)]
        estimate = (
            self._check_seconds
            + 8 * self._call_seconds
            + (1 if plan.endings == ((),) and plan.base else self._export_seconds)
        )
        if missing and not request.python:
            self._new(plan).settle("skipped", f"it needs {missing[0].module}: {install_hint(missing[0].extra)}")
        elif plan.base and base is None:
            self._new(plan).settle("skipped", f"{plan.base[-1]} did not pass")
        elif leader and self._spare() < estimate * (1 if plan.precision == "fp32" else 2):
            self._new(plan).settle("skipped", f"the budget of {request.budget:g} s ran out")
        elif base is None:
            started = time.monotonic()
            trial = self._climb(plan)
            self._export_seconds = self._export_seconds or max(0, time.monotonic() - started - self._check_seconds)
            if trial.ruling.status == "verified":
                self._time(trial, self._leader() or self._leader(exact=True))
        else:
            self._derive(plan, base)
        self._rest([self._leader() or self._leader(exact=True)])

    def _derive(self, plan: Plan, base: Trial) -> None:
        """Time it first: one that cannot win is not worth a long verification."""
        trial = self._new(plan)
        self._workshop.progress(f"Building {plan.name}")
        chains = {name: plans.extend(chain, plan.endings[0]) for name, chain in base.chains.items()}
        if self._cannot_run(trial) or not trial.build(chains, self._step_seconds(), self._limit()):
            return
        rival = self._leader() or base
        self._time(trial, rival)
        if trial.rulings:
            return
        target = (
            self._leader(exact=True) if trial.is_exact and plan.base[0] != rival.plan.name else None
        ) or self._leader()
        behind = self.race.measure(trial) / self.race.measure(target) if target else 0
        holdout = 0 if trial.is_exact else sum(len(e.holdout) * e.seconds_per_call for e in self.study.entries)
        if (
            target
            and behind > 1.15
            and plan.name != plans.FUSED.name
            and self._check_seconds + holdout > _CHEAP_CHECK_SECONDS
        ):
            word = "the size" if self._request.objective == "size" else "the time"
            trial.settle("skipped", f"dropped before verification: it takes {behind:.2f}× {word} of {target.plan.name}")
            return
        self._workshop.progress(f"Verifying {plan.name}")
        trial.judge()

    def _tune(self) -> None:
        start = self._leader()
        if start is None or self._request.objective == "size":
            return
        for suffix, options in plans.tuning_plans(start.plan, self.study.entries, self._request):
            leader = self._leader() or start
            plan = leader.plan
            if not any(name.startswith(f"{start.plan.name}-") and name.endswith(suffix) for name in self.trials):
                self._consider(
                    Plan(
                        f"{plan.name}-{suffix}",
                        plan.format,
                        plan.precision,
                        (plan.name,),
                        options=plan.options | options,
                    )
                )

    def _time_finalists(self) -> None:
        leader = self._leader()
        if leader is None or self._request.objective == "size":
            return
        rivals = [t for t in self.trials.values() if t is not leader and self._is_finalist(t)]
        # Variants of one artifact would take both places.
        by_kind = {(t.plan.format, t.plan.precision): t for t in sorted(rivals, key=self.race.cost, reverse=True)}
        for rival in sorted(by_kind.values(), key=self.race.cost)[:2]:
            if self.race.cost(rival) < CLOSE * self.race.cost(leader):
                self._time(rival, leader, rematch=True)
                self._rest([leader])

    def _exact(self, format: str) -> Trial:
        plan = plans.exact_plan(format)
        return self.trials.get(plan.name) or self._climb(plan)

    def _climb(self, plan: Plan) -> Trial:
        trial, base = self._new(plan), self._base(plan)
        self._workshop.progress(f"Building and verifying {plan.name}")
        ladders: dict[str, Sequence[Chain]] = {}
        for evidence in self.study.entries:
            if base:
                ladders[evidence.name] = [plans.extend(base.chains[evidence.name], ending) for ending in plan.endings]
                continue
            # Where the entries share a file, one chain has to repair the code of them all.
            code = merge_code([each.code for each in self.study.entries]) if "methods" in trial.plan.options else None
            chains = plans.ladder(
                plan.format, dataclasses.replace(evidence, code=code or evidence.code), self._request.opset
            )
            # What passed as ONNX is the likeliest to pass when converted onward.
            onnx = self.trials.get("onnx-fp32")
            proven = onnx.chains.get(evidence.name) if onnx and onnx is not trial else None
            ladders[evidence.name] = sorted(chains, key=lambda chain: chain[:-1] != proven)
            if self._request.search and self._leader() and plan.format != "onnx":
                ladders[evidence.name] = ladders[evidence.name][: 1 if self._check_seconds > 1 else 3]
        if base and self._cannot_run(trial):
            trial.chains, trial.products = base.chains, base.products
        else:
            trial.climb(ladders, self._step_seconds(), self._limit)
        return trial

    def _cannot_run(self, trial: Trial) -> bool:
        if trial.plan.options.get("compute") == "bf16" and not this_cpu().has_bf16:
            trial.settle("not-run", "this CPU has no bf16 instructions, so OpenVINO would compute in fp32 here")
        return bool(trial.rulings)

    def _time(self, trial: Trial, rival: Trial | None, rematch: bool = False) -> None:
        self._workshop.progress(f"Timing {trial.plan.name}")
        try:
            self.race.time(trial, rival if rival is not trial else None, rematch)
        except StepError as error:
            trial.timing = None
            trial.settle("failed", f"it failed while being timed: {error}")

    def _new(self, plan: Plan) -> Trial:
        self.trials[plan.name] = Trial(plan, self._workshop, self.judges)
        return self.trials[plan.name]

    def _base(self, plan: Plan) -> Trial | None:
        bases = (self.trials.get(name) for name in plan.base)
        passed = ("verified", "unjudged") if self._request.check else USABLE
        return next((base for base in bases if base and base.ruling.status in passed), None)

    def _rest(self, active: Sequence[Trial | None]) -> None:
        """Stop every candidate's worker but these, so that memory does not grow with the number of candidates."""
        for trial in self.trials.values():
            if trial not in active:
                trial.worker.close()

    def _is_convolutional(self) -> bool:
        onnx = self.trials.get("onnx-fp32")
        if onnx is None or onnx.ruling.status != "verified":
            return False
        with contextlib.suppress(StepError), self._workshop.worker("profile") as worker:
            return max(worker.call(artifact_tasks.convolution_share, p.path) for p in onnx.products.values()) > 0.3
        return False

    def _spare(self) -> float:
        """What is left of the budget once the final timings and the bundle are provided for."""
        return self._workshop.remaining - min(0.14 * self._request.budget, 8 + 60 * self._call_seconds)

    def _step_seconds(self) -> float:
        share = _MAX_STEP_SHARE * self._request.budget
        spare = self._spare() - 2 * self._check_seconds if self._request.search else share
        return max(1.0, min(share, 0.7 * spare)) / len(self.judges)

    def _limit(self) -> float:
        """Until something has passed, the run has to go on, budget or not."""
        return max(10.0, self._spare() + 10) if self._request.search and self._leader() else self._workshop.patience
