"""One run from start to end: probe the source, let the loop find the artifacts, and write the bundle."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from modelport.build.candidates.in_worker import WorkerCandidate
from modelport.build.candidates.profiles import with_operator_times
from modelport.build.candidates.proposals import Proposals
from modelport.build.candidates.race import time_source
from modelport.build.candidates.recording import Recorder
from modelport.build.candidates.repeating import Repeater, SearchNeeded
from modelport.build.candidates.steps import Steps
from modelport.build.core.like import Like
from modelport.build.core.plan import Plan
from modelport.build.core.report import Report
from modelport.build.core.request import GENERATING_BUDGET_SECONDS, IMAGE_CHAT_BUDGET_SECONDS, Request, SourceRef
from modelport.build.core.table import Format, records
from modelport.build.publish.bundle import Renderer, publish
from modelport.build.publish.likeness import compare, what_is_lost
from modelport.build.publish.summary import summarise, unverifiable, with_time_taken
from modelport.build.search.agenda import Agenda
from modelport.build.search.loop import SearchLoop
from modelport.build.sources.live import Live
from modelport.build.system.timing import Timing, relative
from modelport.build.verify import on_artifact
from modelport.build.verify.verdict import USABLE
from modelport.build.verify.verifier import Verifier
from modelport.build.workers.run import Run, open_run
from modelport.build.workloads.calls import Workload
from modelport.build.workloads.choose import open_workload
from modelport.runtime.core.errors import InputError, StepError, VerificationError
from modelport.runtime.core.progress import Progress


def produce(
    ref: SourceRef,
    objects: Live,
    request: Request,
    like: Like | None,
    output: Path,
    force: bool,
    progress: Progress,
    render: Renderer,
) -> Report:
    """Raises VerificationError, with the report, when there is nothing to hand over."""
    with open_run(ref, request, progress) as run:
        workload = _prepare(run, objects)
        steps, candidates = Steps(workload), dict[str, WorkerCandidate]()

        def make(plan: Plan) -> WorkerCandidate:
            candidates[plan.name] = WorkerCandidate(plan, workload, steps, candidates)
            return candidates[plan.name]

        agenda, proposals, recorder = Agenda(request, make), Proposals(workload, candidates), Recorder(run)
        loop = SearchLoop(agenda, proposals, run.budget, progress)
        _check_metric(run, list(workload.verifiers.values()))
        kept, why_searched = list[WorkerCandidate](), None
        try:
            kept = Repeater(like, workload, agenda, proposals, candidates, recorder).repeat(loop) if like else []
        except SearchNeeded as reason:
            why_searched = str(reason)
            progress(f"Searching, since {reason}")
        kept = kept or [candidates[each.name] for each in (loop.optimize() if request.search else loop.export())]
        if workload.needs_holdout(bool(kept) and kept[0].has_kv_cache):
            _warn_of_few_samples(run)
        run.warnings += what_is_lost(like, run) if like else []
        listed = [each for each in candidates.values() if agenda.is_wanted(each.plan) or each in kept or not kept]
        source = _time_source(workload, kept[0], listed) if kept else None
        report = summarise(workload, listed, kept, source)
        if not kept:
            raise VerificationError(_nothing_passed(report, request), with_time_taken(report, run.budget))
        report = dataclasses.replace(with_operator_times(report, kept[0], run), output=str(output))
        with run.doing("writing", "Writing the bundle"):
            described = {each.name: each for each in report.candidates}
            builds = {each: recorder.record(each, described[each.name]) for each in kept}
            if like:
                report = dataclasses.replace(report, like=compare(like, kept[0], builds[kept[0]], why_searched))
            return publish(workload, builds, report, force, render)


def _prepare(run: Run, objects: Live) -> Workload:
    request, formats = run.request, records(Format)
    for name in request.formats:
        if formats[name].gpu or (request.device == "cuda" and not request.search):
            run.gpu_library(name)
    likely = request.formats or [name for name, each in formats.items() if each.is_usual]
    run.start_ahead([formats[name] for name in likely], on_artifact.__name__)
    lossy = bool(set(request.precisions) - {"fp32"}) or (request.search and not request.precisions)
    try:
        workload = open_workload(run, objects, lossy)
    except VerificationError as error:
        raise VerificationError(str(error), unverifiable(run, str(error))) from None
    known = {name for entry in run.reference.entries for name in entry.signature.output_names}
    if unknown := set(request.gate.scores) - known:
        outputs = ", ".join(sorted(known))
        raise InputError(f"--scores {min(unknown)}: there is no such output. The outputs are {outputs}.")
    if "int4" in request.precisions and not workload.generates:
        raise InputError("--precision int4 is for Hugging Face models that generate text. Use int8.")
    if workload.generates and not request.has_own_budget:
        run.budget.seconds = IMAGE_CHAT_BUDGET_SECONDS if run.reference.takes_images else GENERATING_BUDGET_SECONDS
    run.settle_task()
    run.budget.closing = 8 + 30 * run.call_seconds
    return workload


def _check_metric(run: Run, verifiers: Sequence[Verifier]) -> None:
    if run.request.gate.max_drop is not None and not any(verifier.metrics(None) for verifier in verifiers):
        raise InputError("--max-drop needs a task metric. Give labelled samples, or define get_metric().")


def _warn_of_few_samples(run: Run) -> None:
    request, entries = run.request, sorted(run.reference.entries, key=lambda entry: entry.expected_rows)
    reason = next(filter(None, (entry.why_unjudged() for entry in entries)), None)
    if request.search and reason and request.precisions != ("fp32",):
        only_lossy = "fp32" not in (request.precisions or ("fp32",))
        then = "Lossy artifacts are unjudged" if only_lossy else "Only exact artifacts were tried"
        run.warnings.append(f"{then}: {reason}. Add samples.")


def _time_source(workload: Workload, winner: WorkerCandidate, candidates: Sequence[WorkerCandidate]) -> Timing | None:
    """Also puts every candidate's timing on the scale of this moment."""
    if (then := winner.timing) is None:
        return None
    with contextlib.suppress(StepError), workload.run.doing("timing", "Timing the source model"):
        now, source = time_source(workload, winner.run_round)
        for candidate in candidates:
            candidate.timing = candidate.timing and relative([candidate.timing], [then], now)
        return source
    return None


def _nothing_passed(report: Report, request: Request) -> str:
    unusable = [each for each in report.candidates if each.status not in USABLE]
    if not unusable:
        return "No artifact passed, since the flags leave none to try for this model on this machine."
    bad = [each for each in unusable if each.status != "skipped"] or unusable
    lines = [f"{each.name} {each.status}: {each.reason}" for each in bad[:3]]
    return "\n".join(["No artifact passed." if request.search else "Nothing was written.", *lines])
