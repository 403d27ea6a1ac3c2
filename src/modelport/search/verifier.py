"""Decide whether one entry's opened artifact passes its gate, and if not, say why and where."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from modelport.core.draws import SEED
from modelport.core.errors import StepError
from modelport.core.fidelity import MAX_SNR_DB
from modelport.core.gate import Gate
from modelport.core.job import Built
from modelport.core.report import Status, TaskMetric
from modelport.core.request import Artifact
from modelport.core.size_ranges import SizeRanges, outside
from modelport.core.tensors import count_elements, read_case
from modelport.core.tolerance import Noise
from modelport.reference.probes import Probe
from modelport.reference.reference import EntryReference
from modelport.search import artifact_tasks, chain_tasks, generation_tasks, source_tasks
from modelport.search.run import Run
from modelport.system.worker import Executor
from modelport.verify.gates import Mismatch, is_noise, noise_to_excuse
from modelport.verify.lossy import gross_checks, lossy_checks, lossy_verdict, reason_over_calls
from modelport.verify.verdict import Verdict

_EXACT_MATCH = 3e-4  # The relative error up to which two tensors count as one, when locating a divergence.
EMULATED_SIZE = 4  # Times the largest sample's.
_CHEAP_TO_EMULATE = 0.5  # Nominal seconds, for all the checks.
_SPOT_CHECKS = 3
_DRAW_CHECKS = 8
_LUCK_DB = 6.0  # How far two roundings of one artifact may differ on so few inputs.


class Verifier:
    """`checks` grows as exporters' warnings and guards suggest sizes to probe."""

    def __init__(self, run: Run, entry: str) -> None:
        self._run, self._entry, self._gate = run, entry, run.request.gate
        self.checks = self.reference.checks
        self._aimed: set[int] = set()
        self._mixing: dict[str, bool] = {}
        self._noise: dict[Path, Noise] = {}
        self._exhausted: set[Probe] = set()  # Where more draws of the noise have explained nothing.

    @property
    def reference(self) -> EntryReference:
        return self._run.reference.entry(self._entry)

    @property
    def time_limit(self) -> float:
        """For an artifact to get through its checks."""
        reference = self.reference
        calls = len(self.checks) + len(reference.shared.holdout)
        return (60 + 10 * (calls * reference.seconds_per_call + reference.check_seconds)) * self._run.budget.slowdown

    def exact(self, worker: Executor, export: Built, sizes: SizeRanges | None = None) -> Verdict:
        """`export` is what the route's first step said. `sizes` are all that the artifact takes."""
        reference = self.reference
        if suspects := {*export.suspect_sizes, *([1] if export.frozen else [])} - self._aimed:
            self._aimed |= suspects
            self.checks += self._run.aim(reference, tuple(sorted(suspects)), self.checks)
        checks = self._within(sizes)
        found = worker.call(artifact_tasks.check_exact, reference.name, checks, self._gate, reference.usual)
        for mismatch in sorted(found.mismatches, key=lambda each: each.error is not None):
            if not self._is_noise(mismatch, found.mismatches):
                status: Status = "failed" if mismatch.raised and mismatch.probe == self.checks[0] else "rejected"
                lines = [mismatch.text, *(f"  {line}   was frozen by tracing." for line in export.frozen[:3])]
                is_near = all(each.is_by_a_hair for each in found.mismatches)
                return Verdict(status, "\n".join(lines), found.fidelity, mismatch=mismatch, near_miss=is_near)
        warnings = list(export.warnings)
        if found.mismatches:
            worst = max(found.mismatches, key=lambda each: (each.probe.kind == "sample", each.error))
            noise = self._noise[worst.probe.path]
            measured = f"it is {noise.errors[worst.output]:.2g}" if worst.output in noise.errors else "a top-k is tied"
            count = len({each.probe for each in found.mismatches})
            warnings.append(
                f"The source's own rounding noise is above the tolerance on {count}"
                f' input(s), and sets the limit there: for "{worst.output}" at {worst.probe.label}, {measured}.'
            )
        kept = export.kept_branches
        frozen = [
            b for b in reference.code.untaken if not b.only_raises and not {"*", f"{b.file}:{b.line}"} & set(kept)
        ]
        if frozen and not self._run.request.allow_untaken_branches:
            reason = (
                f"tracing froze a branch at {frozen[0].file}:{frozen[0].line}, whose other side no probe took\n"
                + "".join(f"  {branch}\n" for branch in frozen[:3])
                + "  Add a sample that takes it, use --to ts-script, or waive it with --allow-untaken-branches."
            )
            return Verdict("rejected", reason, found.fidelity)
        warnings += [f"Waived: the artifact is wrong for any input that takes the other side of {b}" for b in frozen]
        verdict = Verdict("verified", None, found.fidelity, warnings=tuple(warnings))
        return self._over_calls(verdict, worker, exact=True)

    def lossy(self, worker: Executor, sizes: SizeRanges | None = None, has_fixed_ranges: bool = False) -> Verdict:
        reference, gate = self.reference, self._gate
        keep, unjudged = Path(tempfile.mkdtemp(dir=self._run.folder)), reference.why_unjudged()
        checks = lossy_checks(reference, self._within(sizes))
        found = worker.call(artifact_tasks.check_lossy, reference.name, checks, gate, keep)
        if found.mismatches:
            mismatch = found.mismatches[0]
            return Verdict(
                "failed" if mismatch.raised else "rejected", mismatch.text, found.fidelity, mismatch=mismatch
            )
        if unjudged:
            verdict = Verdict("unjudged", f"checked for gross faults only: {unjudged}", found.fidelity)
        else:
            narrow = reference.shared.lack("narrow") if has_fixed_ranges else None
            verdict = lossy_verdict(found, self.metric(keep), gate, narrow)
        return verdict if verdict.status == "rejected" else self._over_calls(verdict, worker, exact=False)

    def spot_check(self, worker: Executor, lossy_twin: Executor | None, is_slow: bool = False) -> str | None:
        """What is wrong on a few samples and probes. A lossy artifact needs the gate's SNR, or nearly its twin's."""
        reference, gate, count = self.reference, self._gate, 1 if is_slow else _SPOT_CHECKS
        samples = tuple(check for check in self.checks if check.kind == "sample")[:count]
        by_size = sorted(self.checks, key=lambda check: check.path.stat().st_size)
        probes = (
            *[check for check in by_size if check.kind == "shape"][:count],
            *[check for check in by_size if check.padding == "right"][:1],
        )
        if lossy_twin is None:
            found = worker.call(artifact_tasks.check_exact, reference.name, samples + probes, gate, reference.usual)
            return next((each.text for each in found.mismatches if not self._is_noise(each, found.mismatches)), None)
        for checks in filter(None, (samples, probes)):
            snr_db, twin_db = (
                each.call(artifact_tasks.rough_snr_db, self._entry, checks, gate) for each in (worker, lossy_twin)
            )
            if not snr_db >= min(gate.min_snr, twin_db - _LUCK_DB):
                return f"it has {snr_db:.1f} dB SNR where it has {twin_db:.1f} with them"
        return None

    def gross_faults(self, worker: Executor) -> Verdict:
        """For a lossy entry that the gate for generation judges, and whose callers may use it in other ways too."""
        reason = worker.call(artifact_tasks.find_gross_fault, self._entry, gross_checks(self.checks), self._gate)
        return Verdict("rejected" if reason else "verified", reason)

    def noise_near_the_limit(self, worker: Executor) -> dict[Path, Noise]:
        """The source's, wherever this exact artifact leaves little room for another CPU's rounding."""
        for probe in worker.limited(self.time_limit).call(artifact_tasks.find_noisy, self._entry, self.checks):
            if probe.path not in self._noise:
                task, run = source_tasks.noise, self._run
                self._noise[probe.path] = run.source.call(task, run.folder, self._entry, probe.path, {})
        return self._noise

    def knows_rows_of(self, key: str) -> bool:
        return key in self._mixing

    def mixes_rows(self, worker: Executor, key: str) -> bool:
        """Whether the artifact with this `key` lets rows affect each other, which the source keeps apart."""
        self._run.run_holdout()
        if key not in self._mixing:
            rows = self.reference.shared.rows
            self._mixing[key] = rows is not None and worker.call(artifact_tasks.mixes_rows, self._entry, rows)
        return self._mixing[key]

    def _over_calls(self, verdict: Verdict, worker: Executor, exact: bool) -> Verdict:
        """What passed call by call must also draw new noise for each, and pass over streams, where errors feed back."""
        reference, gate = self.reference, self._gate
        draws = SEED in reference.signature.input_names
        if draws and worker.call(artifact_tasks.repeats_draws, reference.name, self.checks[:_DRAW_CHECKS]):
            return dataclasses.replace(verdict, status="rejected", reason="it draws the same noise at every call")
        if reference.streams is None:
            return verdict
        usual = reference.usual if exact else None
        meanings = {} if exact else reference.shared.meanings
        drift = worker.call(artifact_tasks.check_streams, reference.name, reference.streams, gate, usual, meanings)
        verdict = dataclasses.replace(verdict, stream=drift.info)
        reason = next((each.text for each in drift.mismatches if not self._is_drift_of_source(each)), None)
        if drift.info and not exact:
            reason = reason_over_calls(drift.shortfall, drift.info.end_snr_db, verdict.status, gate)
        if reason:
            return dataclasses.replace(verdict, status="rejected", reason=reason)
        if drift.mismatches:
            note = f"Over a stream, the source's own rounding noise sets the limit: {drift.mismatches[0].text}."
            return dataclasses.replace(verdict, warnings=(*verdict.warnings, note))
        return verdict

    def _is_drift_of_source(self, mismatch: Mismatch) -> bool:
        task, folder = chain_tasks.stream_noise, self._run.folder
        return self._excused(mismatch, lambda path: self._run.source.call(task, folder, self.reference, path))

    def noting_sizes(self, verdict: Verdict, candidate: str, sizes: SizeRanges) -> Verdict:
        if not sizes:
            return verdict
        ranges = ", ".join(f"{axis} {low}..{high}" for axis, (low, _, high) in sizes.items())
        note = f"{candidate} takes only {ranges} in {self.reference.name}, and refuses other sizes."
        if left_out := len(self.checks) - len(self._within(sizes)):
            note += f" {left_out} of {len(self.checks)} checks lie outside, and ran only on its parent graph."
        return dataclasses.replace(verdict, warnings=(*verdict.warnings, note))

    def _within(self, sizes: SizeRanges | None) -> tuple[Probe, ...]:
        signature = self.reference.signature
        checks = self.emulated_checks() if self._run.budget.is_emulating else self.checks
        return tuple(c for c in checks if not (sizes and outside(read_case(c.path).inputs, signature, sizes)))

    def emulated_checks(self) -> tuple[Probe, ...]:
        """The largest probes would take most of the time. They look for faults of the export, which show here too."""
        if self._run.request.thorough or self.reference.check_work < _CHEAP_TO_EMULATE:
            return self.checks
        sizes = {check: count_elements(read_case(check.path).inputs) for check in self.checks}
        largest = max((size for check, size in sizes.items() if check.kind == "sample"), default=math.inf)
        return tuple(check for check, size in sizes.items() if size <= EMULATED_SIZE * largest)

    def metric(self, outputs: Path | None) -> TaskMetric | None:
        """The task metric of the hold-out's outputs in this folder, or with None of the source's own."""
        self._run.run_holdout()
        run = self._run
        return run.source.call(
            source_tasks.score, run.folder, self._entry, self.reference.shared, outputs, run.task.record
        )

    def explain(self, verdict: Verdict, artifact: Artifact, advice: Sequence[str] = ()) -> Verdict:
        """Add to a rejection the first module whose output diverges, and the `advice`."""
        mismatch, lines = verdict.mismatch, [verdict.reason or ""]
        if mismatch is None:
            return verdict
        if not mismatch.raised:
            with contextlib.suppress(StepError):
                lines += [f"  {line}" for line in self.locate(artifact, mismatch.probe, _EXACT_MATCH).splitlines()]
        return dataclasses.replace(verdict, reason="\n".join([*lines, *(f"  {line}" for line in advice)]))

    def misses(self, worker: Executor) -> dict[Probe, Mismatch]:
        """Every check that the artifact misses, where the gate itself stops at the first."""
        reference = self.reference
        found = worker.call(artifact_tasks.check_each, reference.name, self.checks, self._gate, reference.usual)
        known = {each.probe: self._noise.get(each.probe.path) for each in found}
        return {each.probe: each for each in found if not ((noise := known[each.probe]) and is_noise(each, noise))}

    def locate(self, artifact: Artifact, probe: Probe, tolerance: float) -> str:
        name, signature = self.reference.name, self.reference.signature
        return self._run.source.call(
            source_tasks.locate, self._run.folder, name, artifact, signature, probe.path, tolerance
        )

    def _is_noise(self, mismatch: Mismatch, among: Sequence[Mismatch]) -> bool:
        """Only a miss by a hair is worth a closer look than an earlier artifact's got."""
        enough = noise_to_excuse(each for each in among if each.probe == mismatch.probe)
        known = self._noise.get(mismatch.probe.path)
        if known and mismatch.is_by_a_hair and not is_noise(mismatch, known) and mismatch.probe not in self._exhausted:
            del self._noise[mismatch.probe.path]

        def measure(path: Path) -> Noise:
            noise = self._run.source.call(source_tasks.noise, self._run.folder, self._entry, path, enough)
            if any(noise.errors.get(name, 0.0) < needed for name, needed in enough.items()):
                self._exhausted.add(mismatch.probe)
            return noise

        return self._excused(mismatch, measure)

    def _excused(self, mismatch: Mismatch, measure: Callable[[Path], Noise]) -> bool:
        return _is_excused(mismatch, self._gate, self._noise, measure)


