"""Where each mark goes in the plot of speed against fidelity."""

from __future__ import annotations

import math
from dataclasses import dataclass

from modelport.build.core.report import Candidate, Report
from modelport.build.report import labels, wording
from modelport.runtime.core.tolerance import MAX_SNR_DB

WIDTH = 400  # About a phone's width, so the text stays legible there.
LEFT, RIGHT, TOP = 46, 392, 8
_USUAL_BOTTOM, _GROWTH = 260, 50
_INSET = 22
_LARGEST_RADIUS, _SMALLEST_RADIUS = 12.0, 2.5
_TALLEST_DB = 160


@dataclass(frozen=True)
class Point:
    candidate: Candidate
    x: float
    y: float
    radius: float
    label: labels.Label


@dataclass(frozen=True)
class Plot:
    points: tuple[Point, ...]
    x_title: str
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    source_x: float | None
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom + 40


def lay_out(report: Report) -> Plot | None:
    """None if no candidate has both a speed and a fidelity."""
    is_relative = any(candidate.speedup for candidate in report.candidates)
    measured = [
        (candidate, speed, max(-MAX_SNR_DB, min(snr, MAX_SNR_DB)))
        for candidate in wording.ranked(report)
        if (speed := _speed(candidate, is_relative)) and 0 < speed < math.inf
        if (snr := candidate.snr_db) is not None and not math.isnan(snr)
    ]
    if not measured:
        return None
    bottom = _USUAL_BOTTOM
    while (plot := _fitted(measured, is_relative, bottom)) is None:
        bottom += _GROWTH
    return plot


def _fitted(measured: list[tuple[Candidate, float, float]], is_relative: bool, bottom: float) -> Plot | None:
    """None if the names need a taller plot."""
    speeds = _ticks(0, max(float(is_relative), *(speed for _, speed, _ in measured)))
    levels = [min(snr, _TALLEST_DB) for *_, snr in measured if snr < MAX_SNR_DB]
    snrs = _ticks(min([0.0, *levels]), max([40.0, *levels]))
    # Outputs equal to the source's have no finite SNR, and get a row of their own above the scale.
    has_equal = len(levels) < len(measured)
    top = TOP + _INSET + 30 * has_equal

    def across(speed: float) -> float:
        return LEFT + speed / speeds[-1] * (RIGHT - _INSET - LEFT)

    def down(snr: float) -> float:
        share = (min(snr, snrs[-1]) - snrs[0]) / (snrs[-1] - snrs[0])
        return TOP + _INSET if snr >= MAX_SNR_DB else bottom - 12 - share * (bottom - 12 - top)

    candidates = [candidate for candidate, _, _ in measured]
    largest = max(candidate.size_bytes or 1 for candidate in candidates)
    markers = [labels.Marker(across(speed), down(snr), _radius(each, largest)) for each, speed, snr in measured]
    area = labels.Box(LEFT + 2, TOP, WIDTH - 2, bottom)
    placed = labels.place([candidate.name for candidate in candidates], markers, area)
    if placed is None:
        return None
    points = [
        Point(candidate, marker.x, marker.y, marker.radius, label)
        for candidate, marker, label in zip(candidates, markers, placed, strict=True)
    ]
    return Plot(
        tuple(sorted(points, key=lambda point: -point.radius)),
        "speed-up over the source" if is_relative else "calls per second",
        {f"{tick:g}{'×' * is_relative}": across(tick) for tick in speeds},
        {f"{tick:g}": down(tick) for tick in snrs} | ({"equal": down(MAX_SNR_DB)} if has_equal else {}),
        across(1) if is_relative else None,
        bottom,
    )


def _speed(candidate: Candidate, is_relative: bool) -> float | None:
    if is_relative:
        return candidate.speedup
    return candidate.throughput or (1000 / candidate.latency_ms if candidate.latency_ms else None)


def _radius(candidate: Candidate, largest: int) -> float:
    return max(_SMALLEST_RADIUS, _LARGEST_RADIUS * math.sqrt((candidate.size_bytes or largest / 4) / largest))


def _ticks(low: float, high: float) -> list[float]:
    rough = (high - low) / 6
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    return [step * index for index in range(math.floor(low / step), math.ceil(high / step) + 1)]
