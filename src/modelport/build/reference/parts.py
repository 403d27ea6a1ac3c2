"""A model of several parts: capture each one's inputs from runs of the whole, and name the axes that they share."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from modelport.build.encoders.encoder import Encoder
from modelport.build.reference.axes import Shapes, infer_signature, parse_overrides
from modelport.build.reference.binding import Bound, answer, bind_samples, encode_samples, weigh_sample
from modelport.build.reference.generate import Generator, ProbeDesign
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference, WholeRun
from modelport.build.reference.roles import most_samples
from modelport.build.reference.store import Kept, spread, store_samples
from modelport.build.samples.read import MADE_UP, Sample
from modelport.build.sources.source import Whole
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.nesting import leaves
from modelport.runtime.core.progress import tell
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Case, Tensors, describe_shapes, read_case, write_case

# For each axis of an entry, the sizes that it had in each run of the whole model.
Movements: TypeAlias = dict[str, tuple[frozenset[int], ...]]

_FEW = 6
_MAX_HELD_BYTES = 512 << 20  # Of captured calls. The runs beyond that are made again for each entry.
_WORK = 9.0  # Nominal seconds, for the runs of the whole model.
_ENOUGH_CALLS = 160  # With fewer, a part that gives one row a call could not be judged lossy.


class Parts:
    """`calls` is how often a run of the whole model calls each entry; it lacks those that are never called."""

    def __init__(self, whole: Whole, encoder: Encoder, dynamic: Sequence[str] = ()) -> None:
        self._whole, self._encoder, self._dynamic = whole, encoder, dynamic
        self._runs: list[Kept] = []
        self._captured: dict[Path, dict[str, list[Any]]] = {}
        self.calls: dict[str, float] = {}

    def reaches_several(self, samples: Iterable[Sample], streaming: Iterable[str]) -> bool:
        """Whether to capture at all. One part that is called once needs no more than the start of the whole model."""
        try:
            sample, inputs = next(self._bound(samples))
            calls = answer(lambda each: self._whole.capture(each)[1], sample.name, inputs)
        except (InputError, StopIteration):
            if self._whole.required:
                raise
            return False  # Then the samples are meant for the entries themselves.
        return self._whole.required or sum(map(len, calls.values())) > 1 or bool(calls.keys() & set(streaming))

    def run(self, samples: Iterable[Sample], folder: Path, lossy: bool) -> None:
        """Run samples of every size, and for a `lossy` candidate as many more as can be afforded."""
        folder.mkdir()
        kept, shapes = store_samples(self._bound(samples), None, folder, most_samples(Gate()))
        kept = [dataclasses.replace(each, group=number) for number, each in enumerate(kept)]
        few = spread(sorted(kept, key=lambda each: each.elements), _FEW)
        self._whole.entry.check_copy([read_case(few[0].path).inputs], Gate())
        few += self._resized(few[0], shapes)
        counts, work, held = Counter[str](), 0.0, 0
        if lossy and len(kept) > len(few):
            work = weigh_sample(self._whole.entry, few[len(few) // 2])
        for each in (*few, *(other for other in kept if other not in few)):
            scarce = len(counts) and max(counts.values()) < _ENOUGH_CALLS
            if each not in few and (not lossy or work * len(self._runs) > _WORK * (3 if scarce else 1)):
                break
            tell(f"run {len(self._runs) + 1} of the whole model")
            inputs = read_case(each.path).inputs
            outputs, calls = answer(self._whole.capture, each.name, inputs)
            write_case(each.path, Case(inputs, outputs))
            counts.update({name: len(seen) for name, seen in calls.items()})
            self._runs.append(each)
            if (held := held + _count_bytes(calls)) < _MAX_HELD_BYTES:
                self._captured[each.path] = calls
        self.calls = {name: count / len(self._runs) for name, count in counts.items()}
        for name in counts:
            self._whole.release(name)

    def _resized(self, origin: Kept, shapes: Sequence[Shapes]) -> Iterator[Kept]:
        """`origin` at other sizes of the whole model's `--dynamic` axes, so that the parts' axes are seen to move."""
        inputs = read_case(origin.path).inputs
        overrides = parse_overrides([flag for flag in self._dynamic if flag.partition(":")[0] in inputs], (), inputs)
        if not overrides.dynamic:
            return
        signature = infer_signature(shapes, [inputs], self._accepts, overrides)
        generator, sizes = Generator([inputs], signature), signature.sizes(inputs)
        asked = {spec.shape[i] for spec in signature.inputs for name, i in overrides.dynamic if name == spec.name}
        for axis in sorted(map(str, asked)):
            others = filter(signature.axes[axis].allows, (2 * sizes[axis], sizes[axis] + 1, sizes[axis] // 2))
            for size in dict.fromkeys(others):
                if self._accepts(resized := generator.make(ProbeDesign(sizes | {axis: size}))):
                    path = origin.path.with_name(f"resized-{axis}-{size}.npz")
                    write_case(path, Case(resized))
                    yield dataclasses.replace(origin, name=f"{origin.name} resized to {size}", path=path, label=None)

    def _accepts(self, inputs: Tensors) -> bool:
        try:
            self._whole.entry(inputs)
        except Exception:
            return False
        return True

    def samples(self, entry: str) -> Iterator[Sample]:
        for run in self._runs:
            held = self._captured.get(run.path, {}).pop(entry, None)
            calls = held or self._whole.capture(read_case(run.path).inputs)[1].get(entry, [])
            for index, data in enumerate(calls, 1):
                name = f"call {index} of {entry} for {run.name}" if calls[1:] else f"{entry} for {run.name}"
                yield Sample(name, "arrays", data, run.label, run.group)

    def runs(self) -> tuple[WholeRun, ...]:
        labels = (f"{describe_shapes(read_case(run.path).inputs)} from {run.name}" for run in self._runs)
        return tuple(
            (run.group or 0, Probe(run.path, label, "sample")) for run, label in zip(self._runs, labels, strict=True)
        )

    def _bound(self, samples: Iterable[Sample]) -> Bound:
        return bind_samples(self._whole.entry, encode_samples(self._encoder, self._whole.entry, samples))


def _count_bytes(calls: Mapping[str, list[Any]]) -> int:
    tensors = {id(leaf): leaf for _, leaf in leaves(calls, "")}
    return sum(getattr(leaf, "nbytes", 0) for leaf in tensors.values())


def movements_of(entry: EntryReference) -> Movements:
    groups = sorted({kept.group for kept in entry.samples if kept.group is not None} - {MADE_UP})
    sizes = [(kept.group, entry.signature.sizes_of(kept.shapes)) for kept in entry.samples]
    return {
        axis: tuple(frozenset(each[axis] for own, each in sizes if own == group) for group in groups)
        for axis in sizes[0][1]
    }


def share_axis_names(entries: Sequence[EntryReference], movements: Mapping[str, Movements]) -> list[EntryReference]:
    """Axes of different entries get one name if they had the same sizes in every run, and different names if not."""
    names: dict[tuple[frozenset[int], ...], str] = {}
    shared = []
    for entry in entries:
        renamed: dict[str, str] = {}
        for axis, sizes in movements.get(entry.name, {}).items():
            if len(set(itertools.chain(*sizes))) > 1:
                own = re.sub(r"\W", "_", f"{entry.name}_{axis}") if axis in names.values() else axis
                name = names.setdefault(sizes, own)
                if name not in (*renamed.values(), *entry.signature.axes):
                    renamed[axis] = name
        fixed = {renamed.get(axis, axis): size for axis, size in entry.fixed_sizes.items()}
        shared.append(dataclasses.replace(entry, signature=_renamed(entry.signature, renamed), fixed_sizes=fixed))
    return shared


def _renamed(signature: Signature, names: Mapping[str, str]) -> Signature:
    def specs(old: Iterable[TensorSpec]) -> tuple[TensorSpec, ...]:
        return tuple(
            dataclasses.replace(spec, shape=tuple(names.get(a, a) if isinstance(a, str) else a for a in spec.shape))
            for spec in old
        )

    axes = {names.get(name, name): axis for name, axis in signature.axes.items()}
    return Signature(specs(signature.inputs), specs(signature.outputs), axes)