def _is_excused(mismatch: Mismatch, gate: Gate, known: dict[Path, Noise], measure: Callable[[Path], Noise]) -> bool:
    """A tolerance that the user set is not widened."""
    if mismatch.error is None or gate.has_own_tolerance:
        return False
    if mismatch.probe.path not in known:
        known[mismatch.probe.path] = measure(mismatch.probe.path)
    return is_noise(mismatch, known[mismatch.probe.path])


def verify_generation(run: Run, worker: Executor, precision: str) -> Verdict:
    """The `worker` has all the entries open."""
    reference, gate = run.reference, run.request.gate
    worker.limited(run.budget.patience)
    try:
        if precision == "fp32":
            return worker.call(generation_tasks.check_exact, reference, gate)
        held = run.held_passages
        verdict = worker.call(generation_tasks.check_lossy, reference, held, gate, precision)
    except StepError as error:
        return Verdict("failed", str(error))
    if not held.own_share:
        return verdict
    lack = "No samples were given" if held.own_share == 1 else "The samples have too little text"
    share = "" if held.own_share == 1 else f"{held.own_share:.0%} of "
    note = f"{lack}, so the model itself wrote {share}the text that lossy artifacts were tuned and judged on."
    return dataclasses.replace(verdict, warnings=(note,))


