"""Bring one entry's samples into named arrays on disk, and tell whether it has been probed like this before."""

import contextlib
import copy
import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from modelport.build.core.request import SourceRef
from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.reference.axes import Place, Shapes
from modelport.build.reference.binding import Bound, answer, bind_samples, encode_samples
from modelport.build.reference.roles import most_samples
from modelport.build.reference.stateful import thin_out
from modelport.build.reference.store import Kept, hash_cases, spread, store_samples
from modelport.build.reference.streams import StreamRecorder
from modelport.build.samples.read import Sample
from modelport.build.sources.source import Source
from modelport.runtime.core.digest import digest
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, Tensors, read_case

_FEW = 6
_TIMED_CALLS = 3
_TIMING_SECONDS = 0.2


class PreparedEntry:
    """The samples of a `captured` entry are the calls that the whole model made to it.

    After `store`, `other_shapes` are those that the model's processor gives besides the samples'. `few` are samples
    of every size, and `first` is the model's answer to the first of them.
    """

    def __init__(self, source: Source, name: str, folder: Path, captured: bool) -> None:
        self.source, self.name, self.folder, self.captured = source, name, folder, captured
        self.entry = source.entries[name]
        pairs = source.state.get(name)
        self.streams = StreamRecorder(self.entry, pairs, folder, captured) if pairs else None
        self.kept: list[Kept] = []
        self.shapes: list[Shapes] = []
        self.other_shapes: list[Shapes] = []
        self.varying: frozenset[Place] = frozenset()  # Axes that vary in other variants of the entry.
        self._kinds: set[str] = set()
        self.few: list[Kept] = []
        self.first = Case({})
        self.fingerprint = ""
        self.can_be_cached = False

    def bound(self, samples: Iterable[Sample]) -> Bound:
        """Each sample, with its label filled in, and its named arrays."""
        encoded = samples if self.captured else encode_samples(self.source.encoder, self.entry, samples)
        return self.streams.record(encoded) if self.streams else bind_samples(self.entry, encoded)

    def _noting_kinds(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self._kinds.add(sample.kind)
            yield sample

    def store(self, samples: Iterable[Sample], gate: Gate, lossy: bool) -> None:
        bound = self.bound(self._noting_kinds(samples))
        if self.streams or self.captured:
            bound = thin_out(bound, lossy)
        bound = itertools.chain(list(itertools.islice(bound, 1)), bound)  # The first may settle the declared dtypes.
        declared, most = self.entry.declared, most_samples(gate)
        self.kept, self.shapes = store_samples(bound, declared, self.folder, most, bool(self.streams))
        by_size = sorted(self.kept, key=lambda kept: kept.elements)
        # Probes are built round the first, for which an empty cache would be a poor start.
        self.few = sorted(spread(by_size, _FEW), key=lambda kept: any(0 in shape for shape in kept.shapes.values()))
        inputs = [read_case(kept.path).inputs for kept in self.few[:2]]
        self.entry.check_copy(inputs, gate)
        answer(self.entry.first_answer, self.few[0].name, inputs[0])
        self.source.check_entry(self.entry, inputs[0])
        self.fingerprint = self.entry.fingerprint(self.folder)
        settings = self.entry.hash_settings()
        self.fingerprint += settings or ""
        self.can_be_cached = settings is not None
        self.entry.check_repeatable(inputs, gate)
        self.first = Case(inputs[0], answer(self.entry, self.few[0].name, inputs[0]))
        self.other_shapes = self._processor_shapes()

    def _processor_shapes(self) -> list[Shapes]:
        """Shapes that the processor can give and the model takes, where they vary an axis that the samples do not."""
        if self.captured or self.streams or not isinstance(self.source.encoder, ProcessorEncoder):
            return []
        found: list[Shapes] = []
        with contextlib.suppress(Exception):  # The entry may not be one that the processor feeds.
            dummy_samples = [
                each for each in self.source.encoder.dummy_samples() if each.kind in (*self._kinds, "image")
            ]
            samples = encode_samples(self.source.encoder, self.entry, dummy_samples)
            layout = copy.copy(self.entry)  # Binding tells an entry how its arguments are nested.
            for _, inputs in bind_samples(layout, samples):
                shapes = {name: array.shape for name, array in inputs.items()}
                is_alike = shapes.keys() == self.shapes[0].keys()
                if is_alike and _varying([*self.shapes, shapes]) != _varying(self.shapes):
                    self.entry(inputs)
                    found.append(shapes)
        return found

    def key(self, ref: SourceRef, real: bool) -> str:
        """The probes' cache key. It changes with all that they depend on, which the gate and the budget are not."""
        names = [(kept.name, kept.group) for kept in self.kept]
        shapes = self.shapes, self.other_shapes, sorted(self.varying)
        samples = names, hash_cases(map(_read, self.kept)), shapes
        flags = dataclasses.replace(ref, location=None, samples=None)
        state = self.source.state.get(self.name)
        first = hash_cases([self.first])
        calling = state, self.source.forms.get(self.name)
        return digest(self.name, self.fingerprint, samples, first, flags, calling, real, self.captured)

    def time_call(self, cases: Sequence[Path]) -> float:
        """The seconds that a typical call takes just now. It guides the search, and never what is verified."""
        inputs: Tensors = read_case(cases[len(cases) // 2]).inputs
        least, began = math.inf, time.perf_counter()
        for _ in range(_TIMED_CALLS):
            started = time.perf_counter()
            self.entry(inputs)
            least = min(least, time.perf_counter() - started)
            if time.perf_counter() - began > _TIMING_SECONDS:
                break
        return least


def _varying(shapes: Sequence[Shapes]) -> set[tuple[str, int]]:
    first = shapes[0]
    return {
        (name, n) for each in shapes for name in first for n, size in enumerate(each[name]) if size != first[name][n]
    }


def _read(kept: Kept) -> Case:
    return read_case(kept.path)
