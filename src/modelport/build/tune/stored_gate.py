"""Hold an artifact to the gate that `--embed-holdout` stored in its bundle, where there is no source."""

import dataclasses
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modelport.build.core.report import TaskMetric
from modelport.build.encoders.encoder import Encoder
from modelport.build.reference.probes import Probe
from modelport.build.verify import gates, metrics
from modelport.build.verify.excuses import Excuses
from modelport.build.verify.gates import Comparison
from modelport.build.verify.lossy import LossyChecks, check_lossy, find_gross_fault, gross_checks, lossy_verdict
from modelport.build.verify.sequence import Trial, judge
from modelport.build.verify.stability import within_own_tolerance
from modelport.build.verify.stored import StoredEntry
from modelport.build.verify.verdict import PASSED, Verdict
from modelport.build.workers.artifact_tasks import call_of, keeps_kv_cache
from modelport.build.workloads.stream import DriftCheck
from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest
from modelport.runtime.core.channels import read_scales, write_scales
from modelport.runtime.core.domain import domain_of
from modelport.runtime.core.size_ranges import outside
from modelport.runtime.core.tensors import Case, read_case, write_case
from modelport.runtime.engines.runner import SKIPPED_PADDING
from modelport.runtime.rpc.worker import InProcess

_OTHER_ROUNDING_DB = 3.0  # Twice the noise.


class StoredCheck:
    """One entry of one artifact. `notes` say what could not be checked as it was in the build."""

    def __init__(self, stored: StoredEntry, manifest: Manifest, record: ArtifactRecord, folder: Path) -> None:
        self._stored, self._manifest, self._record, self._folder = stored, manifest, record, folder
        self.signature, self.gate = manifest.entries[stored.name].signature, manifest.gate
        self._sizes = record.options.get("profile", {}).get(stored.name)
        self._domain = domain_of(record.options, stored.name)
        self._noise = {each.path: each.read() for each in stored.noise}
        self._scales = stored.scales or folder / "scales.npz"
        if stored.scales is None:
            write_scales(self._scales, {name: (np.array(largest),) for name, largest in stored.usual.items()})
        self.checks = self._within(stored.checks)
        self.notes: list[str] = []

    def problem(self) -> str | None:
        """The entry is open in this process."""
        stored, over_calls = self._stored, []
        if stored.streams:
            excuses = Excuses(self.gate, {}, self._write_noise, self._folder)
            meanings, has_holdout = (stored.lossy.meanings, bool(stored.lossy.holdout)) if stored.lossy else ({}, False)
            over_calls.append(DriftCheck(stored.streams, self.gate, self._scales, meanings, has_holdout, excuses))
        trial = Trial(stored.name, InProcess(), self._record.precision, has_kv_cache=keeps_kv_cache(stored.name))
        verdict = judge(self, trial, over_calls)
        return None if verdict.status in PASSED else verdict.reason

    def _write_noise(self, probe: Probe, thorough: bool, target: Path) -> None:
        write_case(target, Case({}, self._noise.get(probe.path, {})))

    def exact(self, trial: Trial) -> Verdict:
        noise, checks = self._noise, (*self.checks, *self.checks[:2])
        if self.gate.has_own_tolerance:
            noise = {path: within_own_tolerance(each) for path, each in noise.items()}
        found = gates.check_exact(call_of(trial.entry), checks, self.gate, read_scales(self._scales), noise)
        return _verdict(next((each.text for each in found.mismatches), None))

    def lossy(self, trial: Trial) -> Verdict:
        if self._stored.lossy is None:
            return _verdict(find_gross_fault(call_of(trial.entry), gross_checks(self.checks), self.gate))
        return _verdict(self._on_holdout(self._stored.lossy))

    def with_empty_axes(self, trial: Trial, verdict: Verdict) -> Verdict:
        """None is stored."""
        return verdict

    def _takes(self, path: Path) -> bool:
        if not (self._sizes or self._domain.is_narrowed):
            return True
        inputs = read_case(path).inputs
        is_outside = self._sizes and outside(inputs, self.signature, self._sizes)
        return not is_outside and self._domain.holds(inputs, self.signature)

    def _within(self, probes: Sequence[Probe]) -> tuple[Probe, ...]:
        """Up to format 4, an artifact that skipped padding gave zeros there, and was not judged on them."""
        skips_padding = self._stored.name in self._record.options.get(SKIPPED_PADDING, {})
        return tuple(
            each for each in probes if self._takes(each.path) and not (skips_padding and each.padding == "right")
        )

    def _on_holdout(self, checks: LossyChecks) -> str | None:
        stretches = (
            dataclasses.replace(each, paths=tuple(filter(self._takes, each.paths))) for each in checks.stretches
        )
        checks = dataclasses.replace(checks, probes=self._within(checks.probes), stretches=tuple(stretches))
        with tempfile.TemporaryDirectory() as outputs:
            found = check_lossy(call_of(self._stored.name), checks, self.gate, Path(outputs))
            if found.mismatches or not checks.holdout:
                return next((each.text for each in found.mismatches), None)
            measured = self._metrics(checks, Path(outputs))
        is_reported = any(each.name == self._stored.metric for each in measured)
        if not is_reported and self._stored.metric and self.gate.max_drop is not None:
            return self._without_metric(found)
        verdict = lossy_verdict(found, measured, self.gate, None)
        return verdict.reason if verdict.status == "rejected" else None

    def _metrics(self, checks: LossyChecks, outputs: Path) -> list[TaskMetric]:
        """Without those that take the user's code, or a processor."""
        paths = [probe.path for probe in checks.holdout]
        labels = [np.array(classes) if classes else None for classes in self._stored.classes]
        first = read_case(paths[0]).outputs
        scorers = metrics.choose_scorers(first, labels, checks.meanings, Encoder(), None, self._manifest.task)
        scorers = [each for each in scorers if each.name == self._stored.metric or each.is_agreement]
        return [metrics.measure_files(each, paths, [outputs / path.name for path in paths], labels) for each in scorers]

    def _without_metric(self, found: Comparison) -> str | None:
        built = self._stored.snr_db.get(self._record.name, self.gate.min_snr)
        self.notes.append(
            f"{self._stored.metric} cannot be computed without the source, so lossy artifacts had to come within "
            f"{_OTHER_ROUNDING_DB:g} dB of the SNR that they had in the build."
        )
        for output in found.fidelity:
            if output.snr_db is not None and output.snr_db < built - _OTHER_ROUNDING_DB:
                return f'output "{output.name}" has {output.snr_db:.1f} dB SNR, where it had {built:.1f} in the build'
        return next((each.text for each in found.shortfalls if each.overrides_metric), None)


def _verdict(reason: str | None) -> Verdict:
    return Verdict("rejected" if reason else "verified", reason)
