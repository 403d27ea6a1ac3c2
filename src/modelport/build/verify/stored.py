"""The gate as `--embed-holdout` stores it in a bundle, and holding an artifact to it where there is no source.

These records, and those in them, are part of the bundle's format: a new field needs a default.
"""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from modelport.build.core.report import TaskMetric
from modelport.build.encoders.encoder import Encoder
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import Passage
from modelport.build.reference.streams import Streams
from modelport.build.system.records import RECORD_NAME, load_record, with_paths
from modelport.build.verify import drift, gates, lossy, metrics
from modelport.build.verify.gates import Comparison
from modelport.build.verify.generation import check_exact_generation, check_lossy_generation
from modelport.build.verify.lossy import LossyChecks
from modelport.build.verify.stability import within_own_tolerance
from modelport.runtime.bundle.manifest import RESTORE, ArtifactRecord, Manifest, check_files
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.channels import Scales, read_scales
from modelport.runtime.core.domain import domain_of
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.size_ranges import outside
from modelport.runtime.core.tensors import Tensors, read_case
from modelport.runtime.core.tolerance import NOISE_FACTOR
from modelport.runtime.engines.runner import SKIPPED_PADDING, Runner, cache_of
from modelport.runtime.generation.generator import TokenGenerator

_OTHER_ROUNDING_DB = 3.0  # Twice the noise.


@dataclass(frozen=True)
class Noise:
    """As it was stored up to format 4: the largest rounding error in each output, and those that hang on a tie."""

    errors: dict[str, float] = field(default_factory=dict)
    tied: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownNoise:
    """The source's on the check at `path`. `file` is a Case whose outputs are how far each value may lie off."""

    path: Path
    noise: Noise = field(default_factory=Noise)
    file: Path | None = None

    def read(self) -> Tensors:
        if self.file:
            return read_case(self.file).outputs
        errors = {name: np.array(NOISE_FACTOR * error) for name, error in self.noise.errors.items()}
        return errors | {name: np.array(np.inf) for name in self.noise.tied}


@dataclass(frozen=True)
class StoredEntry:
    """`checks` are the exact gate's. `classes` are the hold-out's labels, and `metric` names what the build scored.

    `snr_db` is what each lossy artifact had on the hold-out. `timing` are inputs, and `calls` their weight.
    `usual` is each output's largest value on the samples, and the file `scales` has its channels' too.
    """

    name: str
    checks: tuple[Probe, ...]
    usual: dict[str, float]
    noise: tuple[KnownNoise, ...]
    timing: tuple[Path, ...]
    calls: float
    streams: Streams | None = None
    lossy: LossyChecks | None = None
    classes: tuple[tuple[int, ...], ...] = ()
    metric: str | None = None
    snr_db: dict[str, float] = field(default_factory=dict)
    scales: Path | None = None


@dataclass(frozen=True)
class StoredGate:
    """For a model that generates, `passages` are the exact gate's, `held` the lossy gate's, and `typical` is timed."""

    entries: tuple[StoredEntry, ...]
    passages: tuple[Passage, ...] = ()
    held: tuple[Passage, ...] = ()
    typical: Path | None = None
    is_chained: bool = False


def read_stored_gate(bundle: Bundle) -> StoredGate | None:
    manifest = bundle.manifest
    if manifest.holdout is None:
        return None
    listed = {bundle.folder / name for name in manifest.files}

    def in_bundle(path: Path) -> Path:
        if path not in listed:
            raise ValueError(f"{path} is not among the bundle's files")
        return path

    check_files(bundle.folder, manifest, [f"{manifest.holdout}/{RECORD_NAME}"])
    try:
        stored = with_paths(load_record(bundle.folder / manifest.holdout, StoredGate), in_bundle)
    except (OSError, ValueError):
        stored = None
    if stored is None or [entry.name for entry in stored.entries] != list(manifest.entries):
        raise InputError(f"{manifest.holdout}/{RECORD_NAME} in {bundle.path} is damaged. {RESTORE}")
    return stored


