"""What every opened model offers, whatever its framework."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeVar

from modelport.build.core.fidelity import Hint
from modelport.build.encoders.encoder import Encoder
from modelport.build.samples.read import Sample
from modelport.build.sources.disturbances import Disturbance, nudging_inputs
from modelport.build.sources.watch import Watcher
from modelport.build.sources.work import estimate_work
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.core.forms import CallForm
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Case, Tensors
from modelport.runtime.core.tolerance import first_difference
from modelport.runtime.tasks.record import TaskRecord

T = TypeVar("T")
Metric: TypeAlias = Callable[[Tensors, Any], float]
LANGUAGE_MODEL = "language-model"  # What a step takes, in place of a framework, if it exports with a KV cache.


class SourceEntry(Protocol):
    """`declared` is the signature that a model file states, if it does. `framework` is what routes can take.

    `title` names the framework for the user. An entry inherits from this class, for the methods that have a default.
    """

    framework: str
    title: str
    declared: Signature | None

    def parameters(self) -> list[str]:
        """The names that a sample may use."""

    def whole_parameters(self) -> list[str]:
        """Those, and for a part of a larger model, the whole model's."""
        return self.parameters()

    def has_optional_inputs(self) -> bool:
        return False

    def take_packed(self, lists: Sequence[str]) -> None:
        """From now on these arguments, which the model takes as lists, are bound as `core.forms.pack` gives them."""
        raise InputError(f'The samples give "{lists[0]}" lists of several lengths. Give each equally many items.')

    def lift(self, samples: Iterable[Sample], has_state: bool) -> Lifted:
        """An entry that also takes as inputs what this one draws or remembers."""
        return Lifted(self)

    def give_written_inputs(self, samples: Iterable[Sample]) -> dict[str, str]:
        """From now on, each input that the model writes into is an output too. Gives the input of each such output."""
        return {}

    def initial_state(self) -> Tensors:
        """What a lifted entry knows of its state before the first call."""
        return {}

    def has_among_weights(self, array: Array) -> bool:
        """Whether this array holds only values of one of the model's own tensors."""
        return False

    def first_answer(self, inputs: Tensors) -> Tensors:
        """The answer of a model that has never been run."""
        return self(inputs)

    def bind(self, samples: Iterable[tuple[str, Any]]) -> Iterable[Tensors]:
        """Each (name, sample) as named arrays. The samples also fix how those arrays are nested for a call."""

    def __call__(self, inputs: Tensors) -> Tensors:
        """The reference answer."""

    def as_served(self) -> Callable[[Tensors], object]:
        """The call as the user would make it today, for timing."""
        return self

    def device_type(self) -> str:
        return "cpu"

    def on_cpu(self) -> SourceEntry:
        """For an exporter that cannot take a model on a GPU."""
        return self

    def fingerprint(self, folder: Path) -> str:
        """A hash of code and weights. The first call keeps them in `folder`, and later workers take them from there."""

    def hash_settings(self) -> str | None:
        """A hash of whatever decides the answers besides the fingerprint; None if that cannot be told."""
        return ""

    def size_bytes(self) -> int: ...

    def owner(self) -> object:
        """The object that holds the weights and settings. Two methods of one model have the same."""
        return self

    def weigh(self, inputs: Tensors, call: Callable[[Tensors], T]) -> tuple[T, float]:
        """Make a `call` that runs this entry on `inputs`. Gives its result, and its work in nominal seconds."""
        return call(inputs), estimate_work(self.size_bytes(), inputs)

    def switch_lengths(self) -> tuple[int, ...]:
        """The lengths past which its config changes its behaviour."""
        return ()

    def has_native_loop(self, signature: Signature) -> bool:
        """Whether it runs a loop outside Python. That could not be stopped, if a NaN or an infinity kept it going."""
        return False

    def is_defined_at(self, inputs: Tensors) -> bool:
        """False if a NaN or an infinity reaches a kernel that turns it into some finite value by accident."""
        return True

    def checking_sizes(self) -> contextlib.AbstractContextManager[object]:
        """While this lasts, inputs whose sizes do not fit each other raise, where a fast kernel might let them pass."""
        return contextlib.nullcontext()

    def check_copy(self, samples: Sequence[Tensors], gate: Gate) -> None:
        """Raises VerificationError if this entry runs a copy, and the user's own object gives other answers."""
        return

    def check_repeatable(self, samples: Sequence[Tensors], gate: Gate) -> None:
        """Raises VerificationError if the answer does not follow from the input, since nothing could be verified."""
        if name := first_difference(self(samples[0]), self(samples[0]), gate):
            raise VerificationError(
                f'The model is random at inference, or keeps hidden state: "{name}" differs between two runs on the '
                "same input.\n  Make that noise or state an input, so that an artifact can be verified."
            )

    def check_after_probes(self, first: Case, padded: Iterable[Case], gate: Gate) -> list[str]:
        """Raises if the probes have changed the model. Gives warnings; `padded` are probes padded on the right."""
        return []

    def watcher(self) -> Watcher | None:
        """What records the model's branches, where its code can be read."""
        return None

    def disturbances(self, thorough: bool) -> Sequence[Disturbance]:
        """Other ways to get an answer that is just as right. Unless `thorough`, only those that settle most cases."""
        return nudging_inputs(self, thorough)

    def locate(self, inputs: Tensors, computed: Callable[[], Iterable[Array]], tolerance: float) -> str:
        """The first layer whose output is not among the tensors that an artifact `computed`; "" if that is unknown."""
        return ""


