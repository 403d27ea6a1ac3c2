"""Run an artifact over whole streams, feeding on its own state, and measure how far it drifts from the source."""

import dataclasses
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.build.core.fidelity import Meaning
from modelport.build.core.report import StreamInfo
from modelport.build.reference.outputs.statistics import make_statistics
from modelport.build.reference.probes import Probe
from modelport.build.reference.streams import Streams
from modelport.build.verify.gates import Mismatch, differing, raising
from modelport.build.verify.tally import Fidelity
from modelport.runtime.core.channels import Scales
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.state import next_state
from modelport.runtime.core.tensors import Case, Tensors, read_case
from modelport.runtime.core.tolerance import compare_exactly, compare_form

_SPREAD = 100


@dataclass(frozen=True)
class Drift:
    """`mismatches` has each output's worst miss in each stream. `shortfall` is against the lossy gate."""

    mismatches: tuple[Mismatch, ...] = ()
    info: StreamInfo | None = None
    shortfall: str | None = None


def replay(
    call: Callable[[Tensors], Tensors], chunks: Sequence[Path], pairs: dict[str, str]
) -> Iterator[tuple[Case, Tensors, float]]:
    """Each chunk with the source's outputs, what `call` gave, and the seconds that it took."""
    inputs: Tensors = {}
    for case in map(read_case, chunks):
        inputs = inputs | case.inputs
        started = time.perf_counter()
        outputs = call(inputs)
        yield Case(inputs, case.outputs), outputs, time.perf_counter() - started
        inputs = inputs | next_state(pairs, outputs)


def check_streams(
    call: Callable[[Tensors], Tensors],
    entry: str,
    streams: Streams,
    gate: Gate,
    usual: Scales | None,
    meanings: dict[str, Meaning],
    noise: Mapping[Path, Tensors] = {},
) -> Drift:
    """With the `usual` scales, every chunk is held to the exact gate. `noise` is by each stream's first chunk."""
    longest = max(streams.recordings, key=len)
    quarter = max(1, len(longest) // 4)
    statistics = make_statistics(_spread_of(streams), {name: _for_chunks(each) for name, each in meanings.items()})
    whole, start, end = (Fidelity(gate, statistics) for _ in range(3))
    durations: list[float] = []
    mismatches: list[Mismatch] = []
    for chunks in streams.recordings:
        worst: dict[str, Mismatch] = {}
        number = 0
        try:
            for case, outputs, seconds in replay(call, chunks, streams.pairs):
                durations.append(seconds)
                for miss in _misses(case, outputs, _probe(chunks, number), gate, usual, noise.get(chunks[0], {})):
                    if miss.error is None:
                        return Drift((miss,))
                    worst[miss.output] = max(worst.get(miss.output, miss), miss, key=lambda each: each.error or 0)
                ends = [start] * (number < quarter) + [end] * (number >= len(chunks) - quarter)
                for fidelity in (whole, *(ends if chunks is longest else ())):
                    fidelity.add(case, outputs, _probe(chunks, number).label)
                number += 1
        except Exception as error:
            return Drift((raising(_probe(chunks, number), error),))
        mismatches += worst.values()
    p50, p99 = (1000 * float(each) for each in np.percentile(durations, (50, 99)))
    error_seen = max((output.max_error or 0.0 for output in whole.outputs()), default=0.0)
    factor = float(np.mean(durations)) / streams.chunk_seconds if streams.chunk_seconds else None
    info = StreamInfo(entry, len(durations), len(longest), error_seen, start.snr_db(), end.snr_db(), p50, p99, factor)
    shortfall = whole.shortfall()
    if not shortfall and end.snr_db() < gate.min_snr:
        shortfall = f"it drifts from {start.snr_db():.1f} to {end.snr_db():.1f} dB SNR, under the gate"
    return Drift(tuple(mismatches), info, shortfall and f"over {len(durations)} chunks on its own state, {shortfall}")


def _spread_of(streams: Streams) -> Iterator[Case]:
    """Chunks from all over the streams, each with the inputs that it had from the start."""
    for chunks in streams.recordings:
        first = read_case(chunks[0]).inputs
        for case in map(read_case, chunks[:: 1 + streams.chunks // _SPREAD]):
            yield Case(first | case.inputs, case.outputs)


def _for_chunks(meaning: Meaning) -> Meaning:
    """A stream's chunks follow on from each other and come round again, so to rank them would be to rank ties."""
    decisions = tuple(each for each in meaning.decisions if each not in ("order", "neighbours"))
    return dataclasses.replace(meaning, decisions=decisions)


def _probe(chunks: Sequence[Path], number: int) -> Probe:
    return Probe(chunks[0], f"chunk {number + 1} of {len(chunks)}, on its own state", "value")


def _misses(
    case: Case, outputs: Tensors, probe: Probe, gate: Gate, usual: Scales | None, noise: Tensors
) -> Iterator[Mismatch]:
    for name, expected in case.outputs.items():
        if usual is None:
            difference = compare_form(expected, outputs[name])
        else:
            # The stream is one long output, so a chunk that happens to lie near zero has the scale of the rest.
            difference = compare_exactly(expected, outputs[name], gate, usual.get(name, ()), noise.get(name), quiet=1)
        if difference:
            yield differing(probe, name, difference)
