"""What every opened model offers, whatever its framework."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias

from modelport.core.signature import Signature
from modelport.core.tensors import Tensors
from modelport.tasks.encode import Encoder

Metric: TypeAlias = Callable[[Tensors, Any], float]


class SourceEntry(Protocol):
    """`declared` is the signature that a model file states, if it does. `framework` is what routes can take."""

    framework: str
    declared: Signature | None

    def parameters(self) -> list[str]:
        """The names that a sample may use."""

    def whole_parameters(self) -> list[str]:
        """Those, and for a part of a larger model, the whole model's."""

    def first_answer(self, inputs: Tensors) -> Tensors:
        """The answer of a model that has never been run."""

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterable[Tensors]:
        """Each (name, sample) as named arrays. The samples also fix how those arrays are nested for a call."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """The reference answer."""

    def as_served(self) -> Callable[[Tensors], object]:
        """The call as the user would make it today, for timing."""

    def fingerprint(self, folder: Path) -> str:
        """A hash of code and weights. The first call keeps them in `folder`, and later workers take them from there."""

    def size_bytes(self) -> int: ...


class Whole(Protocol):
    """The model that calls the entries. Unless it is `required`, the samples may turn out to be the entries' own."""

    entry: SourceEntry
    required: bool

    def capture(self, inputs: Tensors) -> tuple[Tensors, dict[str, list[Any]]]:
        """Its answer, and the calls that it made to each entry, as samples."""

    def is_entry(self, name: str) -> bool:
        """Whether this entry is the whole model itself."""

    def release(self, name: str) -> None:
        """From now on, this entry's samples are its own arguments."""

    def run_with(self, inputs: Tensors, artifacts: Mapping[str, Callable[[Tensors], Tensors]]) -> Tensors:
        """Its answer with these in place of the entries."""


@dataclass
class Source:
    """`samples` come from a model file's `get_samples`. `assets` write one file or folder each at the path given."""

    name: str
    entries: dict[str, SourceEntry]
    encoder: Encoder = field(default_factory=Encoder)
    samples: Callable[[], Any] | None = None
    metric: Metric | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    assets: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    state: dict[str, dict[str, str]] = field(default_factory=dict)
    whole: Whole | None = None
    getters: tuple[str, ...] = ()  # The constants that are methods of the model.


@dataclass(frozen=True)
class Context:
    """`entries` are those picked with `--entry`. A `borrowed` model is the caller's own object, in this process."""

    entries: tuple[str, ...] = ()
    threads: int = 1
    borrowed: bool = False
