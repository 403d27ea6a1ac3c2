"""Run a streaming entry over its samples, chunk by chunk, so that every later step sees real states."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.reference.axes import Shapes
from modelport.build.reference.binding import Bound, answer, bind_samples
from modelport.build.reference.initial_state import find_initial_state, is_placeholder, state_to_ship
from modelport.build.samples.read import MADE_UP, Sample
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import as_positional
from modelport.runtime.core.progress import tell
from modelport.runtime.core.state import Pairs, next_state
from modelport.runtime.core.tensors import Array, Case, Tensors, count_elements, is_float, read_case, write_case

CHUNKS = 300  # Some stream is run on for this long, round its own chunks, unless the source refuses.
_MAX_CHUNKS = 1200
_WORK = 60.0  # Nominal seconds, for the samples' own chunks; and as much again for running on.
_MAX_STATE = 1 << 24  # Elements. A cache with no limit of its own stops growing here.
_SMALL_STATE = 1 << 14
_AS_GIVEN = 16


class StreamRecorder:
    """Samples are chunks, in order. One that brings its own state, after one that did not, starts a new stream.

    So does a new `group`: another audio file, or another run of the whole model.
    """

    def __init__(self, entry: SourceEntry, declared: Pairs, folder: Path, captured: bool) -> None:
        self._entry, self._declared, self._folder, self._captured = entry, declared, folder, captured
        self._roots = {target.partition(".")[0] for target in declared.values()}
        self._recordings: list[list[Path]] = []
        self._last: Tensors = {}
        self._carried: Tensors = {}
        self._chunk_work = self._work = 0.0
        self.pairs: dict[str, str] = {}
        self.initial: Tensors = {}
        self._shipped: Tensors = {}

    def streams(self, constants: Mapping[str, Any]) -> Streams:
        chunk_seconds = _seconds_per_chunk(constants, read_case(self._recordings[0][0]).inputs, self.initial)
        write_case(self._folder / "initial.npz", Case(self.initial), compress=True)
        write_case(self._folder / "shipped.npz", Case(self._shipped), compress=True)
        recordings, initial = tuple(map(tuple, self._recordings)), self._folder / "initial.npz"
        return Streams(self.pairs, initial, recordings, chunk_seconds, self._folder / "shipped.npz")

    def record(self, samples: Iterable[Sample]) -> Bound:
        """Yields calls with their state filled in."""
        named = map(self._as_arguments, samples)
        if (first := next(named, None)) is None:
            return
        self.pairs, self.initial = find_initial_state(self._entry, self._declared, first)
        self._shipped = state_to_ship(self._entry, self._declared, first, self.initial)
        own: list[bool] = []
        groups: list[int | None] = []

        def completed(sample: Sample) -> Sample:
            own.append(any(name.partition(".")[0] in self._roots for name in sample.data if self._is_state(name)))
            groups.append(sample.group)
            return sample if own[-1] else dataclasses.replace(sample, data=sample.data | self.initial)

        for number, (sample, given) in enumerate(
            bind_samples(self._entry, map(completed, itertools.chain([first], named)))
        ):
            given |= {name: array for name, array in self.initial.items() if is_placeholder(given[name], array)}
            starts = not number or groups[-1] != groups[-2] or (own[-1] and not own[-2] and not self._captured)
            inputs = given if starts else given | self._carried
            try:
                self._step(sample.name, inputs, starts)
            except InputError:
                if starts or not own[-1]:
                    raise
                self._step(sample.name, inputs := given, starts=True)
            if self._captured:
                yield sample, given
            else:
                yield dataclasses.replace(sample, group=len(self._recordings)), inputs
                if own[-1] and inputs is not given and number < _AS_GIVEN:
                    yield dataclasses.replace(sample, group=MADE_UP), given
            if number + 1 >= _MAX_CHUNKS or self._work > _WORK or count_elements(self._carried) > _MAX_STATE:
                break
        if max(map(len, self._recordings)) < CHUNKS:
            yield from self._run_on()

    def _is_state(self, name: str) -> bool:
        return any(f"{target}.".startswith(f"{name}.") for target in self.initial)

    def _as_arguments(self, sample: Sample) -> Sample:
        data = sample.data
        if isinstance(data, Mapping):
            data = as_positional(data) or data
        if not isinstance(data, Mapping):
            values = data if isinstance(data, tuple | list) else (data,)
            names = self._entry.parameters()
            chunk = [name for name in names if name.partition(".")[0] not in self._roots]
            if len(values) > len(names):
                raise InputError(f"{sample.name} has {len(values)} arrays, but the model takes {', '.join(names)}.")
            data = dict(zip(chunk if len(values) <= len(chunk) else names, values, strict=False))
        return dataclasses.replace(sample, data={name: value for name, value in data.items() if value is not None})

    def _step(self, name: str, inputs: Tensors, starts: bool, finite: bool = False) -> None:
        done = sum(map(len, self._recordings))
        tell(f"chunk {done + 1}")
        if _is_milestone(done):  # Counting is slower than calling, and a chunk's work changes slowly.
            outputs, self._chunk_work = answer(lambda each: self._entry.weigh(each, self._entry), name, inputs)
        else:
            outputs = answer(self._entry, name, inputs)
        self._work += self._chunk_work
        if finite and not all(np.isfinite(array).all() for array in outputs.values() if is_float(array)):
            raise InputError(f"The model overflows at {name}.")
        if starts:
            self._recordings.append([])
        chunks = self._recordings[-1]
        new = {
            name: array
            for name, array in inputs.items()
            if starts or not (name in self.initial or _is_same(array, self._last[name]))
        }
        self._last, self._carried = inputs, next_state(self.pairs, outputs)
        if count_elements(self._carried) > _SMALL_STATE and not _is_milestone(len(chunks)):
            outputs = {name: array for name, array in outputs.items() if name not in self.pairs}
        chunks.append(self._folder / f"stream-{len(self._recordings)}-{len(chunks)}.npz")
        write_case(chunks[-1], Case(new, outputs))

    def _run_on(self) -> Bound:
        chunks, self._work = self._recordings[-1], 0.0
        for path in itertools.islice(itertools.cycle(tuple(chunks)), CHUNKS - len(chunks)):
            name, milestone = f"chunk {len(chunks) + 1} of the samples, repeated", _is_milestone(len(chunks))
            inputs = self._last | read_case(path).inputs | self._carried
            try:
                self._step(name, inputs, starts=False, finite=True)
            except InputError:
                return
            if milestone:
                yield Sample(name, "arrays", None, group=MADE_UP), inputs
            if self._work > _WORK or count_elements(self._carried) > _MAX_STATE:
                return

    def can_go_on(self, inputs: Tensors, shapes: Sequence[Shapes]) -> bool:
        """Whether the source takes these inputs as a chunk of some stream, and not just as one call.

        The state that comes back must fit the state that went in, and caches that grew together must stay together.
        """
        after = next_state(self.pairs, self._entry(inputs))
        together: dict[tuple[int, ...], int] = {}
        for name, array in after.items():
            for axis, size in enumerate(inputs[name].shape):
                seen = tuple(each[name][axis] for each in shapes)
                if together.setdefault(seen, size) != size if len(set(seen)) > 1 else array.shape[axis] != size:
                    return False
        return True


def _is_same(first: Array, second: Array) -> bool:
    return first is second or np.array_equal(first, second)


def _is_milestone(number: int) -> bool:
    return number & (number - 1) == 0


def _seconds_per_chunk(constants: Mapping[str, Any], inputs: Tensors, state: Tensors) -> float | None:
    """As stated; or else, for a waveform at a known rate, its length."""
    if isinstance(stated := constants.get("chunk_seconds"), int | float) and stated > 0:
        return float(stated)
    floats = [array for name, array in inputs.items() if name not in state and array.dtype.kind == "f" and array.ndim]
    rate = constants.get("sample_rate")
    is_waveform = len(floats) == 1 and (floats[0].ndim < 3 or floats[0].shape[1] == 1)
    return floats[0].shape[-1] / rate if is_waveform and isinstance(rate, int | float) and rate > 0 else None


@dataclass(frozen=True)
class Streams:
    """An entry's streams, as the source ran them. `initial` is a Case whose inputs are the state to start from.

    A chunk is a Case with the inputs that differ from the chunk before, but for the state, which only the first has.
    Large state is kept as an output only now and then. `shipped` is the initial state for the bundle, which has
    nothing of a sample's.
    """

    pairs: dict[str, str]
    initial: Path
    recordings: tuple[tuple[Path, ...], ...]
    chunk_seconds: float | None = None
    shipped: Path | None = None

    @property
    def chunks(self) -> int:
        return sum(map(len, self.recordings))
