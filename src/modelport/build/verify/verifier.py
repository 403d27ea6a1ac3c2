"""Decide whether one entry's opened artifact passes its gate, and if not, say why and where."""

import contextlib
import dataclasses
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from modelport.build.core.fidelity import OutputFidelity
from modelport.build.core.report import TaskMetric
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference
from modelport.build.verify import on_artifact, on_source
from modelport.build.verify.domain import Extents
from modelport.build.verify.excuses import Excuses, by_answer, describe_excused
from modelport.build.verify.frozen import judge_frozen
from modelport.build.verify.gates import Mismatch
from modelport.build.verify.lossy import LossyChecks, lossy_checks, lossy_verdict
from modelport.build.verify.sequence import Scope, Trial
from modelport.build.verify.verdict import Verdict
from modelport.build.workers.run import Run
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.domain import Domain
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.size_ranges import SizeRanges, outside
from modelport.runtime.core.status import Status
from modelport.runtime.core.tensors import count_elements, read_case
from modelport.runtime.engines.runner import Artifact
from modelport.runtime.rpc.worker import Executor

_EXACT_MATCH = 3e-4  # The relative error up to which two tensors count as one, when locating a divergence.
EMULATED_SIZE = 4  # Times the largest sample's.
_CHEAP_TO_EMULATE = 0.5  # Nominal seconds, for all the checks.
_SPOT_CHECKS = 3
_LUCK_DB = 6.0  # How far two roundings of one artifact may differ on so few inputs.


@dataclass
class _Findings:
    """`fault` is the miss that rejects the artifact. `far` are the probes that its domain has to leave out."""

    fault: Mismatch | None = None
    is_near: bool = False
    fidelity: tuple[OutputFidelity, ...] = ()
    excused: list[Mismatch] = field(default_factory=list)
    far: list[Probe] = field(default_factory=list)
    redrawn: list[Probe] = field(default_factory=list)


