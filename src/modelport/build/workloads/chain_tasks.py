"""The source worker's tasks for checks that span many calls: parts chained, and streams."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from modelport.build.core.request import Artifact
from modelport.build.reference.initial_state import is_placeholder
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference, Reference
from modelport.build.reference.streams import Streams
from modelport.build.verify import drift, gates, lossy
from modelport.build.verify.gates import Comparison
from modelport.build.verify.stability import measure_drift, measure_noise
from modelport.build.workers.source_tasks import source_of
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.state import fit_state
from modelport.runtime.core.tensors import Case, Tensors, read_case, write_case
from modelport.runtime.engines.runner import open_runner


def check_exact_chain(
    folder: Path,
    reference: Reference,
    artifact: Artifact,
    threads: int,
    probes: tuple[Probe, ...],
    gate: Gate,
    scales: Path,
) -> Comparison:
    run = _chained(folder, reference, artifact, threads)
    return gates.check_exact(run, probes, gate, read_scales(scales), keep=folder)


def check_lossy_chain(folder: Path, reference: Reference, artifact: Artifact, threads: int, gate: Gate) -> Comparison:
    return lossy.check_calls(_chained(folder, reference, artifact, threads), reference.chain, gate)


def _chained(folder: Path, reference: Reference, artifact: Artifact, threads: int) -> gates.Call:
    whole = source_of(folder).whole
    assert whole is not None
    parts = {
        each.name: _as_part(artifact, each, threads) for each in reference.entries if each.name in reference.chained
    }
    return lambda inputs: whole.run_with(inputs, parts)


def _as_part(artifact: Artifact, part: EntryReference, threads: int) -> Callable[[Tensors], Tensors]:
    signature = part.signature
    runner = open_runner(artifact, part.name, signature, threads)
    initial = read_case(part.streams.initial).inputs if part.streams else {}

    def call(given: Tensors) -> Tensors:
        inputs = {n: array for n, array in given.items() if n not in initial or not is_placeholder(array, initial[n])}
        return gates.call(runner, signature, fit_state(initial, signature, inputs) | inputs)

    return call


def chain_noise(folder: Path, scales: Path, probe: Probe, thorough: bool, target: Path) -> None:
    whole = source_of(folder).whole
    assert whole is not None
    write_case(target, Case({}, measure_noise(whole.entry, read_case(probe.path), read_scales(scales), True, thorough)))


def stream_noise(
    folder: Path, entry: str, scales: Path, streams: Streams, first_chunk: Probe, thorough: bool, target: Path
) -> None:
    """How far the source drifts from itself over that stream."""
    chunks = next(each for each in streams.recordings if each[0] == first_chunk.path)
    disturbances = source_of(folder).entries[entry].disturbances(thorough)
    noise = measure_drift(disturbances, lambda call: drift.replay(call, chunks, streams.pairs), read_scales(scales))
    write_case(target, Case({}, noise))
