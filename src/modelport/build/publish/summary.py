"""Gather a run's candidates into its report."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from modelport.build.candidates.in_worker import CHAINED, WorkerCandidate
from modelport.build.core.budget import Budget
from modelport.build.core.report import Candidate, EntryInfo, Report, SourceInfo
from modelport.build.core.table import Format, records
from modelport.build.search.loop import LEAST_GAIN
from modelport.build.system.timing import Timing
from modelport.build.verify.verdict import Verdict
from modelport.build.verify.verifier import EMULATED_SIZE, Verifier
from modelport.build.workers import source_tasks
from modelport.build.workers.run import Run
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.rows import ROWS_APART
from modelport.runtime.core.tensors import read_case
from modelport.runtime.generation.rules import generates
from modelport.runtime.system.cpu import this_cpu
from modelport.runtime.system.gpu import this_gpu


def summarise(
    workload: Workload, listed: Sequence[WorkerCandidate], kept: Sequence[WorkerCandidate], source: Timing | None
) -> Report:
    """`kept` go into the bundle; the first is the default artifact."""
    run, verifiers = workload.run, list(workload.verifiers.values())
    request, reference = run.request, run.reference
    warnings = [*reference.warnings, *run.warnings]
    for candidate in kept:
        warnings += [warning for verdict in _verdicts(candidate).values() for warning in verdict.warnings]
        warnings += _cautions(candidate, kept, workload)
        if candidate.verdict and candidate.status != "verified":
            warnings.append(f"{candidate.name} is {candidate.status}: {candidate.verdict.reason}.")
    if request.search and kept:
        warnings += _if_slower(kept[0], source, run)
    if kept:
        warnings += _about_elsewhere(run, verifiers, kept)
    used_gpu = reference.entries[0].device != "cpu" or any(each.plan.on_gpu and each.timing for each in listed)
    return Report(
        kept[0].name if kept else None,
        SourceInfo(
            reference.name,
            reference.entries[0].title,
            1000 * source.latency if source else None,
            1 / source.interval if source else None,
            sum(entry.size_bytes for entry in reference.entries),
            **(workload.speeds(source) if source else {}),
            device=reference.entries[0].device,
        ),
        tuple(_with_standing(_describe(each, len(verifiers)), each, kept, source, workload) for each in listed),
        tuple(map(_describe_entry, verifiers)),
        this_cpu(),
        request.threads,
        request.objective,
        tuple(dict.fromkeys(warnings)),
        generates=generates([entry.name for entry in reference.entries], reference.constants),
        task=run.task.record.name if run.task.record else None,
        takes=("image and text" if task.tiling else task.medium) if (task := run.task.record) else None,
        target=request.platform,
        stand_in=run.emulated_cpu,
        gpu=this_gpu().name if used_gpu else None,
    )


def _about_elsewhere(run: Run, verifiers: Sequence[Verifier], kept: Sequence[WorkerCandidate]) -> list[str]:
    notes = []
    if run.elsewhere:
        times = f"Every time is this machine's, and none was measured on {run.elsewhere.name}."
        can_tune = len(kept) > 1 and run.elsewhere.runs_python
        notes.append(times + " Run modelport tune on the serving machine, to choose there." * bool(can_tune))
    for verifier in verifiers if run.elsewhere and run.elsewhere.is_emulated else ():
        if left_out := len(verifier.checks) - len(verifier.emulated_checks()):
            notes.append(
                f"{left_out} of the {len(verifier.checks)} checks of {verifier.reference.name} are over "
                f"{EMULATED_SIZE} times the size of the samples, and ran only on this machine. "
                "optimize --thorough emulates them too, and tune runs them if the bundle has its hold-out."
            )
    if run.request.embed_holdout:
        notes.append("The bundle holds your samples, with the source's answers, since --embed-holdout asked for that.")
    return notes


def _if_slower(winner: WorkerCandidate, source: Timing | None, run: Run) -> list[str]:
    if source is None or winner.timing is None or run.request.objective == "size":
        return []
    objective = run.request.objective
    if (speed := source.measure(objective) / winner.timing.measure(objective)) * LEAST_GAIN >= 1:
        return []
    return [
        f"{winner.name} is slower than its source: it runs at {speed:.2f}× the speed, and nothing tried was faster."
    ]


def _cautions(candidate: WorkerCandidate, kept: Sequence[WorkerCandidate], workload: Workload) -> list[str]:
    run = workload.run
    cautions = [f"{candidate.name} {text}." for verdict in candidate.verdicts.values() for text in verdict.cautions]
    for name, verdict in candidate.verdicts.items():
        if verdict.domain.is_narrowed:
            has_other = any(each.plan.is_exact and each.narrowness < candidate.narrowness for each in kept)
            then = "sends such inputs to the exact artifact" if has_other else "refuses such inputs"
            where = f" in {name}" if len(candidate.verdicts) > 1 else ""
            cautions.append(
                f"{candidate.name} is wrong far outside the samples{where}, so it is not used for {verdict.domain}. "
                f"modelport.load {then}; check for them if you open its file yourself."
            )
    if ROWS_APART in candidate.options:
        cautions.append(
            f"{candidate.name} is for one row at a time, since the rows of a batch would affect each other. "
            "modelport.load runs them apart; do the same if you open its file yourself."
        )
    cautions += [f"{candidate.name} {text}." for text in workload.cautions(candidate.has_kv_cache)]
    for entry in () if candidate.plan.is_exact or candidate.status != "verified" else run.reference.entries:
        if candidate.stored[entry.name].has_kv_cache or workload.feeds_generation(entry.name):
            continue
        cautions += [
            f"{candidate.name} was judged only on what it was shown: {lack.text}." for lack in entry.shared.lacks
        ]
        if entry.copies:
            cautions.append(f"{entry.copies} of the samples are copies or near-copies of others, and were not counted.")
    return cautions


def with_time_taken(report: Report, budget: Budget) -> Report:
    return dataclasses.replace(report, seconds=budget.elapsed, phases=budget.phases, over_budget=budget.overrun())


def unverifiable(run: Run, reason: str) -> Report:
    """The report for a model that nothing can be checked against, so that nothing was built."""
    request = run.request
    formats = request.formats or list(records(Format))[:1]
    candidates = tuple(Candidate(f"{format}-fp32", format, "fp32", "skipped", reason) for format in formats)
    source = SourceInfo(Path(run.ref.location or "model").name, run.source.call(source_tasks.title, run.folder))
    report = Report(None, source, candidates, (), this_cpu(), request.threads, request.objective)
    return with_time_taken(report, run.budget)


def _verdicts(candidate: WorkerCandidate) -> dict[str, Verdict]:
    return candidate.verdicts | ({CHAINED: candidate.chained} if candidate.chained else {})


def _describe(candidate: WorkerCandidate, entries: int) -> Candidate:
    plan, verdict, verdicts = candidate.plan, candidate.verdict, _verdicts(candidate)
    assert verdict is not None
    several = entries > 1 or candidate.chained is not None
    fidelity = [
        dataclasses.replace(output, name=f"{entry}: {output.name}") if several else output
        for entry, each in verdicts.items()
        for output in each.fidelity
    ]
    notes = [(entry, step.built.note) for entry, stored in candidate.stored.items() for step in stored.lineage]
    if candidate.methods:  # One file holds them all.
        steps = [note for entry, note in notes if entry == notes[0][0] and note]
    else:
        steps = [f"{entry}: {note}" if several else note for entry, note in notes if note]
    return Candidate(
        plan.name,
        plan.format,
        plan.precision,
        verdict.status,
        verdict.reason,
        size_bytes=candidate.size_bytes if len(candidate.stored) == entries else None,
        fidelity=tuple(fidelity),
        metric=next((each.metric for each in verdicts.values() if each.metric), None),
        steps=tuple(steps),
        options=candidate.options,
        streams=tuple(each.stream for each in verdicts.values() if each.stream),
        generation=next((each.generation for each in reversed(verdicts.values()) if each.generation), None),
    )


def _with_standing(
    described: Candidate,
    candidate: WorkerCandidate,
    kept: Sequence[WorkerCandidate],
    source: Timing | None,
    workload: Workload,
) -> Candidate:
    """Its speed, its place in the bundle, and why it lost."""
    run, objective = workload.run, workload.run.request.objective
    if timing := candidate.timing:
        ratio = source.measure(objective) / timing.measure(objective) if source else None
        described = dataclasses.replace(
            described,
            latency_ms=1000 * timing.latency,
            throughput=1 / timing.interval,
            speedup=ratio,
            **workload.speeds(timing),
        )
    if candidate in kept:
        path = f"{candidate.name}/{next(iter(candidate.stored.values())).path.name}"
        described = dataclasses.replace(described, path=path)
    if run.request.search and kept and candidate is not kept[0] and candidate.status == "verified":
        behind, winner = candidate.measure / kept[0].measure, kept[0].name
        word = "the size" if objective == "size" else "the time"
        reason = f"takes {behind:.2f}× {word} of {winner}" if behind > 1.02 else f"a tie, which goes to {winner}"
        if run.request.device == "cuda" and not candidate.plan.on_gpu:
            reason = f"takes {behind:.2f}× {word} of {winner}, on the CPU"
        if candidate in kept:
            is_fallback = candidate.can_be_fallback and candidate is kept[1]
            reason += "; kept as the exact fallback" if is_fallback else "; kept, since it could win elsewhere"
        elif candidate.awaits_emulator:
            reason += f"; not run on {run.request.platform}"
        described = dataclasses.replace(described, reason=reason)
    return described


def _describe_entry(verifier: Verifier) -> EntryInfo:
    entry = verifier.reference
    signature, shared = entry.signature, entry.shared
    aimed = [signature.sizes(read_case(probe.path).inputs) for probe in verifier.checks[len(entry.checks) :]]
    axes = {
        name: dataclasses.replace(axis, probed=tuple(sorted({*axis.probed, *(sizes[name] for sizes in aimed)})))
        for name, axis in signature.axes.items()
    }
    roles = {"calibration": shared.calibration, "search": shared.search, "hold-out": shared.holdout}
    return EntryInfo(
        entry.name,
        dataclasses.replace(signature, axes=axes),
        sum(check.kind != "sample" for check in verifier.checks),
        {role: len(cases) for role, cases in roles.items()},
        entry.code.untaken,
        entry.code.lines_run,
        entry.streams.pairs if entry.streams else {},
        form=entry.form,
    )