def verify_chain(run: Run, artifact: Artifact, exact: bool, status: Status) -> Verdict:
    """The whole model's outputs with these artifacts as its parts. `status` is what the parts got alone."""
    try:
        return _verify_chain(run, artifact, exact, status)
    except StepError as error:
        return Verdict("failed", str(error))


def _verify_chain(run: Run, artifact: Artifact, exact: bool, status: Status) -> Verdict:
    source, gate, folder = run.source, run.request.gate, run.folder
    found = source.call(chain_tasks.check_chain, folder, run.reference, artifact, run.request.threads, gate, exact)
    noise: dict[Path, Noise] = {}
    for mismatch in found.mismatches:
        if not _is_excused(mismatch, gate, noise, lambda path: source.call(chain_tasks.chain_noise, folder, path)):
            return Verdict("rejected", mismatch.text, found.fidelity)
    snr_db = min((each.snr_db for each in found.fidelity if each.snr_db is not None), default=MAX_SNR_DB)
    shortfall = next((each.text for each in found.shortfalls), None)
    if not exact and (reason := reason_over_calls(shortfall, snr_db, status, gate)):
        return Verdict("rejected", reason, found.fidelity)
    notes = [f"Chained, the source's own rounding noise sets the limit: {each.text}." for each in found.mismatches[:1]]
    return Verdict("verified", None, found.fidelity, warnings=tuple(notes))
