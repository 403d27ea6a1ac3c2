"""How a backend proposes a candidate."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

from modelport.runtime.core.size_ranges import SizeRanges
from modelport.runtime.engines.runner import KERNELS


@dataclass(frozen=True)
class Move:
    """One step, with its options. When all routes fail, the error of one that `is_telling` is the one reported."""

    step: str
    options: dict[str, Any] = field(default_factory=dict)
    is_telling: bool = False

    def __str__(self) -> str:
        repair = self.options.get("repair")
        return f"{self.step} ({repair})" if repair else self.step


Route: TypeAlias = tuple[Move, ...]


@dataclass(frozen=True)
class Plan:
    """With no `bases`, the candidate is built by the first route to its format that passes the gate.

    Otherwise it starts from the first of its bases that passes, and takes the first of its `endings` that does.
    `amend` has the base's last step run again with these options. `options` are the runtime's. An entry's `own_ways`
    take the place of the `endings`, or with no `bases` say which route to try first.
    """

    name: str
    format: str
    precision: str = "fp32"
    bases: tuple[Plan, ...] = ()
    endings: tuple[Route, ...] = ((),)
    options: dict[str, Any] = field(default_factory=dict)
    amend: dict[str, Any] = field(default_factory=dict)
    own_ways: dict[str, tuple[Route, ...]] = field(default_factory=dict)
    rank: int = 50  # Among candidates of which nothing is known yet, the lower goes first.
    best_case: float = 0.0  # The least that it might measure, in seconds or bytes; 0 if only trying will tell.
    has_draft: bool = False  # Its last step can make a quick draft, to be timed before the real work is done.
    waits_for: str | None = None  # A candidate that is built first if it might win, since it tells more of this one.
    is_interim: bool = False  # It is verified only for another to start from.
    obstacle: str | None = None  # Why it is not even built.
    cannot_run: str | None = None  # Why it is only built, and left `not-run`.

    @property
    def is_exact(self) -> bool:
        return self.precision == "fp32"

    @property
    def has_kernels(self) -> bool:
        return bool(self.options.get(KERNELS))

    @property
    def kind(self) -> tuple[str, str, bool]:
        """Plans of one kind keep their order on another CPU. Those of different kinds need not."""
        return self.format, self.precision, self.has_kernels

    def sizes(self, entry: str) -> SizeRanges:
        """Empty for an artifact that takes all that the signature allows."""
        sizes: SizeRanges = self.options.get("profile", {}).get(entry, {})
        return sizes

    @property
    def on_gpu(self) -> bool:
        return self.options.get("device") == "cuda"


def exact_plan(format: str, rank: int = Plan.rank, best_case: float = 0.0) -> Plan:
    return Plan(f"{format}-fp32", format, rank=rank, best_case=best_case)


def ending(step: str, **options: Any) -> tuple[Route, ...]:
    """The `endings` of a plan that adds one step."""
    return ((Move(step, options),),)
