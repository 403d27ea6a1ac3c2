"""What the probes saw of the model's conditions: which went one way only, and what might turn them."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from modelport.build.reference.generate import ProbeDesign
from modelport.build.sources.watch import Observation, Observed
from modelport.runtime.core.signature import Axis

_MAX_CALLS = 64  # One line can decide for many layers or experts; this many of its calls are told apart.


@dataclass(frozen=True)
class OneSided:
    """A condition that depends on the input, and whose outcome was always `outcome`."""

    number: int
    outcome: bool
    depends_on: Literal["values", "shapes"]


class History:
    """Every run that counts as a check. A user's sample has no design."""

    def __init__(self) -> None:
        self.runs: list[tuple[ProbeDesign | None, Observed]] = []

    def _seen(self, number: int) -> list[list[Observation]]:
        return [run.observations[number] for _, run in self.runs if number in run.observations]

    def dependent(self) -> list[int]:
        """The conditions that the input has a say in: a tensor decided them, or their operands moved between runs."""
        numbers = sorted({number for _, run in self.runs for number in run.observations})
        return [
            number
            for number in numbers
            if any(each.on_values for seen in self._seen(number) for each in seen)
            or len({frozenset((each.gap, each.outcome) for each in seen) for seen in self._seen(number)}) > 1
            or self._has_turned_in_place(number)
        ]

    def _has_turned_in_place(self, number: int) -> bool:
        """A line that many layers share may go both ways in every run, and yet go another way in one layer."""
        sequences = {tuple(each.outcome for each in seen) for seen in self._seen(number)}
        return len(sequences) > len(set(map(len, sequences)))

    def has_turned(self, number: int) -> bool:
        return len({each.outcome for seen in self._seen(number) for each in seen}) > 1

    def one_sided(self, base: ProbeDesign, axes: Mapping[str, Axis]) -> Iterator[OneSided]:
        for number in self.dependent():
            runs = self._seen(number)
            on_tensors = any(each.on_values for seen in runs for each in seen)
            calls = [[each for seen in runs for each in seen]]
            if on_tensors:
                calls += [
                    [seen[n] for seen in runs if n < len(seen)] for n in range(min([*map(len, runs), _MAX_CALLS]))
                ]
            stuck = next((call for call in calls if len({each.outcome for each in call if not each.tie}) == 1), None)
            if stuck is None:
                continue
            outcome = next(each.outcome for each in stuck if not each.tie)
            if on_tensors or any(len({gap for _, gap in self._along(number, base, k)}) > 1 for k in ("scale", "shift")):
                yield OneSided(number, outcome, "values")
            elif not self._out_of_reach(number, base, axes):
                yield OneSided(number, outcome, "shapes")

    def _along(self, number: int, base: ProbeDesign, knob: str) -> list[tuple[float, float]]:
        """(setting, nearest gap) for the runs that differ from `base` in `knob` alone: an axis, scale or shift."""
        points = {}
        for design, run in self.runs:
            gaps = [each.gap for each in run.observations.get(number, ()) if each.gap is not None]
            if design is not None and gaps and turn(design, knob, _setting(base, knob)) == base:
                points[_setting(design, knob)] = min(gaps, key=abs)
        return sorted(points.items())

    def _out_of_reach(self, number: int, base: ProbeDesign, axes: Mapping[str, Axis]) -> bool:
        """Whether only a size outside the signature could turn it, as with `if n == 0`."""
        moved = False
        for name, axis in axes.items():
            points = self._along(number, base, name)
            gaps = [abs(gap) for _, gap in points]
            if len(set(gaps)) > 1:
                moved = True
                below = gaps == sorted(gaps) and points[0][0] == axis.min
                above = gaps == sorted(gaps, reverse=True) and points[-1][0] == axis.max
                if not (below or above):
                    return False
        return moved

    def aims(self, number: int, base: ProbeDesign) -> Iterator[ProbeDesign]:
        """Designs that should turn a condition, by following its gap along each knob to where it would be zero."""
        for knob in (*base.sizes, "scale", "shift"):
            points = self._along(number, base, knob)
            pairs = [(a, b) for a, b in itertools.pairwise(points) if a[1] != b[1]]
            for (x0, y0), (x1, y1) in sorted(pairs, key=lambda pair: min(abs(pair[0][1]), abs(pair[1][1])))[:2]:
                slope = (y1 - y0) / (x1 - x0)
                if knob in base.sizes:
                    # From the largest size too: a remainder falls back to zero only below the size it was seen at.
                    for zero in (x1 - y1 / slope, points[-1][0] - points[-1][1] / slope):
                        yield from (turn(base, knob, math.floor(zero) + step) for step in (0, 1, -1, 2))
                else:
                    yield from (turn(base, knob, (x1 - y1 / slope) * share) for share in (1.03, 0.97, 3, 0.3))


def _setting(design: ProbeDesign, knob: str) -> float:
    return design.sizes[knob] if knob in design.sizes else float(getattr(design, knob))


def turn(design: ProbeDesign, knob: str, setting: float) -> ProbeDesign:
    if knob in design.sizes:
        return dataclasses.replace(design, sizes={**design.sizes, knob: int(setting)})
    return dataclasses.replace(design, scale=setting) if knob == "scale" else dataclasses.replace(design, shift=setting)


def outcomes(run: Observed, numbers: Sequence[int]) -> frozenset[tuple[int, bool]]:
    return frozenset((number, each.outcome) for number in numbers for each in run.observations.get(number, ()))
