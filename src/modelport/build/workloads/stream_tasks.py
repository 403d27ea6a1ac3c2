"""The workers' tasks for a streaming entry."""

from pathlib import Path

from modelport.build.core.fidelity import Meaning
from modelport.build.reference.probes import Probe
from modelport.build.reference.streams import Streams
from modelport.build.verify import drift
from modelport.build.verify.drift import Drift
from modelport.build.verify.on_artifact import read_noise
from modelport.build.verify.stability import measure_drift
from modelport.build.workers.artifact_tasks import call_of
from modelport.build.workers.source_tasks import source_of
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, write_case


def check_streams(
    entry: str,
    streams: Streams,
    gate: Gate,
    scales: Path | None,
    meanings: dict[str, Meaning],
    noise: tuple[tuple[Path, Path], ...],
) -> Drift:
    usual = read_scales(scales) if scales else None
    return drift.check_streams(call_of(entry), entry, streams, gate, usual, meanings, read_noise(noise))


def stream_noise(
    folder: Path, entry: str, scales: Path, streams: Streams, first_chunk: Probe, thorough: bool, target: Path
) -> None:
    """How far the source drifts from itself over that stream."""
    chunks = next(each for each in streams.recordings if each[0] == first_chunk.path)
    disturbances = source_of(folder).entries[entry].disturbances(thorough)
    noise = measure_drift(disturbances, lambda call: drift.replay(call, chunks, streams.pairs), read_scales(scales))
    write_case(target, Case({}, noise))
