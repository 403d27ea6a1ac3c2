"""How an artifact was made, as the manifest keeps it. Nothing here is needed to run the artifact."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

Setting: TypeAlias = bool | int | float | str | None


@dataclass(frozen=True)
class LayerRecord:
    """`method` tells apart the ways to run a layer in one precision, such as `winograd`."""

    name: str
    precision: str
    method: str = ""


@dataclass(frozen=True)
class StepRecord:
    """`layers` are those whose precision the step chose, in the graph's order."""

    step: str
    options: dict[str, Setting] = field(default_factory=dict)
    layers: tuple[LayerRecord, ...] = ()


@dataclass(frozen=True)
class EntryBuild:
    """`route` leads from the source to an exact artifact, whose `graph` is hashed without its weights.

    `passes` lead on from there.
    """

    graph: str
    route: tuple[StepRecord, ...]
    passes: tuple[StepRecord, ...] = ()

    @property
    def layers(self) -> tuple[LayerRecord, ...]:
        return tuple(layer for step in self.passes for layer in step.layers)


@dataclass(frozen=True)
class BuildRecord:
    """`base` is the format that the routes end in. With `amend`, their last step is run again with those options.

    `options` are the runtime's. The figures are those of the run that built it.
    """

    base: str
    entries: dict[str, EntryBuild]
    amend: dict[str, Setting] = field(default_factory=dict)
    options: dict[str, Setting] = field(default_factory=dict)
    latency_ms: float | None = None
    speedup: float | None = None
    size_bytes: int | None = None
    snr_db: float | None = None

    @property
    def layers(self) -> tuple[LayerRecord, ...]:
        return tuple(layer for entry in self.entries.values() for layer in entry.layers)


def count_precisions(layers: Iterable[LayerRecord]) -> dict[str, int]:
    return dict(Counter(layer.precision for layer in layers).most_common())


def plain_options(options: Mapping[str, object]) -> dict[str, Setting]:
    """Lists and mappings follow from the source or its samples, and may hold paths. They are found anew each time."""
    return {name: value for name, value in options.items() if value is None or isinstance(value, int | float | str)}
