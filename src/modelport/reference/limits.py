"""Find how far the source model lets each axis and each integer input go."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence

from modelport.core.signature import Axis
from modelport.core.tensors import Tensors, count_elements
from modelport.reference.generate import Generator, ProbeDesign
from modelport.reference.observation import turn

MAX_ELEMENTS = 1 << 23
_SLOW_SECONDS = 0.25  # A size that takes this long is not multiplied again: attention would take 16 times as long.
_FAR = 1100  # Sizes are tried up to here, past the usual thresholds of 256, 512 and 1024.
_MAX_INTEGER = 1 << 20


class Limits:
    def __init__(self, call: Callable[[Tensors], Tensors], generator: Generator, base: ProbeDesign) -> None:
        self._call, self._generator, self._base = call, generator, base
        self._seconds = 0.0
        self._elements = 0
        self._reached: dict[str, tuple[int, float]] = {}
        self.steps: dict[str, int] = {}

    def accepts(self, design: ProbeDesign) -> bool:
        inputs = self._generator.make(design)
        started = time.perf_counter()
        try:
            outputs = self._call(inputs)
        except Exception:
            return False
        self._seconds, self._elements = time.perf_counter() - started, count_elements(inputs) + count_elements(outputs)
        return True

    def _takes(self, axis: str, size: int) -> bool:
        return self.accepts(turn(self._base, axis, size))

    def _is_cheap(self, growth: float) -> bool:
        return self._seconds * growth <= 4 * _SLOW_SECONDS and self._elements * growth <= MAX_ELEMENTS

    def explore(self, name: str, asked: Axis, sampled: Sequence[int]) -> tuple[Axis, list[int]]:
        """The axis with the bounds that the source sets, and the least and the largest size that it took."""
        here = self._base.sizes[name]
        candidates = dict.fromkeys((1, 2, 4, 8, 16, 32, math.gcd(*sampled)))
        step = next((n for n in candidates if any(self._takes(name, s) for s in (here + n, here - n) if s > 0)), None)
        if step is None:  # It moves only with another axis.
            return asked, []
        self.steps[name] = step
        lowest, least = here - (here - asked.min) // step * step, min(*sampled, here)
        least = lowest if self._takes(name, lowest) else self._edge(name, least, lowest)
        largest, refused = self._climb(name, max(*sampled, here), asked.max or max(_FAR, 2 * max(sampled)))
        low = least if least > lowest and step == 1 and self._is_wall(name, least - 1, least // 2) else asked.min
        walled = refused and step == 1 and self._is_wall(name, largest + 1, 2 * largest)
        return Axis(low, largest if walled else asked.max), [least, largest]

    def _climb(self, name: str, size: int, goal: int) -> tuple[int, bool]:
        """Grow towards `goal` while that is cheap. Returns the size reached, and whether the model stopped it."""
        step = self.steps.get(name, 1)
        self._takes(name, size)
        first = True
        while size + step <= goal and (first or self._is_cheap(2)):
            growth = 4 if self._is_cheap(8) else 2 if self._is_cheap(2) else 1.2
            larger = size + max(1, (min(int(size * growth) + 1, goal) - size) // step) * step
            if not self._takes(name, larger):
                return self._edge(name, size, larger), True
            size, first = larger, False
        self._reached[name] = size, self._seconds
        return size, False

    def can_afford(self, design: ProbeDesign) -> bool:
        """Whether a size beyond those tried can be run; finds out by climbing there."""
        for name, size in design.sizes.items():
            reached, seconds = self._reached.get(name, (size, 0.0))
            if size > reached + 2 and (seconds > _SLOW_SECONDS or self._climb(name, reached, size)[0] < size * 0.9):
                return False
        return True

    def _edge(self, name: str, taken: int, refused: int) -> int:
        step = self.steps.get(name, 1)
        return _bisect(lambda n: self._takes(name, taken + n * step), 0, (refused - taken) // step) * step + taken

    def _is_wall(self, name: str, *sizes: int) -> bool:
        """A bound is enforced for good, so it has to hold further out, and whatever the other axes are."""
        others = [axis for axis in self._base.sizes if axis != name]
        bases = [self._base] + [turn(self._base, a, n) for a in others for n in (1, 2 * self._base.sizes[a])]
        return not any(self.accepts(turn(base, name, size)) for base in bases for size in sizes if size > 0)

    def widen_integers(self, name: str) -> None:
        """Stretch an integer input's range to all that the source takes: a whole vocabulary, not just the samples'."""
        role = self._generator.roles[name]
        self.accepts(self._base)
        usual = self._seconds, self._elements

        def takes(value: int) -> bool:
            self._generator.widen(name, value, value)
            return self.accepts(dataclasses.replace(self._base, integers="same", only=name))

        low = 0 if role.low > 0 and takes(0) else role.low
        high = role.high
        while takes(larger := 2 * max(high, 0) + 1):
            # With no end in sight, or where the value sets the amount of work, it is a quantity and not an id.
            if larger > _MAX_INTEGER or self._seconds > 5 * usual[0] + 0.1 or self._elements > 4 * usual[1]:
                high = min(high, 4 * role.high + 16)
                break
            high = larger
        else:
            high = _bisect(takes, high, larger)
        self._generator.widen(name, low, high)


def _bisect(holds: Callable[[int], bool], inside: int, outside: int) -> int:
    """The last value, going from `inside` towards `outside`, at which `holds`."""
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside
