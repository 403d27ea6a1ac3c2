"""What a source can tell of its own code while it runs: which lines ran, and which way each condition went."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

from modelport.runtime.core.tensors import Tensors


@dataclass(frozen=True)
class Observation:
    """`gap` is the left operand minus the right. `on_values` says that a tensor derived from the inputs decided."""

    outcome: bool
    gap: float | None
    on_values: bool
    tie: bool = False


@dataclass
class Observed:
    """On `open_lines`, a number that was read out of the input's contents may decide, though it never moved."""

    observations: dict[int, list[Observation]] = field(default_factory=dict)
    lines: dict[str, set[int]] = field(default_factory=dict)
    steps: int = 0  # How many lines ran, counting each time.
    open_lines: set[tuple[str, int]] = field(default_factory=set)


@dataclass(frozen=True)
class Condition:
    """`harmless[outcome]` says that missing this outcome cannot make an answer wrong."""

    file: str
    line: int
    harmless: tuple[bool, bool] = (False, False)
    is_loop: bool = False


class Watcher(Protocol):
    """An observation's number is its condition's place in `conditions`. `failure` is why some run went unwatched."""

    failure: str | None

    @property
    def conditions(self) -> Sequence[Condition]: ...

    def observe(self, inputs: Tensors) -> tuple[Tensors, Observed]: ...
