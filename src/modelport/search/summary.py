"""Gather a run's trials into its report."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from pathlib import Path

from modelport.core.cpu import this_cpu
from modelport.core.report import Candidate, EntryInfo, Report, SourceInfo
from modelport.core.request import Request, SourceRef
from modelport.core.tensors import read_case
from modelport.reference.evidence import Reference
from modelport.search.judge import Judge
from modelport.search.race import Race
from modelport.search.trial import Trial
from modelport.search.workshop import Workshop
from modelport.sources.frameworks import TITLES
from modelport.tasks.decoding import generates


def summarise(
    workshop: Workshop,
    study: Reference,
    judges: Sequence[Judge],
    trials: Sequence[Trial],
    kept: Sequence[Trial],
    race: Race,
) -> Report:
    """`kept` go into the bundle; the first is the default artifact."""
    request, timing = workshop.request, race.source
    source = SourceInfo(
        study.name,
        TITLES.get(study.entries[0].framework, study.entries[0].framework),
        1000 * timing.latency if timing else None,
        1 / timing.interval if timing else None,
        sum(entry.size_bytes for entry in study.entries),
    )
    warnings = [*study.warnings, *workshop.warnings]
    for trial in kept:
        warnings += [warning for ruling in trial.rulings.values() for warning in ruling.warnings]
        if trial.ruling.status != "verified":
            warnings.append(f"{trial.plan.name} is {trial.ruling.status}: {trial.ruling.reason}.")
    return Report(
        kept[0].plan.name if kept else None,
        source,
        tuple(_describe(trial, kept, race, workshop) for trial in trials),
        tuple(map(_describe_entry, judges)),
        this_cpu(),
        request.threads,
        request.objective,
        tuple(dict.fromkeys(warnings)),
        generates=generates([entry.name for entry in study.entries], study.constants),
    )


def unverifiable(ref: SourceRef, request: Request, reason: str) -> Report:
    """The report for a model that nothing can be checked against, so that nothing was built."""
    formats = request.formats or ("onnx",)
    candidates = tuple(Candidate(f"{format}-fp32", format, "fp32", "skipped", reason) for format in formats)
    source = SourceInfo(Path(ref.location or "model").name, TITLES["torch"])
    return Report(None, source, candidates, (), this_cpu(), request.threads, request.objective)


def _describe(trial: Trial, kept: Sequence[Trial], race: Race, workshop: Workshop) -> Candidate:
    candidate, objective = trial.as_candidate(), workshop.request.objective
    if timing := trial.timing:
        key = operator.attrgetter("interval" if objective == "throughput" else "latency")
        ratio = key(race.source) / key(timing) if race.source else None
        candidate = dataclasses.replace(
            candidate, latency_ms=1000 * timing.latency, throughput=1 / timing.interval, speedup=ratio
        )
    if trial in kept:
        path = f"{trial.plan.name}/{next(iter(trial.products.values())).path.name}"
        candidate = dataclasses.replace(candidate, path=path)
    if workshop.request.search and kept and trial is not kept[0] and candidate.status == "verified":
        behind, winner = race.measure(trial) / race.measure(kept[0]), kept[0].plan.name
        word = "the size" if objective == "size" else "the time"
        reason = f"takes {behind:.2f}× {word} of {winner}" if behind > 1.02 else f"a tie, which goes to {winner}"
        candidate = dataclasses.replace(
            candidate, reason=reason + ("; kept as the exact fallback" if trial in kept else "")
        )
    return candidate


def _describe_entry(judge: Judge) -> EntryInfo:
    evidence = judge.evidence
    signature = evidence.signature
    aimed = [signature.sizes(read_case(probe.path).inputs) for probe in judge.checks[len(evidence.checks) :]]
    axes = {
        name: dataclasses.replace(axis, probed=tuple(sorted({*axis.probed, *(sizes[name] for sizes in aimed)})))
        for name, axis in signature.axes.items()
    }
    roles = {"calibration": evidence.calibration, "search": evidence.search, "hold-out": evidence.holdout}
    return EntryInfo(
        evidence.name,
        dataclasses.replace(signature, axes=axes),
        sum(check.kind != "sample" for check in judge.checks),
        {role: len(cases) for role, cases in roles.items()},
        evidence.code.untaken,
        evidence.code.lines_run,
        evidence.streams.pairs if evidence.streams else {},
    )
