"""What running the source model yields: all that the search needs to build, verify and time candidates."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from modelport.build.core.fidelity import Meaning
from modelport.build.reference.code import Code
from modelport.build.reference.outputs.classes import Extent, Lack
from modelport.build.reference.probes import Probe, ProberState
from modelport.build.reference.store import Kept
from modelport.build.reference.streams import Streams
from modelport.runtime.core.forms import CallForm
from modelport.runtime.core.gate import MIN_HOLDOUT_ROWS
from modelport.runtime.core.row_mixing import IndependentRows
from modelport.runtime.core.signature import IdRange, Signature
from modelport.runtime.generation.rules import is_language_model, is_vision_language_model

WholeRun: TypeAlias = tuple[int, Probe]  # With the group that its calls to the entries have.


@dataclass(frozen=True)
class Stretch:
    """Cases that go beyond the samples in one way. One that `is_far` beyond them rejects nothing, but is reported."""

    label: str
    paths: tuple[Path, ...]
    is_far: bool = False


@dataclass(frozen=True)
class SharedSamples:
    """The samples that have the source's answer, by role. `digest` hashes those that a step may see.

    `holdout_rows` is what the hold-out gives the lossy gate to judge, and `tuned_on` are the groups of the others.
    `stretches` are made from the hold-out, and `louder` and `quieter` from the calibration samples. `lacks` are the
    classes that the samples lack, and `copies` counts the near-copies that got no role. If it `is_made_up`, all
    this cannot show what eight bits would do to real inputs.
    """

    calibration: tuple[Path, ...] = ()
    search: tuple[Path, ...] = ()
    holdout: tuple[Probe, ...] = ()
    holdout_rows: int = 0
    digest: str = ""
    tuned_on: tuple[int, ...] = ()
    meanings: dict[str, Meaning] = field(default_factory=dict)
    stretches: tuple[Stretch, ...] = ()
    louder: tuple[Path, ...] = ()
    quieter: tuple[Path, ...] = ()
    rows: IndependentRows | None = None
    lacks: tuple[Lack, ...] = ()
    copies: int = 0
    is_made_up: bool = False

    def lack(self, extent: Extent) -> str | None:
        return next((each.text for each in self.lacks if each.extent == extent), None)


@dataclass(frozen=True)
class EntryReference:
    """One entry's reference. Paths are Case files. The exact gate runs the `checks`: some samples, then the probes.

    At first only the checked samples are `shared` out. The others are run when a lossy candidate needs them, and
    `expected_rows` is what the hold-out should have then. `scales` is a file with the outputs' usual scales, and
    `fixed_sizes` are the dynamic axes that all samples share. `fingerprint` hashes the model and its example.
    """

    name: str
    framework: str
    title: str
    signature: Signature
    fingerprint: str
    checks: tuple[Probe, ...]
    examples: tuple[Path, ...]
    timing: tuple[Path, ...]
    golden: tuple[Path, ...]
    scales: Path
    fixed_sizes: dict[str, int]
    code: Code
    prober: ProberState
    shared: SharedSamples
    expected_rows: int
    wanted: tuple[int, ...]  # The places of the samples that are shared out for a lossy candidate.
    call_work: float  # A typical call, and all the checks, in nominal seconds.
    check_work: float
    warnings: tuple[str, ...] = ()
    ids: dict[str, IdRange] = field(default_factory=dict)
    # The rest is found afresh in every run.
    key: str | None = None  # What its probes are kept under in the cache.
    samples: tuple[Kept, ...] = ()
    seconds_per_call: float = 0.0
    device: str = "cpu"
    size_bytes: int = 0
    streams: Streams | None = None
    form: CallForm | None = None
    calls: float = 1.0  # For each run of the whole model.
    large_integers: tuple[Probe, ...] = ()
    empty_axes: tuple[Probe, ...] = ()

    @property
    def check_seconds(self) -> float:
        """About what the source takes for all that the exact gate runs."""
        calls = self.check_work / self.call_work + (self.streams.chunks if self.streams else 0)
        return self.seconds_per_call * calls

    @property
    def holdout_seconds(self) -> float:
        """About what the source takes for the samples that a lossy candidate needs."""
        return self.seconds_per_call * len(self.wanted)

    @property
    def can_judge_lossy(self) -> bool:
        return self.why_unjudged() is None

    @property
    def copies(self) -> int:
        """The samples that are copies or near-copies of others."""
        return self.shared.copies + sum(kept.copies for kept in self.samples)

    def why_unjudged(self) -> str | None:
        """Why the samples cannot judge a lossy artifact, if they cannot."""
        if self.expected_rows >= MIN_HOLDOUT_ROWS:
            return self.shared.lack("one")
        reason = f"the hold-out has {self.expected_rows} rows or frames, and {MIN_HOLDOUT_ROWS} are needed"
        return reason + (f" ({self.copies} of the samples are copies or near-copies of others)" if self.copies else "")


@dataclass(frozen=True)
class Continuation:
    """A prompt, and up to `written` tokens that the source generated after it, perhaps with timestamps.

    One with a `seek` is the window of the long recording that begins at that frame.
    """

    path: Path
    label: str
    written: int
    with_times: bool = False
    seek: int | None = None
    has_images: bool = False


@dataclass(frozen=True)
class Continuations:
    """The continuations of one gate. `typical` has the inputs to time, and `problem` says why there can be none.

    `calibration` and `search` are calls of a language model, which `digest` hashes. Of all the text, the model made
    `own_share` itself. An image encoder is tuned on the `tiles`.
    """

    passages: tuple[Continuation, ...] = ()
    typical: Path | None = None
    calibration: tuple[Path, ...] = ()
    search: tuple[Path, ...] = ()
    digest: str = ""
    own_share: float = 0.0
    problem: str | None = None
    tiles: SharedSamples | None = None

    @property
    def has_long_recording(self) -> bool:
        return any(each.seek is not None for each in self.passages)


@dataclass(frozen=True)
class Reference:
    """`runs` are those of the whole model. Its inputs to the entries in `chained` were captured."""

    name: str
    entries: tuple[EntryReference, ...]
    constants: dict[str, Any]
    warnings: tuple[str, ...]
    versions: dict[str, str]
    runs: tuple[WholeRun, ...] = ()
    chained: tuple[str, ...] = ()

    @property
    def is_language_model(self) -> bool:
        return is_language_model([entry.name for entry in self.entries], self.constants)

    @property
    def takes_images(self) -> bool:
        return is_vision_language_model([entry.name for entry in self.entries], self.constants)

    def entry(self, name: str) -> EntryReference:
        return next(each for each in self.entries if each.name == name)

    @property
    def chain(self) -> tuple[Probe, ...]:
        """The runs that nothing was tuned on, if there are any, to verify the parts chained."""
        tuned_on = {group for name in self.chained for group in self.entry(name).shared.tuned_on}
        return tuple([run for group, run in self.runs if group not in tuned_on] or [run for _, run in self.runs])