class Verifier:
    """`checks` grows as exporters' warnings and guards suggest sizes to probe, and as probes are drawn again."""

    def __init__(self, run: Run, entry: str) -> None:
        self._run, self._entry, self.gate = run, entry, run.request.gate
        self.signature, self.checks = self.reference.signature, self.reference.checks
        self.extents = Extents(self.reference.signature, [each for each in self.checks if each.kind == "sample"])
        self._aimed: set[int] = set()
        self._mixing: dict[str, bool] = {}
        self._redrawn: dict[Probe, tuple[Probe, ...]] = {}
        self.excuses = Excuses(self.gate, read_scales(self.reference.scales), self._measure_noise, run.folder)

    @property
    def reference(self) -> EntryReference:
        return self._run.reference.entry(self._entry)

    @property
    def time_limit(self) -> float:
        """The seconds that an artifact has to get through its checks."""
        reference = self.reference
        calls = len(self.checks) + len(reference.shared.holdout)
        seconds = calls * reference.seconds_per_call + reference.check_seconds
        if reference.device != "cpu":  # The source's times say nothing of an artifact on the CPU.
            seconds = max(seconds, calls * reference.call_work + reference.check_work)
        return (60 + 10 * seconds) * self._run.budget.slowdown

    def exact(self, trial: Trial) -> Verdict:
        reference, worker, export, scope = self.reference, trial.worker, trial.export, trial.scope
        if suspects := {*export.suspect_sizes, *([1] if export.frozen else [])} - self._aimed:
            self._aimed |= suspects
            self.checks += self._run.aim(reference, tuple(sorted(suspects)), self.checks)
        checks = self._within(scope, (*self.checks, *reference.large_integers))
        # The first checks are run again at the end, since an artifact can keep state too.
        found = self._sift(worker, (*checks, *checks[:2]), scope)
        if fault := found.fault:
            status: Status = "failed" if fault.raised and fault.probe == self.checks[0] else "rejected"
            lines = [fault.text, *(f"  {line}   was frozen by tracing." for line in export.frozen[:3])]
            return Verdict(status, "\n".join(lines), found.fidelity, mismatch=fault, near_miss=found.is_near)
        reason, waived = judge_frozen(export, reference.code, self._run.request.allow_untaken_branches)
        if reason := reason or _undecided(found.excused, (*checks, *found.redrawn)):
            return Verdict("rejected", reason, found.fidelity)
        notes = [describe_excused(found.excused, len(found.redrawn))] if found.excused else []
        unsure = {*found.far, *(each.probe for each in found.excused if not each.is_small)}
        domain = self._narrowed(scope, found.far, [check for check in checks if check not in unsure])
        return Verdict("verified", None, found.fidelity, warnings=(*export.warnings, *notes, *waived), domain=domain)

    def _sift(self, worker: Executor, checks: Sequence[Probe], scope: Scope) -> _Findings:
        """Run the checks up to the first miss that neither the source's instability nor the `scope` allows."""
        reference, found, pending = self.reference, _Findings(), tuple(checks)
        while pending:
            ran = worker.call(
                on_artifact.check_exact, self._entry, pending, self.gate, reference.scales, self._run.folder
            )
            found.fidelity, pending = found.fidelity or ran.fidelity, ran.rest
            for mismatches in by_answer(ran.mismatches):
                probe = mismatches[0].probe
                if not (left := self.excuses.unexplained(mismatches)):
                    found.excused += mismatches
                    others = () if all(each.is_small for each in mismatches) else self._in_place_of(probe)
                    others = tuple(each for each in self._within(scope, others) if each not in found.redrawn)
                    found.redrawn += others
                    pending += tuple(each for each in others if each not in checks)
                elif self._may_leave_out(probe, scope):
                    found.far.append(probe)
                else:
                    found.fault, found.is_near = left[0], all(each.is_by_a_hair for each in ran.mismatches)
                    return found
        return found

    def _in_place_of(self, probe: Probe) -> tuple[Probe, ...]:
        if probe not in self._redrawn:
            self._redrawn[probe] = self._run.redraw(self.reference, probe)
            self.checks += self._redrawn[probe] if probe in self.checks else ()
        return self._redrawn[probe]

    def _may_leave_out(self, probe: Probe, scope: Scope) -> bool:
        is_large_integer = probe.design is not None and probe.design.bits > 0
        return not scope.is_settled and (scope.has_fallback or is_large_integer) and self.extents.is_far(probe)

    def _narrowed(self, scope: Scope, missed: Sequence[Probe], passed: Sequence[Probe]) -> Domain:
        return self.extents.without(scope.domain, missed, passed) if missed else scope.domain

    def with_empty_axes(self, trial: Trial, verdict: Verdict) -> Verdict:
        """Add the result of the checks on empty axes. `load` refuses those that do not pass."""
        worker, scope = trial.worker, trial.scope
        if scope.reopen is None:
            return verdict
        taken = []
        for probe in self._within(dataclasses.replace(scope, domain=verdict.domain), self.reference.empty_axes):
            try:
                if trial.is_exact:
                    misses = self._sift(worker, (probe,), Scope(is_settled=True)).fault
                else:
                    misses = next(iter(self._gross_misses(worker, (probe,))), None)
            except StepError:
                worker = scope.reopen()
                continue
            taken += [] if misses else [self.extents.empty(probe)]
        return dataclasses.replace(verdict, domain=dataclasses.replace(verdict.domain, empty=tuple(taken)))

    def lossy(self, trial: Trial) -> Verdict:
        reference, gate, worker, scope = self.reference, self.gate, trial.worker, trial.scope
        keep, unjudged = Path(tempfile.mkdtemp(dir=self._run.folder)), reference.why_unjudged()
        large = self._within(scope, reference.large_integers)
        apart = (*large, *(p for p in self.lossy_checks(scope).probes if self._may_leave_out(p, scope)))
        missed = self._gross_misses(worker, apart)
        far = [each.probe for each in missed if self._may_leave_out(each.probe, scope)]
        domain = self._narrowed(scope, far, [p for p in self._within(scope, (*self.checks, *large)) if p not in far])
        checks = self.lossy_checks(dataclasses.replace(scope, domain=domain))
        found = worker.call(on_artifact.check_lossy, reference.name, checks, gate, keep)
        if mismatch := next((each for each in (*found.mismatches, *missed) if each.probe not in far), None):
            status: Status = "failed" if mismatch.raised else "rejected"
            return Verdict(status, mismatch.text, found.fidelity, mismatch=mismatch)
        narrow = reference.shared.lack("narrow") if trial.has_fixed_ranges else None
        if checks.holdout:
            verdict = lossy_verdict(found, self.metrics(keep), gate, narrow)
        elif found.shortfalls and not self._run.ref.synthetic:
            verdict = Verdict("rejected", found.shortfalls[0].text, found.fidelity)
        else:
            verdict = Verdict("unjudged", None, found.fidelity)
        if verdict.status == "rejected":
            return verdict
        if unjudged:
            verdict = Verdict("unjudged", f"it shows no fault, but {unjudged}", found.fidelity)
        return dataclasses.replace(verdict, domain=domain)

    def lossy_checks(self, scope: Scope) -> LossyChecks:
        return lossy_checks(self.reference, self._within(scope, self.checks), lambda p: self.extents.of(p).sizes)

    def _gross_misses(self, worker: Executor, probes: tuple[Probe, ...]) -> tuple[Mismatch, ...]:
        if not probes:
            return ()
        samples = tuple(check for check in self.checks if check.kind == "sample")
        return worker.call(on_artifact.gross_misses, self._entry, probes, samples, self.gate)

    def spot_check(
        self, worker: Executor, lossy_twin: Executor | None, scope: Scope, is_slow: bool = False
    ) -> str | None:
        """What is wrong on a few samples and probes. A lossy artifact needs the gate's SNR, or nearly its twin's."""
        gate, count, checks = self.gate, 1 if is_slow else _SPOT_CHECKS, self._within(scope, self.checks)
        samples = tuple(check for check in checks if check.kind == "sample")[:count]
        by_size = sorted(checks, key=lambda check: check.path.stat().st_size)
        shaped = [check for check in by_size if check.kind == "shape"]
        padded = [check for check in by_size if check.padding == "right"]
        probes = (*shaped[:count], *padded[:1])
        if lossy_twin is None:
            fault = self._sift(worker, samples + probes, scope).fault
            return fault.text if fault else None
        for some in filter(None, (samples, probes)):
            snr_db, twin_db = (
                each.call(on_artifact.rough_snr_db, self._entry, some, gate) for each in (worker, lossy_twin)
            )
            if not snr_db >= min(gate.min_snr, twin_db - _LUCK_DB):
                return f"it has {snr_db:.1f} dB SNR where it has {twin_db:.1f} with them"
        return None

    def measure_near_the_limit(self, worker: Executor, domain: Domain) -> None:
        """The source's noise, wherever this exact artifact leaves little room for another CPU's rounding."""
        checks = self._within(Scope(domain=domain), (*self.checks, *self.reference.large_integers))
        task, scales = on_artifact.find_noisy, self.reference.scales
        for probe in worker.limited(self.time_limit).call(task, self._entry, checks, scales):
            self.excuses.noise(probe, thorough=True)

    def knows_rows_of(self, key: str) -> bool:
        return key in self._mixing

    def mixes_rows(self, worker: Executor, key: str) -> bool:
        """Whether the artifact with this `key` lets rows affect each other, which the source keeps apart."""
        self._run.run_holdout()
        if key not in self._mixing:
            rows = self.reference.shared.rows
            self._mixing[key] = rows is not None and worker.call(on_artifact.mixes_rows, self._entry, rows)
        return self._mixing[key]

    def _measure_noise(self, probe: Probe, thorough: bool, target: Path) -> None:
        run = self._run
        run.source.call(on_source.noise, run.folder, self._entry, self.reference.scales, probe, thorough, target)

    def noting_sizes(self, verdict: Verdict, candidate: str, sizes: SizeRanges) -> Verdict:
        if not sizes:
            return verdict
        ranges = ", ".join(f"{axis} {low}..{high}" for axis, (low, _, high) in sizes.items())
        note = f"{candidate} takes only {ranges} in {self.reference.name}, and refuses other sizes."
        if left_out := len(self.checks) - len(self._within(Scope(sizes), self.checks)):
            note += f" {left_out} of {len(self.checks)} checks lie outside, and ran only on its parent graph."
        return dataclasses.replace(verdict, warnings=(*verdict.warnings, note))

    def _within(self, scope: Scope, checks: Sequence[Probe]) -> tuple[Probe, ...]:
        signature, sizes = self.reference.signature, scope.sizes
        too_large = set(self.checks) - set(self.emulated_checks()) if scope.is_emulated else set()
        taken = (check for check in checks if check not in too_large and self.extents.holds(scope.domain, check))
        return tuple(c for c in taken if not (sizes and outside(read_case(c.path).inputs, signature, sizes)))

    def samples_within(self, sizes: SizeRanges) -> tuple[Probe, ...]:
        return self._within(Scope(sizes), [check for check in self.checks if check.kind == "sample"])

    def emulated_checks(self) -> tuple[Probe, ...]:
        """The largest probes would take most of the time. They look for faults of the export, which show here too."""
        if self._run.request.thorough or self.reference.check_work < _CHEAP_TO_EMULATE:
            return self.checks
        sizes = {check: count_elements(read_case(check.path).inputs) for check in self.checks}
        largest = max((size for check, size in sizes.items() if check.kind == "sample"), default=math.inf)
        return tuple(check for check, size in sizes.items() if size <= EMULATED_SIZE * largest)

    def metrics(self, outputs: Path | None) -> tuple[TaskMetric, ...]:
        """The task metrics of the hold-out's outputs in this folder, or with None of the source's own."""
        self._run.run_holdout()
        run = self._run
        return run.source.call(
            on_source.score, run.folder, self._entry, self.reference.shared, outputs, run.task.record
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
        """Every check that the artifact misses, where the gate itself stops at the first. No more noise is measured."""
        found, pending, task = dict[Probe, Mismatch](), self.checks, on_artifact.check_exact
        while pending:
            ran = worker.call(task, self._entry, pending, self.gate, self.reference.scales, None, self.excuses.measured)
            found, pending = found | {each.probe: each for each in ran.mismatches}, ran.rest
        return found

    def locate(self, artifact: Artifact, probe: Probe, tolerance: float) -> str:
        name, signature = self.reference.name, self.reference.signature
        return self._run.source.call(
            on_source.locate, self._run.folder, name, artifact, signature, probe.path, tolerance
        )


def _undecided(excused: Sequence[Mismatch], checks: Sequence[Probe]) -> str | None:
    """A reason to reject, if the source's instability leaves nothing of some output to compare on ordinary inputs."""
    ordinary = {check for check in checks if check.kind in ("sample", "shape")}
    for output in dict.fromkeys(each.output for each in excused):
        blind = {each.probe for each in excused if each.output == output and each.share == 1 and not each.is_small}
        if 2 * len(blind & ordinary) > len(ordinary):
            return (
                f'output "{output}" differs on most inputs, and so does the source\'s own when its rounding or the '
                "order of its ties is disturbed, so nothing can be verified.\n"
                "  Break the ties in the model, as with a stable sort, or give samples that have none."
            )
    return None
