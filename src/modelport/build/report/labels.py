"""Where each name goes in the plot, so that it covers no marker and no other name."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from rich.cells import cell_len

from modelport.runtime.cli.output import visible

Position: TypeAlias = tuple[float, float]

_HEIGHT = 17
_WIDEST = 250
_ROW_STEP = 6
_GAPS = (7, 16, 28, 44, 70)
_CLEARANCE = 2
# How much longer a leader may be, to spare it a pass through a name or through another marker.
_THROUGH_LABEL, _THROUGH_MARKER = 90, 12


@dataclass(frozen=True)
class Box:
    left: float
    top: float
    right: float
    bottom: float

    def nearest(self, x: float, y: float) -> Position:
        return min(max(x, self.left), self.right), min(max(y, self.top), self.bottom)

    def touches(self, other: Box) -> bool:
        is_beside = self.right + 3 * _CLEARANCE < other.left or other.right + 3 * _CLEARANCE < self.left
        return not is_beside and self.top < other.bottom and other.top < self.bottom

    def is_crossed(self, start: Position, end: Position) -> bool:
        enters, leaves = 0.0, 1.0
        for origin, target, low, high in zip(start, end, (self.left, self.top), (self.right, self.bottom), strict=True):
            span = target - origin or 1e-9
            near, far = sorted(((low - origin) / span, (high - origin) / span))
            enters, leaves = max(enters, near), min(leaves, far)
        return enters < leaves


@dataclass(frozen=True)
class Marker:
    x: float
    y: float
    radius: float

    @property
    def box(self) -> Box:
        return Box(self.x - self.radius, self.y - self.radius, self.x + self.radius, self.y + self.radius)

    def covers(self, box: Box) -> bool:
        return math.dist((self.x, self.y), box.nearest(self.x, self.y)) < self.radius + _CLEARANCE


@dataclass(frozen=True)
class Label:
    """The page fits `text` to the width of `box`, so the layout holds in any font. `leader` starts at the marker."""

    text: str
    box: Box
    leader: tuple[Position, Position]


def place(names: Sequence[str], markers: Sequence[Marker], area: Box) -> list[Label] | None:
    """A label for each marker, the earlier ones in the better places. None if `area` is too small for them."""
    labels: list[Label] = []
    for name, marker in zip(names, markers, strict=True):
        best, lowest = None, math.inf
        for label in sorted(_choices(_shortened(name), marker, area), key=_reach):
            if _reach(label) >= lowest:
                break
            if any(other.covers(label.box) for other in markers):
                continue
            if any(other.box.touches(label.box) for other in labels):
                continue
            cost = _reach(label) + _clutter(label, labels, markers)
            if cost < lowest:
                best, lowest = label, cost
        if best is None:
            return None
        labels.append(best)
    return labels


def _choices(text: str, marker: Marker, area: Box) -> Iterator[Label]:
    width = _width(text)
    wanted = [marker.x - width / 2]
    for gap in _GAPS:
        wanted += [marker.x + marker.radius + gap, marker.x - marker.radius - gap - width]
    lefts = dict.fromkeys(min(max(left, area.left), area.right - width) for left in wanted)
    level = marker.y - _HEIGHT / 2
    for row in range(math.ceil((area.top - level) / _ROW_STEP), math.floor((area.bottom - level) / _ROW_STEP)):
        top = level + row * _ROW_STEP
        if top + _HEIGHT > area.bottom:
            return
        for left in lefts:
            box = Box(left, top, left + width, top + _HEIGHT)
            yield Label(text, box, ((marker.x, marker.y), _leader_end(marker, box)))


def _leader_end(marker: Marker, box: Box) -> Position:
    # A line to a corner would point at two names of a stack.
    middle = (box.top + box.bottom) / 2
    if marker.x < box.left:
        return box.left - _CLEARANCE, middle
    if marker.x > box.right:
        return box.right + _CLEARANCE, middle
    return box.nearest(marker.x, marker.y)


def _reach(label: Label) -> float:
    """Height counts for more than width, since a name level with its marker is the easiest to read."""
    (x, y), (end_x, _) = label.leader
    return math.hypot(end_x - x, 1.5 * ((label.box.top + label.box.bottom) / 2 - y))


def _clutter(label: Label, labels: Sequence[Label], markers: Sequence[Marker]) -> float:
    crossed = sum(other.box.is_crossed(*label.leader) + label.box.is_crossed(*other.leader) for other in labels)
    passed = sum(marker.box.is_crossed(*label.leader) for marker in markers)
    return _THROUGH_LABEL * crossed + _THROUGH_MARKER * passed


def _shortened(name: str) -> str:
    text = " ".join(visible(name).split())
    if _width(text) <= _WIDEST:
        return text
    kept = 0
    while _width(text[: kept + 1] + "…") <= _WIDEST:
        kept += 1
    return text[:kept] + "…"


def _width(text: str) -> float:
    """About what a sans-serif takes at the plot's font size."""
    return sum(map(_advance, text))


def _advance(character: str) -> float:
    if character in "fijlrtI-.,:;'()/ ":
        return 4.4
    if character in "mwMW…":
        return 11.0
    return 8.6 if character.isupper() else 7.2 * cell_len(character)
