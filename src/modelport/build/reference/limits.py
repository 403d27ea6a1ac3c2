"""Find how far the source model lets each axis and each integer input go."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from modelport.build.reference.generate import Generator, ProbeDesign
from modelport.build.reference.observation import turn
from modelport.build.sources.source import SourceEntry
from modelport.build.sources.watch import Observed
from modelport.runtime.core.progress import tell
from modelport.runtime.core.signature import Axis
from modelport.runtime.core.tensors import Tensors, count_elements

Watched: TypeAlias = tuple[Tensors, Observed]
Observe: TypeAlias = Callable[[Tensors], Watched]

MAX_ELEMENTS = 1 << 23
WORK_PER_ELEMENT = 2e-8  # Drawing, writing and reading a large probe can take longer than the model does.
_SLOW_WORK = 0.25  # A size that takes this much is not multiplied again: attention would take 16 times as much.
_WORK_PER_LINE = 1e-5  # Of Python that is being watched, as in a loop over every value.
_GROWS = 1.3
_RUNAWAY_SECONDS = 3.0
_FAR = 1100  # Sizes are tried up to here, past the usual thresholds of 256, 512 and 1024.
_MAX_INTEGER = 1 << 20


class Limits:
    """`steps` are what each axis moves by. `reached` has the largest size that was climbed to, and its work.

    Along the axes in `refused`, the model itself ended the climb. The integer inputs in `unbounded` had no end in
    sight. All work is in nominal seconds.
    """

    def __init__(self, entry: SourceEntry, observe: Observe, generator: Generator, base: ProbeDesign) -> None:
        self._entry, self._observe, self._generator, self.base = entry, observe, generator, base
        self._seconds, self._elements = 0.0, 0
        self._runs: dict[str, tuple[ProbeDesign, Watched]] = {}
        self._taken: dict[tuple[tuple[str, int], ...], bool] = {}
        self._growth: dict[str | None, float] = {}
        self.reached: dict[str, tuple[int, float]] = {}
        self.steps: dict[str, int] = {}
        self.refused: set[str] = set()
        self.unbounded: list[str] = []
        self.base_work = 0.0

    def accepts(self, design: ProbeDesign) -> bool:
        inputs, started = self._generator.make(design), time.perf_counter()
        try:
            outputs = self._entry(inputs)
        except Exception:
            return False
        self._seconds = time.perf_counter() - started
        self._elements = count_elements(inputs) + count_elements(outputs)
        return True

    def _takes(self, axis: str, size: int) -> bool:
        return size == self.base.sizes[axis] or self._takes_sizes(turn(self.base, axis, size))

    def _takes_sizes(self, design: ProbeDesign) -> bool:
        if (sizes := tuple(design.sizes.items())) not in self._taken:
            self._taken[sizes] = self.accepts(dataclasses.replace(design, plain=True))
        return self._taken[sizes]

    def _weigh(self, axis: str, size: int) -> float | None:
        """The work at this size; None if the source refuses it. The largest run is kept, since it will be a probe."""
        tell(f"{axis} at size {size}")
        design = turn(self.base, axis, size)
        inputs = self._generator.make(design)
        try:
            run, work = self._entry.weigh(inputs, self._observe)
        except Exception:
            return None
        self._elements = count_elements(inputs) + count_elements(run[0])
        self._runs[axis] = design, run
        return max(work, WORK_PER_ELEMENT * count_elements(inputs), _WORK_PER_LINE * run[1].steps)

    def known_run(self, design: ProbeDesign) -> Watched | None:
        return next((run for tried, run in self._runs.values() if tried == design), None)

    def forget_runs(self) -> None:
        self._runs.clear()

    def work_of(self, design: ProbeDesign) -> float:
        """An estimate: along each axis, the work is taken to grow evenly up to the largest size that was weighed."""
        work = self.base_work
        for name, (reached, most) in self.reached.items():
            here, size = self.base.sizes[name], design.sizes[name]
            if size > here and reached > here and most > self.base_work:
                work *= 1 + (most / self.base_work - 1) * (size - here) / (reached - here)
        return work

    def explore(self, name: str, asked: Axis, sampled: Sequence[int]) -> tuple[Axis, list[int]]:
        """The axis with the bounds that the source sets, and the least and the largest size that it took."""
        here = self.base.sizes[name]
        candidates = dict.fromkeys((1, 2, 4, 8, 16, 32, math.gcd(*sampled)))
        step = next((n for n in candidates if any(self._takes(name, s) for s in (here + n, here - n) if s > 0)), None)
        if step is None:  # It moves only with another axis.
            return asked, []
        self.steps[name] = step
        lowest, least = here - (here - asked.min) // step * step, min(*sampled, here)
        least = lowest if self._takes(name, lowest) else self._edge(name, least, lowest)
        largest, refused = self._climb(name, max(*sampled, here), asked.max or max(_FAR, 2 * max(sampled)))
        low = (
            least
            if least > lowest and step == 1 and self._is_wall(name, least - 1, least // 2, *_round_sizes(least, -1))
            else asked.min
        )
        walled = refused and step == 1 and self._is_wall(name, largest + 1, 2 * largest, *_round_sizes(largest, 1))
        return Axis(low, largest if walled else asked.max), [least, largest]

    def _climb(self, name: str, size: int, goal: int) -> tuple[int, bool]:
        """Grow towards `goal` while that is cheap. Returns the size reached, and whether the model stopped it."""
        step, work, first = self.steps.get(name, 1), self._weigh(name, size) or 0.0, True

        def is_cheap(growth: float) -> bool:
            return work * growth <= 4 * _SLOW_WORK and self._elements * growth <= MAX_ELEMENTS

        while size + step <= goal and (first or is_cheap(2)):
            growth = 4 if is_cheap(8) else 2 if is_cheap(2) else 1.2
            larger = size + max(1, (min(int(size * growth) + 1, goal) - size) // step) * step
            if (more := self._weigh(name, larger)) is None:
                edge = self._edge(name, size, larger)
                self.reached[name] = edge, work * edge / max(size, 1)
                self.refused.add(name)
                return edge, True
            size, work, first = larger, more, False
        self.reached[name] = size, work
        return size, False

    def can_afford(self, design: ProbeDesign) -> bool:
        """Whether a size beyond those tried can be run; finds out by climbing there."""
        for name, size in design.sizes.items():
            reached, work = self.reached.get(name, (size, 0.0))
            is_beyond = name not in self.refused and size > reached + 2
            if is_beyond and (work > _SLOW_WORK or self._climb(name, reached, size)[0] < size * 0.9):
                return False
        loudness = abs(design.scale) + abs(design.shift)
        growth = loudness ** self._growth_with_values(design.only) if loudness > 2 else 1
        return growth == 1 or self.base_work * growth <= 4 * _SLOW_WORK

    def _growth_with_values(self, only: str | None) -> float:
        """The power of its input's values that the output's size follows, as a voice's does with its speed."""
        if only not in self._growth:
            sizes = []
            for scale in (1.0, 2.0):
                design = dataclasses.replace(self.base, scale=scale, only=only)
                inputs = count_elements(self._generator.make(design))
                sizes.append(max(self._elements - inputs, 1) if self.accepts(design) else 1)
            self._growth[only] = math.log2(sizes[1] / sizes[0]) if sizes[1] > _GROWS * sizes[0] else 0
        return self._growth[only]

    def _edge(self, name: str, taken: int, refused: int) -> int:
        step = self.steps.get(name, 1)
        return bisect(lambda n: self._takes(name, taken + n * step), 0, (refused - taken) // step) * step + taken

    def _is_wall(self, name: str, *sizes: int) -> bool:
        """A bound is enforced for good, so it has to hold further out, and whatever the other axes are."""
        others = [axis for axis in self.base.sizes if axis != name]
        bases = [self.base] + [turn(self.base, a, n) for a in others for n in (1, 2 * self.base.sizes[a])]
        return not any(self._takes_sizes(turn(base, name, size)) for base in bases for size in sizes if size > 0)

    def widen_integers(self, name: str) -> None:
        """Stretch an integer input's range to all that the source takes: a whole vocabulary, not just the samples'."""
        role = self._generator.roles[name]
        dtype = next(spec.dtype for spec in self._generator.signature.inputs if spec.name == name)
        most = min(np.iinfo(dtype).max, np.iinfo(np.int64).max)
        self.accepts(dataclasses.replace(self.base, plain=True))
        usual = self._elements

        def takes(value: int) -> bool:
            self._generator.widen(name, value, value)
            return self.accepts(dataclasses.replace(self.base, integers="same", only=name, plain=True))

        def runs_away(value: int) -> bool:
            """A count of rounds shows in nothing but the time. No load on the machine slows a call so much, twice."""
            limit = _RUNAWAY_SECONDS + 100 * self.base_work
            return self._seconds > limit and takes(value) and self._seconds > limit

        low = 0 if role.low > 0 and takes(0) else role.low
        high = role.high
        while takes(larger := min(2 * max(high, 0) + 1, most)):
            if larger == most:
                high = most
                break
            # With no end in sight, or where the value sets the amount of work, it is a quantity and not an id.
            sets_work = self._elements > 4 * usual or runs_away(larger)
            if sets_work or larger > _MAX_INTEGER:
                self.unbounded += [] if sets_work else [name]
                high = min(high, 4 * role.high + 16)
                break
            high = larger
        else:
            high = bisect(takes, high, larger)
        self._generator.widen(name, low, high)


def _round_sizes(edge: int, side: int) -> set[int]:
    """The nearest beyond an edge that can be halved many times. A network that halves and doubles takes only some."""
    return {((edge - (side < 0)) // unit + (side > 0)) * unit for unit in (32, 64)}


def bisect(holds: Callable[[int], bool], inside: int, outside: int) -> int:
    """The last value, going from `inside` towards `outside`, at which `holds`."""
    while abs(outside - inside) > 1:
        middle = (inside + outside) // 2
        inside, outside = (middle, outside) if holds(middle) else (inside, middle)
    return inside
