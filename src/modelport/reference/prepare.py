"""Bring one entry's samples into named arrays on disk, and tell whether it has been probed like this before."""

from __future__ import annotations

import dataclasses
import itertools
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from modelport.core.gate import Gate
from modelport.core.request import SourceRef
from modelport.core.tensors import Case, Tensors, read_case
from modelport.reference.axes import Shapes
from modelport.reference.binding import Bound, answer, bind_samples, encode_samples
from modelport.reference.stateful import thin_out
from modelport.reference.store import Kept, hash_cases, spread, store_samples
from modelport.reference.streams import StreamRecorder
from modelport.samples.read import Sample
from modelport.sources.source import Source
from modelport.system.cache import digest

_FEW = 6
_TIMED_CALLS = 3
_TIMING_SECONDS = 0.2


class PreparedEntry:
    """The samples of a `captured` entry are the calls that the whole model made to it.

    After `store`, `few` are samples of every size, and `first` is the model's answer to the first of them.
    """

    def __init__(self, source: Source, name: str, folder: Path, captured: bool) -> None:
        self.source, self.name, self.folder, self.captured = source, name, folder, captured
        self.entry = source.entries[name]
        pairs = source.state.get(name)
        self.streams = StreamRecorder(self.entry, pairs, folder, captured) if pairs else None
        self.kept: list[Kept] = []
        self.shapes: list[Shapes] = []
        self.few: list[Kept] = []
        self.first = Case({})
        self.fingerprint = ""
        self.can_be_cached = False

    def bound(self, samples: Iterable[Sample]) -> Bound:
        """Each sample, with its label filled in, and its named arrays."""
        encoded = samples if self.captured else encode_samples(self.source.encoder, self.entry, samples)
        return self.streams.record(encoded) if self.streams else bind_samples(self.entry, encoded)

    def store(self, samples: Iterable[Sample], gate: Gate, lossy: bool) -> None:
        bound = self.bound(samples)
        if self.streams or self.captured:
            bound = thin_out(bound, lossy)
        bound = itertools.chain(list(itertools.islice(bound, 1)), bound)  # The first may settle the declared dtypes.
        self.kept, self.shapes = store_samples(bound, self.entry.declared, self.folder, bool(self.streams))
        by_size = sorted(self.kept, key=lambda kept: kept.elements)
        # Probes are built round the first, for which an empty cache would be a poor start.
        self.few = sorted(spread(by_size, _FEW), key=lambda kept: any(0 in shape for shape in kept.shapes.values()))
        inputs = [read_case(kept.path).inputs for kept in self.few[:2]]
        answer(self.entry.first_answer, self.few[0].name, inputs[0])
        self.fingerprint = self.entry.fingerprint(self.folder)
        settings = self.entry.hash_settings()
        self.fingerprint += settings or ""
        self.can_be_cached = settings is not None
        self.entry.check_repeatable(inputs, gate)
        self.first = Case(inputs[0], answer(self.entry, self.few[0].name, inputs[0]))

    def key(self, ref: SourceRef, real: bool) -> str:
        """It changes with all that the probes depend on. The gate and the budget are not among that."""
        samples = [(kept.name, kept.group) for kept in self.kept], hash_cases(map(_read, self.kept)), self.shapes
        flags = dataclasses.replace(ref, location=None, samples=None)
        state = self.source.state.get(self.name)
        return digest(self.name, self.fingerprint, samples, hash_cases([self.first]), flags, state, real, self.captured)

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


def _read(kept: Kept) -> Case:
    return read_case(kept.path)
