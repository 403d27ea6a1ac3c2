"""Time two things side by side, so that the machine's drift falls on both alike."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, dataclass
from typing import TypeAlias

from modelport.runtime.core.status import Objective
from modelport.runtime.core.tensors import Tensors

TimedCall: TypeAlias = Callable[[Tensors], object]

_ROUND_SECONDS = 0.15
_MIN_ROUNDS = 3
_LEAST_LEAD = 1.08


@dataclass(frozen=True)
class Timing:
    """`latency` is one call's seconds; `interval`, the seconds between answers when calls overlap.

    Where a call is a whole generation, `first_share` of it has passed when the first token is there.
    """

    latency: float
    interval: float
    first_share: float = 0.0

    def measure(self, objective: Objective) -> float:
        """The seconds that count for it."""
        return self.interval if objective == "throughput" else self.latency


def warm_up(call: TimedCall, cases: Sequence[Tensors]) -> None:
    """Runtimes compile for each shape that they meet, and TorchScript optimizes at the third call."""
    started = time.perf_counter()
    for passes in range(1, 4):
        for inputs in cases:
            call(inputs)
        if time.perf_counter() - started > (0.2 if passes * len(cases) >= 3 else 0.5):
            break


def time_round(call: TimedCall, cases: Sequence[Tensors], seconds: float, streams: int = 1) -> Timing:
    """Go through `cases` at least once, and until `seconds` are over, on each of `streams` threads."""

    def passes(_: int) -> list[float]:
        durations: list[float] = []
        while not durations or time.perf_counter() < deadline:
            started = time.perf_counter()
            for inputs in cases:
                call(inputs)
            durations.append((time.perf_counter() - started) / len(cases))
        return durations

    deadline = time.perf_counter() + seconds
    if streams == 1:
        latency = statistics.median(passes(0))
        return Timing(latency, latency)
    with ThreadPoolExecutor(streams) as pool:
        each = list(pool.map(passes, range(streams)))
    return Timing(statistics.median(d for one in each for d in one), 1 / sum(1 / statistics.mean(one) for one in each))


def wait_until_idle() -> None:
    """A runtime's threads spin for a while after a call, and would slow whichever rival is timed next."""
    for _ in range(60):
        used = time.process_time()
        time.sleep(0.005)
        if time.process_time() - used < 0.001:
            return


def interleave(
    contenders: Sequence[Callable[[float], Timing]], seconds: float, least: int = _MIN_ROUNDS, clear: float = math.inf
) -> list[list[Timing]]:
    """Each contender's rounds. A contender runs one round of about the length that it is given.

    It ends early once one of the first two has taken over `clear` times as long as the other in every round.
    That is for two rounds. Each further one halves the lead that it takes.
    """
    rounds: list[list[Timing]] = [[] for _ in contenders]
    length = min(_ROUND_SECONDS, seconds / (2 * _MIN_ROUNDS * len(contenders)))
    deadline = time.perf_counter() + seconds
    while len(rounds[0]) < least or time.perf_counter() < deadline:
        order = range(len(contenders))
        for index in reversed(order) if len(rounds[0]) % 2 else order:
            rounds[index].append(contenders[index](length))
        if len(rounds[0]) > 1 and rounds[1:] and _is_clear(rounds[0], rounds[1], clear):
            break
    return rounds


def _is_clear(first: Sequence[Timing], second: Sequence[Timing], factor: float) -> bool:
    ratios = [ours.interval / theirs.interval for ours, theirs in zip(first, second, strict=True)]
    factor = max(_LEAST_LEAD, 1 + (factor - 1) / 2 ** (len(ratios) - 2))
    return min(ratios) > factor or max(ratios) < 1 / factor


def typical(rounds: Sequence[Timing]) -> Timing:
    return Timing(*map(statistics.median, zip(*map(astuple, rounds), strict=True)))


def relative(rounds: Sequence[Timing], rival: Sequence[Timing], anchor: Timing) -> Timing:
    """What `rounds` would have been when `rival` measured `anchor`, from the ratios of neighbouring rounds.

    Other work on the machine only ever adds time, so the quicker half of the pairs decides.
    """
    pairs = sorted(zip(rounds, rival, strict=True), key=lambda pair: pair[0].interval * pair[1].interval)
    pairs = pairs[: (len(pairs) + 1) // 2]
    ratio = typical([Timing(ours.latency / theirs.latency, ours.interval / theirs.interval) for ours, theirs in pairs])
    return Timing(anchor.latency * ratio.latency, anchor.interval * ratio.interval, typical(rounds).first_share)
