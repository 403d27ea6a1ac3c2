"""Decide whether one entry's opened artifact passes its gate, and if not, say why and where."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from modelport.core.errors import StepError
from modelport.core.fidelity import MAX_SNR_DB, OutputFidelity
from modelport.core.gate import Gate
from modelport.core.job import Built
from modelport.core.report import Status, StreamInfo, TaskMetric
from modelport.core.request import Artifact
from modelport.core.size_ranges import SizeRanges, outside
from modelport.core.tensors import read_case
from modelport.core.tolerance import Noise
from modelport.reference.evidence import EntryReference
from modelport.reference.probes import Probe
from modelport.search import artifact_tasks, chain_tasks, source_tasks
from modelport.search.workshop import Workshop
from modelport.system.worker import Executor
from modelport.verify.gates import GROSS_SNR_DB, Mismatch, is_noise
from modelport.verify.metrics import relative_drop

_EXACT_MATCH = 3e-4  # The relative error up to which two tensors count as one, when locating a divergence.
_NARROW = "narrow the axis with --dynamic or --static"
_TRACING_FIX = f"Keep sizes and values as tensors there, {_NARROW}, or use --to ts-script."
_SCRIPTING_FIX = f"Use another format, or {_NARROW}."


@dataclass(frozen=True)
class Ruling:
    status: Status
    reason: str | None = None
    fidelity: tuple[OutputFidelity, ...] = ()
    metric: TaskMetric | None = None
    mismatch: Mismatch | None = None
    warnings: tuple[str, ...] = ()
    stream: StreamInfo | None = None


class Judge:
    """`checks` grows as exporters' warnings and guards suggest sizes to probe."""

    def __init__(self, workshop: Workshop, evidence: EntryReference) -> None:
        self.evidence, self.checks = evidence, evidence.checks
        self._workshop, self._gate = workshop, workshop.request.gate
        self._aimed: set[int] = set()
        self._noise: dict[Path, Noise] = {}

    def exact(self, worker: Executor, export: Built, profile: SizeRanges | None = None) -> Ruling:
        evidence, workshop = self.evidence, self._workshop
        if sizes := {*export.suspect_sizes, *([1] if export.frozen else [])} - self._aimed:
            self._aimed |= sizes
            self.checks += self._source().call(source_tasks.aim, workshop.folder, evidence, tuple(sizes))
        checks = self._within(profile)
        verdict = worker.call(artifact_tasks.check_exact, evidence.name, checks, self._gate, evidence.usual)
        for mismatch in sorted(verdict.mismatches, key=lambda each: each.error is not None):
            if not self._is_noise(mismatch):
                status: Status = "failed" if mismatch.raised and mismatch.probe == self.checks[0] else "rejected"
                lines = [mismatch.text, *(f"  {line}   was frozen by tracing." for line in export.frozen[:3])]
                return Ruling(status, "\n".join(lines), verdict.fidelity, mismatch=mismatch)
        warnings = []
        if verdict.mismatches:
            worst = max(verdict.mismatches, key=lambda each: (each.probe.kind == "sample", each.error))
            noise = self._noise[worst.probe.path]
            measured = f"it is {noise.errors[worst.output]:.2g}" if worst.output in noise.errors else "a top-k is tied"
            count = len({each.probe for each in verdict.mismatches})
            warnings.append(
                f"The source's own rounding noise is above the tolerance on {count}"
                f' input(s), and sets the limit there: for "{worst.output}" at {worst.probe.label}, {measured}.'
            )
        kept = export.kept_branches
        frozen = [b for b in evidence.code.untaken if not b.only_raises and not {"*", f"{b.file}:{b.line}"} & set(kept)]
        if frozen and not workshop.request.allow_untaken_branches:
            reason = (
                f"tracing froze a branch at {frozen[0].file}:{frozen[0].line}, whose other side no probe took\n"
                + "".join(f"  {branch}\n" for branch in frozen[:3])
                + "  Add a sample that takes it, use --to ts-script, or waive it with --allow-untaken-branches."
            )
            return Ruling("rejected", reason, verdict.fidelity)
        warnings += [f"Waived: the artifact is wrong for any input that takes the other side of {b}" for b in frozen]
        return self._streamed(Ruling("verified", None, verdict.fidelity, warnings=tuple(warnings)), worker, exact=True)

    def lossy(self, worker: Executor, profile: SizeRanges | None = None) -> Ruling:
        evidence, gate = self.evidence, self._gate
        judged = evidence.can_judge_lossy
        shapes = tuple(check for check in self._within(profile) if check.kind == "shape" or "padding" in check.label)
        others: tuple[Probe, ...] = shapes if judged else (*[c for c in self.checks if c.kind == "sample"], *shapes)
        holdout = evidence.holdout if judged else ()
        keep = Path(tempfile.mkdtemp(dir=self._workshop.folder))
        verdict = worker.call(artifact_tasks.check_lossy, evidence.name, holdout, others, gate, keep)
        if verdict.mismatches:
            mismatch = verdict.mismatches[0]
            return Ruling(
                "failed" if mismatch.raised else "rejected", mismatch.text, verdict.fidelity, mismatch=mismatch
            )
        if not judged:
            reason = f"checked for gross faults only: {evidence.describe_holdout()}"
            return self._streamed(Ruling("unjudged", reason, verdict.fidelity), worker, exact=False)
        metric = self.metric(keep)
        shortfall = verdict.shortfall
        if gate.max_drop is not None and metric is not None:
            drop = relative_drop(metric)
            shortfall = (
                f"{metric.name} drops by {drop:.1%}; --max-drop allows {gate.max_drop:.1%}"
                if drop > gate.max_drop
                else None
            )
        if shortfall:
            return Ruling("rejected", shortfall, verdict.fidelity, metric)
        return self._streamed(Ruling("verified", None, verdict.fidelity, metric), worker, exact=False)

    def _streamed(self, ruling: Ruling, worker: Executor, exact: bool) -> Ruling:
        """What passed call by call must also pass over whole streams, where its errors feed back."""
        evidence, gate = self.evidence, self._gate
        if evidence.streams is None:
            return ruling
        usual = evidence.usual if exact else None
        drift = worker.call(artifact_tasks.check_streams, evidence.name, evidence.streams, gate, usual)
        ruling = dataclasses.replace(ruling, stream=drift.info)
        reason = next((each.text for each in drift.mismatches if not self._is_drift_of_source(each)), None)
        if drift.info and not exact:
            reason = _lossy_reason(drift.shortfall, drift.info.end_snr_db, ruling.status, gate)
        if reason:
            return dataclasses.replace(ruling, status="rejected", reason=reason)
        if drift.mismatches:
            note = f"Over a stream, the source's own rounding noise sets the limit: {drift.mismatches[0].text}."
            return dataclasses.replace(ruling, warnings=(*ruling.warnings, note))
        return ruling

    def _is_drift_of_source(self, mismatch: Mismatch) -> bool:
        task, folder = chain_tasks.stream_noise, self._workshop.folder
        return self._excused(mismatch, lambda path: self._source().call(task, folder, self.evidence, path))

    def noting_profile(self, ruling: Ruling, candidate: str, profile: SizeRanges) -> Ruling:
        if not profile:
            return ruling
        sizes = ", ".join(f"{axis} {low}..{high}" for axis, (low, _, high) in profile.items())
        note = f"{candidate} takes only {sizes} in {self.evidence.name}, and refuses other sizes."
        if left_out := len(self.checks) - len(self._within(profile)):
            note += f" {left_out} of {len(self.checks)} checks lie outside, and ran only on its parent graph."
        return dataclasses.replace(ruling, warnings=(*ruling.warnings, note))

    def _within(self, profile: SizeRanges | None) -> tuple[Probe, ...]:
        signature = self.evidence.signature
        return tuple(c for c in self.checks if not (profile and outside(read_case(c.path).inputs, signature, profile)))

    def metric(self, outputs: Path | None) -> TaskMetric | None:
        return self._source().call(source_tasks.score, self._workshop.folder, self.evidence, self._gate, outputs)

    def explain(self, ruling: Ruling, artifact: Artifact, format: str, tolerance: float = _EXACT_MATCH) -> Ruling:
        """Add to a rejection the first module whose output diverges, and the way out."""
        mismatch, lines = ruling.mismatch, [ruling.reason or ""]
        if mismatch is None:
            return ruling
        if not mismatch.raised:
            with contextlib.suppress(StepError):
                lines += [f"  {line}" for line in self.locate(artifact, mismatch.probe, tolerance).splitlines()]
        if format:
            is_traced = format != "ts-script" and self.evidence.framework == "torch"
            lines.append(f"  {_TRACING_FIX if is_traced else _SCRIPTING_FIX}")
        return dataclasses.replace(ruling, reason="\n".join(lines))

    def locate(self, artifact: Artifact, probe: Probe, tolerance: float) -> str:
        name, signature = self.evidence.name, self.evidence.signature
        return self._source().call(
            source_tasks.locate, self._workshop.folder, name, artifact, signature, probe.path, tolerance
        )

    def _source(self) -> Executor:
        return self._workshop.source.limited(self._workshop.patience)

    def _is_noise(self, mismatch: Mismatch) -> bool:
        task, folder = source_tasks.noise, self._workshop.folder
        return self._excused(mismatch, lambda path: self._source().call(task, folder, self.evidence.name, path))

    def _excused(self, mismatch: Mismatch, measure: Callable[[Path], Noise]) -> bool:
        return _is_excused(mismatch, self._gate, self._noise, measure)


