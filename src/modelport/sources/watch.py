"""What a source can tell of its own code while it runs: which lines ran, and which way each condition went."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Observation:
    """`gap` is the left operand minus the right. `on_values` says that a tensor derived from the inputs decided."""

    outcome: bool
    gap: float | None
    on_values: bool
    tie: bool = False


@dataclass
class Observed:
    observations: dict[int, list[Observation]] = field(default_factory=dict)
    lines: dict[str, set[int]] = field(default_factory=dict)


@dataclass(frozen=True)
class Condition:
    """`harmless[outcome]` says that missing this outcome cannot make an answer wrong."""

    file: str
    line: int
    harmless: tuple[bool, bool] = (False, False)
