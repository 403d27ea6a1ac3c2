"""Where each mark goes in the plot of speed against fidelity."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from modelport.core.fidelity import MAX_SNR_DB
from modelport.core.report import Candidate, Report

WIDTH, HEIGHT = 400, 300  # About a phone's width, so the text stays legible there.
LEFT, RIGHT, TOP, BOTTOM = 46, 392, 8, 260
LABEL_CLEARANCE = 15
_INSET = 22
_LARGEST_RADIUS, _SMALLEST_RADIUS = 12.0, 2.5
_TALLEST_DB = 160


@dataclass(frozen=True)
class Point:
    """Labelled with `number`, the candidate's place in the list: names are too long to keep apart in a cluster."""

    candidate: Candidate
    number: int
    x: float
    y: float
    radius: float
    label: tuple[float, float]

    @property
    def leader(self) -> tuple[float, float] | None:
        """Where a line from the marker should end, if the label had to be put far from it."""
        distance = math.dist(self.label, (self.x, self.y))
        if distance < self.radius + 12:
            return None
        share = 1 - 7 / distance
        return self.x + share * (self.label[0] - self.x), self.y + share * (self.label[1] - self.y)


@dataclass(frozen=True)
class Plot:
    points: tuple[Point, ...]
    x_title: str
    x_ticks: dict[str, float]
    y_ticks: dict[str, float]
    source_x: float | None


def lay_out(report: Report) -> Plot | None:
    """None if no candidate has both a speed and a fidelity."""
    is_relative = any(candidate.speedup for candidate in report.candidates)
    measured = [
        (number, candidate, speed, max(-MAX_SNR_DB, min(snr, MAX_SNR_DB)))
        for number, candidate in enumerate(report.candidates, 1)
        if (speed := _speed(candidate, is_relative)) and 0 < speed < math.inf
        if (snr := candidate.snr_db) is not None and not math.isnan(snr)
    ]
    if not measured:
        return None
    speeds = _ticks(0, max(float(is_relative), *(speed for _, _, speed, _ in measured)))
    levels = [min(snr, _TALLEST_DB) for *_, snr in measured if snr < MAX_SNR_DB]
    snrs = _ticks(min([0.0, *levels]), max([40.0, *levels]))
    # Outputs equal to the source's have no finite SNR, and get a row of their own above the scale.
    has_equal = len(levels) < len(measured)
    top = TOP + _INSET + 30 * has_equal

    def across(speed: float) -> float:
        return LEFT + speed / speeds[-1] * (RIGHT - _INSET - LEFT)

    def down(snr: float) -> float:
        share = (min(snr, snrs[-1]) - snrs[0]) / (snrs[-1] - snrs[0])
        return TOP + _INSET if snr >= MAX_SNR_DB else BOTTOM - 12 - share * (BOTTOM - 12 - top)

    largest = max(candidate.size_bytes or 1 for _, candidate, _, _ in measured)
    marks = [(across(speed), down(snr), _radius(candidate, largest)) for _, candidate, speed, snr in measured]
    points: list[Point] = []
    for (number, candidate, _, _), mark in zip(measured, marks, strict=True):
        points.append(Point(candidate, number, *mark, _free_spot(mark, marks, [point.label for point in points])))
    return Plot(
        tuple(sorted(points, key=lambda point: -point.radius)),
        "speed-up over the source" if is_relative else "calls per second",
        {f"{tick:g}{'×' * is_relative}": across(tick) for tick in speeds},
        {f"{tick:g}": down(tick) for tick in snrs} | ({"equal": down(MAX_SNR_DB)} if has_equal else {}),
        across(1) if is_relative else None,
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


def _free_spot(
    mark: tuple[float, float, float], marks: list[tuple[float, float, float]], labels: list[tuple[float, float]]
) -> tuple[float, float]:
    """The nearest place around a marker that is clear of every marker and of the labels so far."""
    x, y, radius = mark
    for reach, turn in itertools.product(range(9, HEIGHT, 7), (0, 6, 9, 3, 11, 7, 1, 5, 10, 8, 2, 4)):
        angle = turn * math.tau / 12
        spot = (x + (radius + reach) * math.cos(angle), y + (radius + reach) * math.sin(angle))
        if (
            LEFT + 8 < spot[0] < RIGHT - 6
            and TOP + 4 < spot[1] < BOTTOM - 7
            and all(math.dist(spot, other[:2]) > other[2] + 8 for other in marks)
            and all(math.dist(spot, other) > LABEL_CLEARANCE for other in labels)
        ):
            return spot
    return x, y
