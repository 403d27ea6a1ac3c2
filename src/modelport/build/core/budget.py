"""The time that a run may take, and what it went on."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Literal, TypeAlias, get_args

Phase: TypeAlias = Literal["loading", "probing", "hold-out", "building", "timing", "verifying", "emulating", "writing"]

# Shares of the budget.
_MOST_FOR_LOADING = 0.25  # What takes longer is a download, which is not the search's time.
_MOST_FOR_A_STEP = 0.35
_MOST_FOR_CLOSING = 0.14
_GRACE = 0.1

_EMULATION = 200.0  # Calls take up to 600 times as long, and the limits have room already.


class Budget:
    """`closing` is what the last timings and the bundle are expected to take."""

    def __init__(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.seconds, self._clock = seconds, clock
        self.closing = 0.0
        self._is_waived = False
        self._began = self._since = clock()
        self._spent: dict[Phase, float] = {}
        self._current: Phase | None = None
        self._needed: dict[str, float] | None = None

    @contextlib.contextmanager
    def phase(self, name: Phase) -> Iterator[None]:
        """Phases may nest. A second counts towards the innermost alone."""
        outer = self._switch(name)
        try:
            yield
        finally:
            self._switch(outer)

    def _switch(self, name: Phase | None) -> Phase | None:
        now, before = self._clock(), self._current
        if before:
            self._spent[before] = self._spent.get(before, 0.0) + now - self._since
        self._since, self._current = now, name
        return before

    @property
    def phases(self) -> dict[str, float]:
        self._switch(self._current)
        return {name: self._spent[name] for name in get_args(Phase) if name in self._spent}

    @property
    def elapsed(self) -> float:
        return self._clock() - self._began

    @property
    def _counted(self) -> float:
        """An emulator may take hundreds of times as long as the search would."""
        return self.elapsed - self.phases.get("emulating", 0.0)

    @property
    def spare(self) -> float:
        """What is left for the search, once its closing is provided for."""
        forgiven = max(0.0, self._spent.get("loading", 0.0) - _MOST_FOR_LOADING * self.seconds)
        return self.seconds + forgiven - self._counted - min(self.closing, _MOST_FOR_CLOSING * self.seconds)

    @property
    def patience(self) -> float:
        """The time limit of a step that the run cannot do without."""
        return max(600.0, 3 * self.seconds) * self.slowdown

    @property
    def slowdown(self) -> float:
        """What time limits are multiplied by, for now."""
        return _EMULATION if self._current == "emulating" else 1.0

    @property
    def is_met(self) -> bool:
        """Whether the run has something to hand over. Until then it goes on, budget or not."""
        return self._needed is not None

    def mark_met(self) -> None:
        self._needed = self._needed or self.phases

    @contextlib.contextmanager
    def waived(self) -> Iterator[None]:
        """Meanwhile, steps have the time of those that the run cannot do without."""
        self._is_waived = True
        try:
            yield
        finally:
            self._is_waived = False

    def step_limit(self, has_quota: bool = False) -> float:
        """The seconds after which a step is stopped. One with a quota cannot hurry, so it gets that time too."""
        if self._is_waived or not self.is_met:
            return self.patience
        return max(self.spare, 0.0) + _GRACE * self.seconds + has_quota * self.step_work

    @property
    def step_work(self) -> float:
        """The nominal seconds that a step that searches may spend. The clock has no say, so that runs repeat."""
        return _MOST_FOR_A_STEP * self.seconds

    def overrun(self) -> str | None:
        """What a run that went well past its budget could not do without."""
        if self._counted <= (1 + _GRACE) * self.seconds:
            return None
        needed = self._needed or self.phases
        longest = sorted(needed, key=needed.__getitem__, reverse=True)[:4]
        parts = ", ".join(f"{name} ({needed[name]:.1f} s)" for name in needed if name in longest)
        text = f"The run took {self.elapsed:.1f} s of a {self.seconds:g} s budget. It could not do without {parts}."
        rest = self.elapsed - sum(needed.values())
        return text + (f" Another {rest:.1f} s followed the first verified artifact." if self.is_met else "")
