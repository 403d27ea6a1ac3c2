"""One candidate on its way from a plan to a verdict, as the loop sees it."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod

from modelport.build.core.plan import Plan
from modelport.build.search.fallback import Contender, can_be_fallback
from modelport.build.verify.verdict import Verdict
from modelport.runtime.core.status import Status

# Measures this close are a tie, which goes to the more exact artifact, and then to the simpler one.
_LOSSY_HANDICAP = 1.05
_COMPLEXITY_HANDICAP = 1.015


class Stage(enum.IntEnum):
    PLANNED = 0
    DRAFTED = 1
    BUILT = 2
    DECIDED = 3


class CandidateState(ABC):
    """A measure is what the objective wants low, and is 0 until it is known. It was last timed against `rival`."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.stage = Stage.PLANNED
        self.verdict: Verdict | None = None
        self.draft_measure = 0.0
        self.rival: CandidateState | None = None
        self.awaits_emulator = False  # While it does, `verify` leaves the run's platform out.

    @abstractmethod
    def build(self, base: CandidateState | None, draft: bool) -> None:
        """Make an artifact that can be timed, or else `settle`."""

    @abstractmethod
    def verify(self, base: CandidateState | None) -> None:
        """Build it if need be, hold it to its gate, and `settle`. If that took another route, the measure is lost."""

    @abstractmethod
    def time(self, rival: CandidateState | None, rematch: bool = False) -> None:
        """Find its measure on the rival's scale. Raises StepError."""

    @abstractmethod
    def rest(self) -> None:
        """Free the memory that it holds."""

    @abstractmethod
    def seconds_to_finish(self) -> float:
        """An estimate for all the stages that lie ahead of it."""

    @property
    @abstractmethod
    def measure(self) -> float: ...

    @property
    def complexity(self) -> int:
        """The steps, runtime options and libraries that it takes."""
        return len(self.plan.options)

    @property
    def narrowness(self) -> tuple[int, int]:
        """How much its domain leaves out."""
        return 0, 0

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def status(self) -> Status | None:
        return self.verdict.status if self.verdict else None

    @property
    def hope(self) -> float:
        """The best measure that it may yet reach."""
        return max(self.plan.best_case, self.measure) if self.stage < Stage.BUILT else self.measure

    @property
    def cost(self) -> float:
        """What the winner is chosen by."""
        return self.measure * _COMPLEXITY_HANDICAP**self.complexity * (1 if self.plan.is_exact else _LOSSY_HANDICAP)

    @property
    def can_be_fallback(self) -> bool:
        return can_be_fallback(self.plan.precision, self.plan.options)

    def as_contender(self) -> Contender:
        return Contender(self.name, self.plan.precision, self.plan.options, self.narrowness, self.cost)

    def settle(self, verdict: Verdict) -> None:
        self.verdict, self.stage = verdict, Stage.DECIDED
