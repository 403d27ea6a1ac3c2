"""The gates' tasks for a worker that has an artifact open."""

from pathlib import Path

from modelport.build.reference.probes import Probe
from modelport.build.verify import gates, lossy
from modelport.build.verify.gates import Comparison, Mismatch
from modelport.build.verify.golden_noise import is_noisy
from modelport.build.verify.lossy import LossyChecks
from modelport.build.workers.artifact_tasks import call_of, opened
from modelport.runtime.core import row_mixing
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.row_mixing import IndependentRows
from modelport.runtime.core.tensors import Tensors, read_case


def read_noise(files: tuple[tuple[Path, Path], ...]) -> dict[Path, Tensors]:
    return {probe: read_case(path).outputs for probe, path in files}


def rough_snr_db(entry: str, samples: tuple[Probe, ...], gate: Gate) -> float:
    return lossy.rough_snr_db(call_of(entry), samples, gate)


def find_gross_fault(entry: str, probes: tuple[Probe, ...], gate: Gate) -> str | None:
    return lossy.find_gross_fault(call_of(entry), probes, gate)


def gross_misses(entry: str, probes: tuple[Probe, ...], samples: tuple[Probe, ...], gate: Gate) -> tuple[Mismatch, ...]:
    return lossy.gross_misses(call_of(entry), probes, samples, gate)


def find_noisy(entry: str, probes: tuple[Probe, ...], scales: Path) -> tuple[Probe, ...]:
    usual, answered = read_scales(scales), gates.answers(call_of(entry), probes, [])
    return tuple(probe for probe, case, outputs in answered if is_noisy(case.outputs, outputs, usual))


def check_exact(
    entry: str,
    probes: tuple[Probe, ...],
    gate: Gate,
    scales: Path,
    keep: Path | None,
    noise: tuple[tuple[Path, Path], ...] = (),
) -> Comparison:
    return gates.check_exact(call_of(entry), probes, gate, read_scales(scales), read_noise(noise), keep)


def repeats_draws(entry: str, probes: tuple[Probe, ...]) -> bool:
    return gates.repeats_draws(*opened(entry), probes)


def check_lossy(entry: str, checks: LossyChecks, gate: Gate, keep: Path) -> Comparison:
    return lossy.check_lossy(call_of(entry), checks, gate, keep)


def mixes_rows(entry: str, independent: IndependentRows) -> bool:
    return row_mixing.mixes_rows(call_of(entry), independent)