class StoredCheck:
    """One entry of one artifact. `notes` say what could not be checked as it was in the build."""

    def __init__(self, stored: StoredEntry, runner: Runner, manifest: Manifest, record: ArtifactRecord) -> None:
        self._stored, self._runner, self._manifest, self._record = stored, runner, manifest, record
        self._signature, self._gate = manifest.entries[stored.name].signature, manifest.gate
        self._sizes = record.options.get("profile", {}).get(stored.name)
        self._domain = domain_of(record.options, stored.name)
        self._call = functools.partial(gates.call, runner, self._signature)
        self._noise = {each.path: each.read() for each in stored.noise}
        if self._gate.has_own_tolerance:
            self._noise = {path: within_own_tolerance(noise) for path, noise in self._noise.items()}
        whole: Scales = {name: (np.array(largest),) for name, largest in stored.usual.items()}
        self._usual = read_scales(stored.scales) if stored.scales else whole
        self.notes: list[str] = []

    def problem(self) -> str | None:
        stored, checks = self._stored, self._within(self._stored.checks)
        if self._record.precision == "fp32":
            found = gates.check_exact(self._call, (*checks, *checks[:2]), self._gate, self._usual, self._noise)
            return next((each.text for each in found.mismatches), None) or self._over_streams(exact=True)
        if cache_of(self._runner) or stored.lossy is None:
            return lossy.find_gross_fault(self._call, lossy.gross_checks(checks), self._gate)
        return self._on_holdout(stored.lossy) or self._over_streams(exact=False)

    def _takes(self, path: Path) -> bool:
        if not (self._sizes or self._domain.is_narrowed):
            return True
        inputs = read_case(path).inputs
        is_outside = self._sizes and outside(inputs, self._signature, self._sizes)
        return not is_outside and self._domain.holds(inputs, self._signature)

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
            found = lossy.check_lossy(self._call, checks, self._gate, Path(outputs))
            if found.mismatches or not checks.holdout:
                return next((each.text for each in found.mismatches), None)
            measured = self._metrics(checks, Path(outputs))
        is_reported = any(each.name == self._stored.metric for each in measured)
        if not is_reported and self._stored.metric and self._gate.max_drop is not None:
            return self._without_metric(found)
        verdict = lossy.lossy_verdict(found, measured, self._gate, None)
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
        built = self._stored.snr_db.get(self._record.name, self._gate.min_snr)
        self.notes.append(
            f"{self._stored.metric} cannot be computed without the source, so lossy artifacts had to come within "
            f"{_OTHER_ROUNDING_DB:g} dB of the SNR that they had in the build."
        )
        for output in found.fidelity:
            if output.snr_db is not None and output.snr_db < built - _OTHER_ROUNDING_DB:
                return f'output "{output.name}" has {output.snr_db:.1f} dB SNR, where it had {built:.1f} in the build'
        return next((each.text for each in found.shortfalls if each.overrides_metric), None)

    def _over_streams(self, exact: bool) -> str | None:
        stored = self._stored
        if stored.streams is None:
            return None
        usual, meanings = (self._usual, {}) if exact or not stored.lossy else (None, stored.lossy.meanings)
        found = drift.check_streams(self._call, stored.name, stored.streams, self._gate, usual, meanings, self._noise)
        if found.info and not exact:
            has_samples = stored.lossy is not None and bool(stored.lossy.holdout)
            return lossy.reason_over_calls(found.shortfall, found.info.end_snr_db, self._gate, has_samples)
        return next((each.text for each in found.mismatches), None)


def problem_in_generation(stored: StoredGate, generator: TokenGenerator, precision: str, gate: Gate) -> str | None:
    if precision == "fp32":
        verdict = check_exact_generation(generator, stored.passages, gate)
    else:
        checks = stored.passages if generator.continues_prompt else ()
        verdict = check_lossy_generation(generator, checks, stored.held, gate, gate.kl_limit(precision))
    return verdict.reason if verdict.status == "rejected" else None
