"""Inputs that the exporter never saw, with the source model's answers to them."""

from __future__ import annotations

import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from modelport.build.reference.endless import limited_lines
from modelport.build.reference.generate import Generator, Integers, Missing, Padding, ProbeDesign, Role
from modelport.build.reference.limits import WORK_PER_ELEMENT, Limits, Observe
from modelport.build.reference.observation import History, turn
from modelport.build.reference.texts import WORDINGS
from modelport.build.sources.source import SourceEntry
from modelport.build.sources.watch import Observed, Watcher
from modelport.runtime.core.progress import tell
from modelport.runtime.core.signature import Axis, Signature
from modelport.runtime.core.tensors import (
    Case,
    Tensors,
    count_elements,
    describe_shapes,
    is_float,
    read_case,
    write_case,
)

ProbeKind: TypeAlias = Literal["sample", "shape", "value", "gap"]

# A call's work, in nominal seconds. A quick model gets many more probes, since they cost nothing.
_TRIFLING_WORK = 0.002
_GROWN = 1.2
_QUICK_WORK = 0.02
_MODERATE_WORK = 0.2
_REDRAWN = 1000  # What each further draw adds to the seed.
_MOST_REDRAWS = 3
_LARGE_BATCH = 32  # Rows.
_ALL_BUT_SILENT = 1e-3
_FAINT = (1e-5, 1e-8)  # Where an epsilon counts, and where 1 + x is 1.
_MISSING: tuple[Missing, ...] = ("nan", "inf", "-inf")
_PADDINGS: dict[Padding, str] = {
    "right": "padding on the right",
    "left": "padding on the left",
    "holes": "gaps in the mask",
    "empty": "everything masked",
}
_INTEGERS: dict[Integers, str] = {
    "same": "one integer repeated",
    "repeated": "repeated integers",
    "sweep": "integers that the samples do not hold",
    "lowest": "the lowest integer",
    "negative": "negative integers",
}


@dataclass(frozen=True)
class Probe:
    """A Case file. `label` says in the user's words what its inputs are."""

    path: Path
    label: str
    kind: ProbeKind
    padding: Padding = "none"
    design: ProbeDesign | None = dataclasses.field(default=None, compare=False)  # A sample has none.


@dataclass(frozen=True)
class Probes:
    probes: tuple[Probe, ...]


@dataclass(frozen=True)
class ProberState:
    """What it takes to make more probes in another process. `patterns` are the samples that they are cut from."""

    patterns: tuple[Path, ...]
    signature: Signature
    roles: dict[str, Role]
    base: dict[str, int]
    base_work: float
    call_work: float
    steps: dict[str, int]
    reached: dict[str, tuple[int, float]]
    refused: tuple[str, ...]
    usually_finite: bool
    unbounded: tuple[str, ...]


