"""The tasks of the worker that times networks, each beside the reference networks."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort

from modelport.latency.builder import Builder, write_noise
from modelport.latency.graph import Sessions
from modelport.latency.kernel import RUN, Kernel
from modelport.latency.lowering import in_every_precision
from modelport.latency.networks import OWN_THEMES, random_network
from modelport.latency.reference import REFERENCE_BYTES, Pace, reference_networks, typical_pace
from modelport.latency.running import as_call, end_profiling
from modelport.runtime.engines.onnx.kernels import chosen_path, why_no_kernels

_WARM_RUNS, _PROFILED_RUNS = 2, 3
_LEAST_MS = 0.0002
_CHAIN = 100
_STEADY, _ENOUGH_TO_CHOOSE = 0.3, 20


@dataclass(frozen=True)
class Timed:
    """`ms` has each kernel's time. They add up to a call without the profiler, at this `pace`.

    `unrest` is how far the pace moved meanwhile.
    """

    theme: str
    kernels: list[Kernel]
    ms: list[float]
    pace: Pace
    unrest: float


class _Bench:
    """All sessions share one pool of threads. With one each, the threads that spin after a call would slow the next."""

    def __init__(self, folder: Path, threads: int, noise_bytes: int) -> None:
        ort.set_global_thread_pool_sizes(threads, 1)
        write_noise(folder, noise_bytes)
        self.folder, self.noise_bytes, self.sessions = (
            folder,
            noise_bytes,
            Sessions(None, own_threads=0 if why_no_kernels() else threads),
        )
        self._references = [as_call(self.sessions.open(model, folder)) for model in reference_networks()]
        self.pace()

    def pace(self) -> Pace:
        times = []
        for call in self._references:
            call()  # It takes its place in the caches back.
            started = time.perf_counter()
            call(), call()
            times.append(500 * (time.perf_counter() - started))
        return Pace(*times)

    def profile(
        self, model: onnx.ModelProto, paces: list[Pace]
    ) -> tuple[Callable[[], object], list[Kernel], list[float]]:
        """Adds to `paces` the one just before the first call."""
        options = self.sessions.options()
        options.enable_profiling, options.profile_file_prefix = True, str(self.folder / "profile")
        session, optimized = self.sessions.open_optimized(model, self.folder, options)
        call, times = as_call(session), defaultdict(list)
        paces.append(self.pace())
        try:
            for _ in range(_WARM_RUNS + _PROFILED_RUNS):
                call()
        finally:
            events = end_profiling(session)
        kernels = self.sessions.describe(optimized, events)
        for event in events:
            times[event.node].append(event.ms)
        if any(each.name not in times for each in kernels if each.kind != RUN):
            raise LookupError("the profiler names a kernel otherwise than the graph does")
        return call, kernels, [statistics.median(times[each.name][_WARM_RUNS:] or [0]) for each in kernels]

    def overheads(self) -> tuple[float, float]:
        """What a call costs by itself, and what the profiler adds to each kernel's time."""
        totals = []
        for length in (1, _CHAIN):
            net = Builder(0, np.inf, 0)
            x = net.input(4)
            for _ in range(length):
                x = net("Neg", x)
            call, _, ms = self.profile(net.model(), [])
            totals.append((typical_ms(call, 0.01), sum(ms)))
        return totals[0][0], max(0.0, (totals[1][1] - totals[1][0] + totals[0][0]) / _CHAIN)


_BENCH: list[_Bench] = []


def set_up(folder: Path, threads: int, noise_bytes: int = REFERENCE_BYTES) -> None:
    _BENCH.append(_Bench(folder, threads, noise_bytes))


def time_references(seconds: float) -> Pace:
    paces, deadline = list[Pace](), time.perf_counter() + seconds
    while not paces or time.perf_counter() < deadline:
        paces.append(_BENCH[0].pace())
    return typical_pace(paces)


def time_random(shares: dict[str, float], seed: int, seconds: float, work: float) -> list[Timed]:
    """Networks of these themes, each for its share of the time. The largest does `work` multiplications."""
    bench, spent, found = _BENCH[0], dict.fromkeys(shares, 0.0), list[Timed]()
    call_ms, profiler_ms = np.median([bench.overheads() for _ in range(5 if seconds > 5 else 1)], 0).tolist()
    random = np.random.default_rng(seed)
    while sum(spent.values()) < seconds:
        theme, started = min(spent, key=lambda name: spent[name] / shares[name]), time.perf_counter()
        size = work * 0.03 ** (random.random() ** 2)
        for model in _variants(theme, int(random.integers(1 << 40)), size):
            with contextlib.suppress(Exception):  # The runtime lacks one of its kernels, or does not tell its time.
                found.append(_time_one(theme, model, call_ms, profiler_ms))
        spent[theme] += time.perf_counter() - started
    return steady(found)


def _variants(theme: str, seed: int, work: float) -> Iterator[onnx.ModelProto]:
    """Lowering a network takes longer than timing it, so each is timed in several mixes."""
    bench = _BENCH[0]
    model = random_network(OWN_THEMES.get(theme, theme), seed, work, bench.noise_bytes)
    if theme not in OWN_THEMES:
        yield model
        return
    with contextlib.suppress(Exception):  # Some random networks hold what no exporter would write.
        yield from in_every_precision(model, bench.folder, chosen_path(), seed)


def _time_one(theme: str, model: onnx.ModelProto, call_ms: float, profiler_ms: float) -> Timed:
    bench, paces = _BENCH[0], list[Pace]()
    call, kernels, profiled = bench.profile(model, paces)
    call()
    total, after = typical_ms(call, 0.01), bench.pace()
    shown = np.maximum(np.array(profiled) - profiler_ms, _LEAST_MS)
    shown *= max(total - call_ms, total / 4) / shown.sum()
    ms = [call_ms if kernel.kind == RUN else float(each) for kernel, each in zip(kernels, shown, strict=True)]
    return Timed(theme, kernels, ms, typical_pace([*paces, after]), after.gap(paces[0]))


def steady(timed: list[Timed]) -> list[Timed]:
    """A network that was timed across a change of pace fits neither pace. At least half are kept, however restless."""
    if len(timed) < _ENOUGH_TO_CHOOSE:
        return timed
    most = max(_STEADY, statistics.median(each.unrest for each in timed))
    return [each for each in timed if each.unrest <= most]


def time_file(path: Path, weights: Path, seconds: float) -> list[tuple[float, Pace]]:
    """A model whose sizes are fixed: the milliseconds of each of several rounds, and the pace around them."""
    bench = _BENCH[0]
    return time_rounds(as_call(bench.sessions.open(onnx.load(path, load_external_data=False), weights)), seconds)


def time_rounds(call: Callable[[], object], seconds: float) -> list[tuple[float, Pace]]:
    call()
    rounds, before, deadline = list[tuple[float, Pace]](), _BENCH[0].pace(), time.perf_counter() + seconds
    while len(rounds) < 3 or time.perf_counter() < deadline:
        call()
        ms, after = typical_ms(call, 0.02), _BENCH[0].pace()
        rounds.append((ms, typical_pace([before, after])))
        before = after
    return rounds


def typical_ms(call: Callable[[], object], seconds: float) -> float:
    """The median of at least three calls."""
    durations, deadline = list[float](), time.perf_counter() + seconds
    while len(durations) < 3 or time.perf_counter() < deadline:
        started = time.perf_counter()
        call()
        durations.append(time.perf_counter() - started)
    return 1000 * statistics.median(durations)