@dataclass(frozen=True)
class Lifted:
    """`state` goes from an output to an input, if the model kept any to itself."""

    entry: SourceEntry
    state: dict[str, str] = field(default_factory=dict)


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


class ReferenceGenerator(Protocol):
    """The source's own ways to generate. Past each of `switch_lengths` tokens, its decoder behaves in another way."""

    switch_lengths: tuple[int, ...]

    def generate(
        self,
        inputs: Tensors,
        count: int,
        is_full: bool = False,
        seed: int | None = None,
        on_token: Callable[[], None] | None = None,
        with_times: bool = False,
    ) -> Array:
        """Up to `count` new tokens after the prompt, or if `is_full` exactly so many. With a `seed` it samples."""

    def generate_with_scores(self, inputs: Tensors, count: int) -> tuple[Array, Array]:
        """All tokens, with exactly `count` new ones, and the scores that each of those was chosen from."""

    def continue_spliced(self, ids: Array, image_embeds: Array, count: int) -> Array:
        """All tokens, with exactly `count` new ones, for a vision-language model whose images are encoded already."""

    def transcribe(self, features: Array) -> list[tuple[int, Array]]:
        """For each window of a long recording, its first frame and its tokens, with their prompt."""

    def scores(self, inputs: Tensors, tokens: Array, kept: int) -> Array:
        """Those that follow the last `kept` tokens, computed without a KV cache."""

    def openings(self) -> list[list[int]]:
        """Beginnings of many kinds of text, if it has a tokenizer."""


@dataclass(frozen=True)
class TaskOffer:
    """A `record` whose outputs, input and steps may still be open. If it `is_asked` for, a failure is an error.

    `reference(inputs, **options)` is what the user calls today, where there is such a thing, and `title` its name.
    `boxes` is what was stated of a detector's outputs: fields of BoxDecoding, and its `squash`.
    """

    record: TaskRecord
    reference: Callable[..., Any] | None = None
    title: str = ""
    is_asked: bool = False
    boxes: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class EntrySamples:
    """An entry is probed on up to `most` of the samples, if it `takes` their kind, and otherwise on the `made_up`."""

    takes: Callable[[Sample], bool]
    made_up: Sequence[Sample]
    most: int | None = None


@dataclass
class Source:
    """`samples` come from a model file's `get_samples`. `assets` write one file or folder each at the path given.

    Its `task` follows from `offer_task`, which is given the name that the user asked for, or from `described_task`.
    A file's own metadata may describe it too, as `stated_task`.
    """

    name: str
    entries: dict[str, SourceEntry]
    encoder: Encoder = field(default_factory=Encoder)
    samples: Callable[[], Any] | None = None
    metric: Metric | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    assets: Mapping[str, Callable[[Path], object]] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    state: dict[str, dict[str, str]] = field(default_factory=dict)
    forms: dict[str, CallForm] = field(default_factory=dict)
    whole: Whole | None = None
    hints: dict[str, Hint] = field(default_factory=dict)  # By the names of outputs.
    check_entry: Callable[[SourceEntry, Tensors], None] = lambda entry, inputs: None  # Raises, given a first sample.
    getters: tuple[str, ...] = ()  # The constants that are methods of the model.
    token_limit: int | None = None
    likely_axes: frozenset[tuple[str, int]] = frozenset()  # Dynamic if the model agrees, whatever the samples show.
    offer_task: Callable[[str | None], TaskOffer | None] | None = None
    described_task: Any = None
    stated_task: Mapping[str, Any] | None = None
    task: TaskOffer | None = None
    reference_generator: ReferenceGenerator | None = None
    entry_samples: dict[str, EntrySamples] = field(default_factory=dict)  # Where the entries take different kinds.


@dataclass(frozen=True)
class Context:
    """`entries` are those picked with `--entry`. A `borrowed` model is the caller's own object, in this process.

    `from_file` calls another function of the model file by name, and gives None if there is no such function.
    """

    entries: tuple[str, ...] = ()
    threads: int = 1
    borrowed: bool = False
    from_file: Callable[[str], Any] = lambda name: None
    device: str | None = None  # Where to put the model, if its framework can. None leaves it where it is.
