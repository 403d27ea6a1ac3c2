"""The tasks of workers that hold no source model: run a pass, or open one candidate and examine it."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, cast

import numpy as np

from modelport.build.core.fidelity import Meaning
from modelport.build.core.job import Built, Job
from modelport.build.core.request import Artifact
from modelport.build.core.table import Format, Step, records, resolve
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import IndependentRows
from modelport.build.reference.streams import Streams
from modelport.build.system import stopwatch
from modelport.build.verify import drift, gates, lossy, rows
from modelport.build.verify.drift import Drift
from modelport.build.verify.gates import Comparison, Mismatch
from modelport.build.verify.golden_noise import is_noisy
from modelport.build.verify.lossy import LossyChecks
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.size_ranges import cut_to
from modelport.runtime.core.tensors import Case, Tensors, read_case, write_case
from modelport.runtime.engines.runner import Runner, Settings, cache_of, find_runtime, open_runner
from modelport.runtime.rpc.memory import give_back_memory

_LARGE_INPUT = 1 << 18
_OPEN: dict[str, tuple[Runner, Signature]] = {}


def build(step: str, job: Job) -> Built:
    try:
        built: Built = records(Step)[step].load()(job)
    finally:
        give_back_memory()
    return built


def convolution_share(format: str, path: Path) -> float:
    return float(resolve(records(Format)[format].convolution_share)(path))


def time_operators(format: str, path: Path, case: Path, threads: int, options: dict[str, Any]) -> dict[str, float]:
    """Milliseconds in each type of operator for one call, slowest first."""
    settings = Settings(threads, options=options)
    times = resolve(records(Format)[format].operator_times)(path, read_case(case).inputs, settings)
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def gpu_library(runtime: str) -> str:
    return str(cast(Any, find_runtime(runtime)).gpu_library())


def open_entry(artifact: Artifact, entry: str, signature: Signature, threads: int) -> None:
    _OPEN.pop(entry, None)
    _OPEN[entry] = open_runner(artifact, entry, signature, threads), signature


def opened(entry: str) -> tuple[Runner, Signature]:
    return _OPEN[entry]


def keeps_cache(entry: str) -> bool:
    return cache_of(_OPEN[entry][0]) is not None


def close_all(folder: Path) -> None:
    """Make the worker fit for another candidate."""
    _OPEN.clear()
    stopwatch.unload(folder)
    give_back_memory()


def _call(entry: str) -> gates.Call:
    return functools.partial(gates.call, *_OPEN[entry])


def _read_noise(files: tuple[tuple[Path, Path], ...]) -> dict[Path, Tensors]:
    return {probe: read_case(path).outputs for probe, path in files}


def rough_snr_db(entry: str, samples: tuple[Probe, ...], gate: Gate) -> float:
    return lossy.rough_snr_db(_call(entry), samples, gate)


def find_gross_fault(entry: str, probes: tuple[Probe, ...], gate: Gate) -> str | None:
    return lossy.find_gross_fault(_call(entry), probes, gate)


def gross_misses(entry: str, probes: tuple[Probe, ...], samples: tuple[Probe, ...], gate: Gate) -> tuple[Mismatch, ...]:
    return lossy.gross_misses(_call(entry), probes, samples, gate)


def find_noisy(entry: str, probes: tuple[Probe, ...], scales: Path) -> tuple[Probe, ...]:
    usual, answered = read_scales(scales), gates.answers(_call(entry), probes, [])
    return tuple(probe for probe, case, outputs in answered if is_noisy(case.outputs, outputs, usual))


def check_exact(
    entry: str,
    probes: tuple[Probe, ...],
    gate: Gate,
    scales: Path,
    keep: Path | None,
    noise: tuple[tuple[Path, Path], ...] = (),
) -> Comparison:
    return gates.check_exact(_call(entry), probes, gate, read_scales(scales), _read_noise(noise), keep)


def repeats_draws(entry: str, probes: tuple[Probe, ...]) -> bool:
    return gates.repeats_draws(*_OPEN[entry], probes)


def check_lossy(entry: str, checks: LossyChecks, gate: Gate, keep: Path) -> Comparison:
    return lossy.check_lossy(_call(entry), checks, gate, keep)


def mixes_rows(entry: str, independent: IndependentRows) -> bool:
    return rows.mixes_rows(_call(entry), independent)


def check_streams(
    entry: str,
    streams: Streams,
    gate: Gate,
    scales: Path | None,
    meanings: dict[str, Meaning],
    noise: tuple[tuple[Path, Path], ...],
) -> Drift:
    usual = read_scales(scales) if scales else None
    return drift.check_streams(_call(entry), entry, streams, gate, usual, meanings, _read_noise(noise))


def load_for_timing(folder: Path, entry: str, cases: tuple[Path, ...], streams: int, calls: float) -> None:
    stopwatch.load(folder, entry, _OPEN[entry][0], cases, streams, calls)


def write_golden(entry: str, source: Path, target: Path, most: dict[str, int], is_thinned: bool = False) -> None:
    """The inputs are cut to the `most` that the artifact takes along each axis.

    If it `is_thinned`, large inputs end in zeros along their longest axis, which take no room in the file.
    """
    inputs = read_case(source).inputs
    for array in (each for each in inputs.values() if is_thinned and each.size > _LARGE_INPUT):
        np.moveaxis(array, int(np.argmax(array.shape)), 0)[max(array.shape) // 32 :] = 0
    if most:
        inputs = cut_to(inputs, _OPEN[entry][1], most)
    write_case(target, Case(inputs, gates.call(*_OPEN[entry], inputs)), compress=True)