class Prober:
    """`work` is what all its probes take, and `first_work` the sample that they start from, in nominal seconds."""

    def __init__(self, entry: SourceEntry, watcher: Watcher | None, generator: Generator, folder: Path) -> None:
        self._entry, self._generator, self._folder = entry, generator, folder
        self._observe: Observe = watcher.observe if watcher else lambda inputs: (entry(inputs), Observed())
        self._limits = Limits(entry, self._observe, generator, ProbeDesign({}))
        self.history = History()
        self.probes: list[Probe] = []
        self.shapes: list[tuple[dict[str, int], dict[str, tuple[int, ...]]]] = []
        self.signature, self.axes = generator.signature, dict(generator.signature.axes)
        self.runs: dict[Path, Observed] = {}
        self.work = self.first_work = 0.0
        self._tried: list[ProbeDesign] = []
        self._usually_finite = False
        self.call_work = 0.0

    @property
    def base(self) -> ProbeDesign:
        """The design that every probe is a variation of."""
        return self._limits.base

    @property
    def roles(self) -> dict[str, Role]:
        return self._generator.roles

    def choose_base(self, first: Tensors) -> None:
        limits, weigh = self._limits, self._entry.weigh
        work = self.first_work = weigh(first, self._entry)[1]
        self.call_work = max(work, WORK_PER_ELEMENT * count_elements(first))
        limits.base = ProbeDesign(self._generator.signature.sizes(first))
        for name, role in self.roles.items():
            if role.kind == "float" and first[name].ndim == 0 and self._sets_sizes(first, name, work):
                self.roles[name] = Role("factor")
        # At size 1, mixing up rows or reducing over the wrong axis goes unnoticed.
        for name, size in self.base.sizes.items():
            roomy = turn(self.base, name, 2)
            if size < 2 and self.call_work < _MODERATE_WORK and self.axes[name].allows(2) and limits.accepts(roomy):
                limits.base = roomy
                work = weigh(self._generator.make(roomy), self._entry)[1]
        limits.base_work = max(work, 1e-6)

    def _sets_sizes(self, first: Tensors, name: str, work: float) -> bool:
        doubled = first | {name: np.asarray(2 * first[name], first[name].dtype)}
        try:
            outputs, more = self._entry.weigh(doubled, self._entry)
        except Exception:
            return False
        return more > _GROWN * work or count_elements(outputs) > _GROWN * count_elements(self._entry(first))

    def state(self, patterns: tuple[Path, ...]) -> ProberState:
        limits = self._limits
        return ProberState(
            patterns=patterns,
            signature=dataclasses.replace(self._generator.signature, axes=self.axes),
            roles=self._generator.roles,
            base=dict(self.base.sizes),
            base_work=limits.base_work,
            call_work=self.call_work,
            steps=limits.steps,
            reached=limits.reached,
            refused=tuple(sorted(limits.refused)),
            usually_finite=self._usually_finite,
            unbounded=tuple(limits.unbounded),
        )

    @classmethod
    def resume(cls, entry: SourceEntry, state: ProberState, known: Iterable[Probe], folder: Path) -> Prober:
        """A prober that will not make the `known` probes of other sizes again."""
        generator = Generator([read_case(path).inputs for path in state.patterns], state.signature)
        generator.roles = dict(state.roles)
        prober = cls(entry, None, generator, folder)
        prober.call_work, prober._usually_finite = state.call_work, state.usually_finite
        limits = prober._limits
        limits.base, limits.base_work, limits.steps = ProbeDesign(state.base), state.base_work, state.steps
        limits.reached, limits.refused = dict(state.reached), set(state.refused)
        for probe in known:
            sizes = state.signature.sizes(read_case(probe.path).inputs)
            prober.shapes.append((sizes, {}))
            prober._tried += [ProbeDesign(sizes)] if probe.kind == "shape" else []
        return prober

    def add(self, design: ProbeDesign, what: str = "", kind: ProbeKind = "value") -> bool:
        """Run one probe and keep it. A probe that the source refuses, or has no answer to, does not count."""
        in_range = all(self.axes[name].allows(size) for name, size in design.sizes.items())
        if design in self._tried or not in_range or not self._limits.can_afford(design):
            return False
        self._tried.append(design)
        inputs = self._generator.make(design)
        try:
            tell(f"probe {len(self.probes) + 1}")
            outputs, run = self._limits.known_run(design) or self._observe(inputs)
        except Exception:
            return False
        if all(is_float(array) and array.size and np.isnan(array).all() for array in outputs.values()):
            return False
        finite = all(np.isfinite(array).all() for array in outputs.values() if is_float(array))
        if design == self.base:
            self._usually_finite = finite
        elif self._usually_finite and not finite and design.scale > 1:  # It overflowed.
            return False
        path = self._folder / f"probe-{len(self.probes)}.npz"
        write_case(path, Case(inputs, outputs))
        label = describe_shapes(inputs) + (f" with {what}" if what else "")
        self.probes.append(Probe(path, label, kind, design.padding, design))
        self.work += self._limits.work_of(design)
        self._record(design, inputs, outputs, run)
        self.runs[path] = run
        return True

    def observe_sample(self, inputs: Tensors) -> Tensors:
        outputs, run = self._observe(inputs)
        self._record(None, inputs, outputs, run)
        return outputs

    def _record(self, design: ProbeDesign | None, inputs: Tensors, outputs: Tensors, run: Observed) -> None:
        self.history.runs.append((design, run))
        self.shapes.append((self._generator.signature.sizes(inputs), {n: a.shape for n, a in outputs.items()}))

    def explore(self, sampled: Sequence[dict[str, int]], switch_lengths: Sequence[int]) -> None:
        """Build the standard probes, then aim more at each condition that they left one-sided."""
        self.add(self.base, kind="shape")
        extremes = {}
        for name, asked in self.axes.items():
            self.axes[name], extremes[name] = self._limits.explore(name, asked, [sizes[name] for sizes in sampled])
        for design in self._sizes(extremes):
            self.add(design, kind="shape")
        self._limits.forget_runs()
        for name, length in itertools.product([axis for axis in self.axes if axis != "batch"], switch_lengths):
            for near in (length, length + 1, length + length // 4 + 2):
                self.add(turn(self.base, name, near), kind="shape")
        for name, role in self._generator.roles.items():
            if role.kind == "integer":
                self._limits.widen_integers(name)
        for design, what in self._values(extremes):
            self.add(design, what)
        for design in self._padded(extremes):
            self.add(design, ", ".join(filter(None, (_describe(design), _PADDINGS["right"]))))
        for design in filter(self._is_handled, self._gaps()):
            self.add(design, _describe(design), kind="gap")
        for _ in range(4):
            stuck = list(self.history.one_sided(self.base, self.axes))[:8]
            if not any([self._turn(condition.number, condition.outcome) for condition in stuck]):  # noqa: C419
                break

    def _turn(self, number: int, outcome: bool) -> bool:
        added = 0
        for design in list(self.history.aims(number, self.base)):
            if abs(design.scale) + abs(design.shift) < 1e12 and self.add(design, _describe(design)):
                added += 1
                if any(each.outcome != outcome for each in self.history.runs[-1][1].observations.get(number, ())):
                    self._go_beyond(design)
                    return True
                if added == (8 if self.call_work < _QUICK_WORK else 2):
                    break
        return bool(added)

    def _go_beyond(self, design: ProbeDesign) -> None:
        """Right at a threshold the two sides of a branch may all but agree."""
        for name, size in design.sizes.items():
            if size > self.base.sizes[name]:
                self.add(turn(design, name, size + size // 2 + 1), kind="shape")

    def redraw(self, probe: Probe) -> None:
        """Another probe in place of one that decides nothing. Each is milder, since ties come with extremes."""
        design = probe.design or ProbeDesign(self.signature.sizes(read_case(probe.path).inputs))
        draws = design.seed // _REDRAWN
        if draws >= _MOST_REDRAWS:
            return
        seed = (design.seed + _REDRAWN + zlib.crc32(probe.path.name.encode()) % 100 * (not draws)) | 1
        design = dataclasses.replace(design, seed=seed)
        if design.silent == 1:
            design = dataclasses.replace(design, silent=0.0, scale=_ALL_BUT_SILENT)
        elif draws:
            design = dataclasses.replace(design, scale=abs(design.scale) ** 0.5, shift=design.shift / 2, silent=0.0)
        what = _describe(design) or "other values"
        self.add(design, what, "shape" if probe.kind == "sample" else probe.kind)

    def aim_at(self, sizes: Iterable[int]) -> None:
        """Probe either side of sizes that an exporter's warnings or guards mention, where none went that far.

        Arithmetic on a size can round differently at one size in fifty, so a quick model gets every small one.
        """
        for name in self.axes:
            for size in range(1, 129 if self.call_work < _TRIFLING_WORK else 0):
                self.add(turn(self.base, name, size), kind="shape")
            largest = max(seen[name] for seen, _ in self.shapes)
            for size in sorted(sizes)[-4:]:
                if size >= largest or self.call_work < _QUICK_WORK:
                    for near in (size, size + 1, size - 1, 2 * size + 1):
                        self.add(turn(self.base, name, near), kind="shape")

    def _sizes(self, extremes: dict[str, list[int]]) -> Iterator[ProbeDesign]:
        base, steps = self.base, self._limits.steps
        for name, size in base.sizes.items():
            step = steps.get(name, 1)
            near = range(-8, 18) if self.call_work < _QUICK_WORK else (1, 2 + size % 2) if size > 1 else (1, 2)
            for other in (*extremes[name], *(size + n * step for n in near)):
                yield turn(base, name, other)
            if self.call_work < _QUICK_WORK:
                yield from (turn(base, name, other) for other in (2, 3, 32, 64, 65, 128, 257))
        yield ProbeDesign({name: size + steps.get(name, 1) for name, size in base.sizes.items()})
        yield ProbeDesign({name: (extremes[name] or [size])[0] for name, size in base.sizes.items()})
        if self.call_work < _MODERATE_WORK:
            yield ProbeDesign({name: 2 * size for name, size in base.sizes.items()})
            if len(base.sizes) > 1 and max(base.sizes.values()) <= 16:  # Equal sizes can broadcast by mistake.
                yield ProbeDesign(dict.fromkeys(base.sizes, max(base.sizes.values())))
        if self.call_work < _QUICK_WORK:
            random = np.random.default_rng(0)
            for seed in range(1, 7):
                drawn = {n: int(random.integers(1, 3 * size // steps.get(n, 1) + 3)) for n, size in base.sizes.items()}
                yield ProbeDesign({name: count * steps.get(name, 1) for name, count in drawn.items()}, seed=seed)

    def _values(self, extremes: dict[str, list[int]]) -> Iterator[tuple[ProbeDesign, str]]:
        base, change, quick = self.base, dataclasses.replace, self.call_work < _QUICK_WORK
        names: dict[str, list[str]] = {}
        for name, role in self._generator.roles.items():
            names.setdefault("integer" if role.kind == "index" else role.kind, []).append(name)
        # Many rows at once reach more of a router's experts, and more of a vocabulary.
        longest = max(base.sizes, key=base.sizes.__getitem__, default=None)
        roomy = turn(base, longest, min(extremes[longest][1], 512)) if longest and extremes[longest] and quick else base
        if "float" in names:
            designs = [change(base, silent=1.0), change(base, silent=0.5), change(base, sign=-1)]
            designs += [change(base, scale=scale) for scale in (20.0, 1000.0, 0.01)]
            if quick:
                designs += [change(base, shift=shift) for shift in (3.0, -3.0)] + [change(base, sign=1)]
                designs += [change(base, sign=sign, scale=100.0) for sign in self._generator.unsampled_signs()]
                designs += [change(base, scale=scale) for scale in _FAINT]
                designs += [change(roomy, scale=scale, seed=seed) for seed, scale in enumerate((1.0, 4.0, 4.0, 30.0))]
                for name in names["float"][:4] if len(names["float"]) > 1 else ():
                    designs += [change(base, silent=1.0, only=name), change(base, scale=50.0, only=name)]
            yield from ((design, _describe(design)) for design in designs)
        if "integer" in names:
            for kind, what in _INTEGERS.items():
                for only in (None, *names["integer"][: 4 if len(names["integer"]) > 1 and quick else 0]):
                    yield change(roomy if kind == "sweep" else base, integers=kind, only=only), what
            yield change(roomy, integers="repeated", seed=1), _INTEGERS["repeated"]
            if quick and extremes.get("batch"):  # In a short row, no one id is averaged away.
                short = {name: (extremes[name] or [size])[0] for name, size in base.sizes.items()}
                yield ProbeDesign(short | {"batch": extremes["batch"][1]}, integers="sweep"), _INTEGERS["sweep"]
        if quick and extremes.get("batch") and names.keys() & {"float", "integer"}:
            # The other batches repeat the few samples, and each size comes once.
            large_batch = turn(base, "batch", min(extremes["batch"][1], _LARGE_BATCH))
            for seed, scale in ((1, 1.0), (3, 1.0), (5, 4.0), (7, 100.0)):
                design = change(large_batch, scale=scale if "float" in names else 1.0, integers="sweep", seed=seed)
                yield design, _describe(design) or "other values"
        for wording, what in WORDINGS.items() if "text" in names else ():
            yield change(roomy, wording=wording), what
        if names.keys() - {"float", "factor", "text", "seed"}:
            yield from ((self._with_padding(padding), what) for padding, what in _PADDINGS.items())

    def _with_padding(self, padding: Padding) -> ProbeDesign:
        has_rows = padding != "empty" and "batch" in self.base.sizes
        return dataclasses.replace(turn(self.base, "batch", 3) if has_rows else self.base, padding=padding)

    def _padded(self, extremes: dict[str, list[int]]) -> Iterator[ProbeDesign]:
        """The other probes of sizes and values mask nothing, so a quick model gets the far ones again with padding."""
        kinds = {role.kind for role in self._generator.roles.values()}
        if self.call_work >= _QUICK_WORK or not kinds & {"mask", "length"}:
            return
        rows = self._with_padding("right")
        for name, sizes in extremes.items():
            if sizes:
                yield turn(rows, name, min(sizes[1], _LARGE_BATCH) if name == "batch" else sizes[1])
        if "float" in kinds:
            yield dataclasses.replace(rows, silent=1.0)
            yield from (dataclasses.replace(rows, scale=scale) for scale in (0.01, 100.0))

    def _gaps(self) -> Iterator[ProbeDesign]:
        """A model may handle them in only one of its inputs, and then has no finite answer if all have them."""
        names = [name for name, role in self._generator.roles.items() if role.kind == "float"]
        is_quick = self.call_work < _QUICK_WORK
        if names and self._entry.has_native_loop(self._generator.signature):
            return
        for only in names[: 4 if is_quick else 2] if len(names) > 1 else [None] * len(names):
            for gap in _MISSING if is_quick else _MISSING[:2]:
                yield dataclasses.replace(self.base, gap=gap, only=only)

    def _is_handled(self, design: ProbeDesign) -> bool:
        """Whether the source has a finite answer. Integers alone would not show it if it had none."""
        inputs = self._generator.make(design)
        try:
            with limited_lines():
                floats = list(filter(is_float, self._entry(inputs).values()))
        except Exception:
            return False
        is_finite = bool(floats) and all(np.isfinite(array).all() for array in floats)
        return is_finite and self._entry.is_defined_at(inputs)

    def example(self) -> Tensors:
        """What exporters see. They treat sizes 0 and 1 specially, and may confuse axes of equal size."""
        design = self.base
        for name, size in self.base.sizes.items():
            step = self._limits.steps.get(name, 1)
            taken = {0, 1} | {other for axis, other in design.sizes.items() if axis != name}
            for other in (size + n * step for n in range(6)):
                if other not in taken and self.axes[name].allows(other):
                    design = turn(design, name, other) if self._limits.accepts(turn(design, name, other)) else design
                    break
        # With nothing masked, a model may drop its mask.
        padded = dataclasses.replace(design, padding="right", seed=100)
        has_mask = any(role.kind in ("mask", "length") for role in self._generator.roles.values())
        return self._generator.make(padded if has_mask and self._limits.accepts(padded) else design)

    def private_inputs(self) -> list[Tensors]:
        """Inputs for golden vectors, which hold nothing of the user's samples."""
        other = ProbeDesign({name: size + self._limits.steps.get(name, 1) for name, size in self.base.sizes.items()})
        designs = [dataclasses.replace(r, private=True, seed=seed) for seed in range(4) for r in (self.base, other)]
        usable = (r for r in designs if all(self.axes[n].allows(s) for n, s in r.sizes.items()))
        accepted = filter(self._limits.accepts, usable)
        return [self._generator.make(design) for design, _ in zip(accepted, range(2), strict=False)]

    def probed_axes(self) -> dict[str, Axis]:
        return {
            name: dataclasses.replace(axis, probed=tuple(sorted({sizes[name] for sizes, _ in self.shapes})))
            for name, axis in self.axes.items()
        }


def _describe(design: ProbeDesign) -> str:
    parts = [
        {1.0: "silence", 0.5: "silence in the first half"}.get(design.silent),
        {-1: "negative values", 1: "positive values"}.get(design.sign),
        {"nan": "some NaNs", "inf": "some infinities", "-inf": "some negative infinities"}.get(design.gap or ""),
        f"values scaled by {design.scale:.3g}" if design.scale != 1 else None,
        f"values shifted by {design.shift:.3g}" if design.shift else None,
    ]
    return ", ".join(filter(None, parts)) + (f' in "{design.only}"' if design.only else "")
