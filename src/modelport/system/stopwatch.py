"""The tasks that time whatever a worker holds: an artifact, or the source model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.core.tensors import Tensors, read_case
from modelport.system.timing import TimedCall, Timing, time_round, wait_until_idle, warm_up


@dataclass(frozen=True)
class _Loaded:
    call: TimedCall
    cases: list[Tensors]
    streams: int
    calls: float


_LOADED: dict[Path, dict[str, _Loaded]] = {}


def load(folder: Path, entry: str, call: TimedCall, cases: Sequence[Path], streams: int = 1, calls: float = 1) -> None:
    loaded = _Loaded(call, [read_case(path).inputs for path in cases], streams, calls)
    warm_up(call, loaded.cases)
    wait_until_idle()
    _LOADED.setdefault(folder, {})[entry] = loaded


def unload(folder: Path) -> None:
    _LOADED.pop(folder, None)


def run_round(folder: Path, seconds: float) -> Timing:
    """The time of one run of the whole model: every entry's, as often as it is called."""
    entries = _LOADED[folder].values()
    timings = [time_round(each.call, each.cases, seconds / len(entries), each.streams) for each in entries]
    wait_until_idle()
    weighted = [(each.calls * t.latency, each.calls * t.interval) for each, t in zip(entries, timings, strict=True)]
    return Timing(*map(sum, zip(*weighted, strict=True)))
