"""The tasks that time whatever a worker holds: an artifact, or the source model."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.build.system.timing import TimedCall, Timing, time_round, wait_until_idle, warm_up
from modelport.runtime.core.tensors import Tensors, read_case


@dataclass(frozen=True)
class _Loaded:
    call: TimedCall
    cases: list[Tensors]
    streams: int
    calls: float
    first_shares: list[float]


_LOADED: dict[Path, dict[str, _Loaded]] = {}


def load(
    folder: Path,
    entry: str,
    call: TimedCall,
    cases: Sequence[Path],
    streams: int = 1,
    calls: float = 1,
    first_shares: list[float] | None = None,
) -> None:
    """A call that generates adds its share before the first token to `first_shares`."""
    loaded = _Loaded(
        call, [read_case(path).inputs for path in cases], streams, calls, [] if first_shares is None else first_shares
    )
    warm_up(call, loaded.cases)
    wait_until_idle()
    _LOADED.setdefault(folder, {})[entry] = loaded


def unload(folder: Path) -> None:
    _LOADED.pop(folder, None)


def run_round(folder: Path, seconds: float) -> Timing:
    """The time of one run of the whole model: every entry's, as often as it is called."""
    entries = _LOADED[folder].values()
    for each in entries:
        each.first_shares.clear()
    timings = [time_round(each.call, each.cases, seconds / len(entries), each.streams) for each in entries]
    wait_until_idle()
    weighted = [(each.calls * t.latency, each.calls * t.interval) for each, t in zip(entries, timings, strict=True)]
    latency, interval = map(sum, zip(*weighted, strict=True))
    shares = [share for each in entries for share in each.first_shares]
    return Timing(latency, interval, statistics.median(shares or [0.0]))