def _is_excused(mismatch: Mismatch, gate: Gate, known: dict[Path, Noise], measure: Callable[[Path], Noise]) -> bool:
    """A tolerance that the user set is not widened."""
    if mismatch.error is None or gate.rtol is not None or gate.atol is not None:
        return False
    if mismatch.probe.path not in known:
        known[mismatch.probe.path] = measure(mismatch.probe.path)
    return is_noise(mismatch, known[mismatch.probe.path])


def _lossy_reason(shortfall: str | None, snr_db: float, status: Status, gate: Gate) -> str | None:
    """For a check over many calls. Where the calls alone were not held to the SNR, only a gross fault counts."""
    if status == "verified" and gate.max_drop is None:
        return shortfall
    return f"over many calls, it is as much error as signal ({snr_db:.1f} dB SNR)" if snr_db < GROSS_SNR_DB else None


def judge_chain(workshop: Workshop, artifact: Artifact, exact: bool, status: Status) -> Ruling:
    """The whole model's outputs with these artifacts as its parts. `status` is what the parts got alone."""
    source, gate, folder = workshop.source.limited(workshop.patience), workshop.request.gate, workshop.folder
    verdict = source.call(
        chain_tasks.check_chain, folder, workshop.studied, artifact, workshop.request.threads, gate, exact
    )
    noise: dict[Path, Noise] = {}
    for mismatch in verdict.mismatches:
        if not _is_excused(mismatch, gate, noise, lambda path: source.call(chain_tasks.chain_noise, folder, path)):
            return Ruling("rejected", mismatch.text, verdict.fidelity)
    snr_db = min((each.snr_db for each in verdict.fidelity if each.snr_db is not None), default=MAX_SNR_DB)
    if not exact and (reason := _lossy_reason(verdict.shortfall, snr_db, status, gate)):
        return Ruling("rejected", reason, verdict.fidelity)
    notes = [
        f"Chained, the source's own rounding noise sets the limit: {each.text}." for each in verdict.mismatches[:1]
    ]
    return Ruling("verified", None, verdict.fidelity, warnings=tuple(notes))
