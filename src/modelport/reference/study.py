"""Study one entry of the source model: run its samples, infer its signature, and probe it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import itertools
import linecache
import math
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from modelport.core.errors import InputError, VerificationError
from modelport.core.gate import MIN_HOLDOUT_ROWS, Gate
from modelport.core.request import SourceRef
from modelport.core.signature import Signature, TensorSpec
from modelport.core.tensors import Case, Tensors, describe_shapes, read_case, write_case
from modelport.core.tolerance import first_difference, largest_value
from modelport.reference.axes import Shapes, infer_signature, narrow_signature, parse_overrides
from modelport.reference.binding import Bound, answer, bind_samples, encode_samples
from modelport.reference.code import Code, describe_code
from modelport.reference.evidence import EntryReference
from modelport.reference.generate import Generator
from modelport.reference.observation import outcomes
from modelport.reference.parts import Movements
from modelport.reference.probes import Probe, Prober
from modelport.reference.roles import Roles, assign_roles_by_group, count_rows
from modelport.reference.stateful import allow_empty_state, thin_out, with_latest_counters, without_counter_bounds
from modelport.reference.store import Kept, spread, store_samples
from modelport.reference.streams import StreamRecorder
from modelport.samples.read import MADE_UP, Sample
from modelport.sources.source import Source
from modelport.sources.watch import Observed

if TYPE_CHECKING:
    from modelport.backends.torch.diagnose.coverage import Coverage

_CHECK_SECONDS = 2.0  # The exact gate runs as many samples as fit in this, besides the probes.
_TIMING_SECONDS = 0.3


class EntryStudy:
    """Stays alive after `run`, so that more probes can be made on request.

    The samples of a `captured` entry are the calls that the whole model made to it.
    """

    def __init__(self, source: Source, name: str, folder: Path, gate: Gate, captured: bool = False) -> None:
        self._source, self._name, self._folder, self._gate = source, name, folder, gate
        self._entry = source.entries[name]
        self._coverage: Coverage | None = None
        if self._entry.framework == "torch":
            from modelport.backends.torch.diagnose import coverage

            self._coverage = coverage.Coverage(cast(Any, self._entry))
        self._kept: list[Kept] = []
        self._captured = captured
        pairs = source.state.get(name)
        self._streams = StreamRecorder(self._entry, pairs, folder, captured) if pairs else None
        self.prober: Prober | None = None
        self.tuned_on: set[int] = set()  # The groups of the calibration and search samples.

    def bound(self, samples: Iterable[Sample]) -> Bound:
        """Each sample, with its label filled in, and its named arrays."""
        encoded = samples if self._captured else encode_samples(self._source.encoder, self._entry, samples)
        return self._streams.record(encoded) if self._streams else bind_samples(self._entry, encoded)

    def movements(self, signature: Signature) -> Movements:
        groups = sorted({kept.group for kept in self._kept if kept.group not in (None, MADE_UP)}, key=str)
        return {
            axis: tuple(frozenset(k.shapes[name][index] for k in self._kept if k.group == group) for group in groups)
            for name, index, axis in _dynamic_places(signature)
        }

    def labels(self) -> dict[str, Any]:
        return {kept.path.name: kept.label for kept in self._kept}

    def run(self, samples: Iterable[Sample], real: bool, ref: SourceRef, seconds: float, lossy: bool) -> EntryReference:
        """`real` says that the samples are the user's: only those can judge a lossy artifact.

        With `lossy`, `seconds` go on the source's answers to them, and more if the rows are too few.
        """
        streams, bound = self._streams, self.bound(samples)
        bound = thin_out(bound, lossy) if streams or self._captured else bound
        bound = itertools.chain(list(itertools.islice(bound, 1)), bound)  # The first may settle the declared dtypes.
        self._kept, shapes = store_samples(bound, self._entry.declared, self._folder, bool(streams))
        by_size = sorted(self._kept, key=lambda kept: kept.elements)
        # Probes are built round the first, for which an empty cache would be a poor start.
        few = sorted(spread(by_size, 6), key=lambda kept: any(0 in shape for shape in kept.shapes.values()))
        inputs = [read_case(kept.path).inputs for kept in few]
        self._reference(few[0], self._entry.first_answer)
        fingerprint = self._entry.fingerprint(self._folder)
        if self._coverage:
            from modelport.backends.torch.diagnose.behaviour import check_repeatable

            check_repeatable(cast(Any, self._entry), inputs[:2], self._gate)
        elif self._entry.framework == "tensorflow":
            from modelport.backends.tensorflow.diagnose.behaviour import check_stateless

            check_stateless(cast(Any, self._entry), inputs[0], self._gate)
        elif self._entry.framework.startswith("paddle"):
            self._check_repeatable(inputs[0])
        started = time.perf_counter()
        first = self._reference(few[0], self._entry)
        per_element = (time.perf_counter() - started) / max(few[0].elements, 1)
        dynamic, static = (
            _for_entry(flags, inputs[0], self._source, self._captured) for flags in (ref.dynamic, ref.static)
        )
        overrides = parse_overrides(dynamic, static, inputs[0])
        accepts, models = functools.partial(self._accepts, shapes), with_latest_counters(inputs) if streams else inputs
        if self._entry.declared:
            signature = narrow_signature(self._entry.declared, overrides, shapes, models, accepts)
        else:
            signature = infer_signature(shapes, models, accepts, overrides)
        if streams:
            signature = allow_empty_state(signature, streams.initial)
        prober = self.prober = self.make_prober(inputs, signature, self._folder)
        affordable = max(0, int(_CHECK_SECONDS / max(per_element * few[len(few) // 2].elements, 0.02)) - len(few))
        checked = [*few, *[kept for kept in self._kept if kept not in few][:affordable]]
        checks = [self._check(kept, prober) for kept in checked]
        prober.explore([signature.sizes(each) for each in inputs])
        axes = without_counter_bounds(prober.probed_axes(), signature, inputs[0], streams.initial if streams else ())
        signature = Signature(signature.inputs, _outputs(first.outputs, prober), axes)
        self._check_behaviour(first, prober)

        # Captured samples were limited by time already, and every part must share out the same runs.
        used, rows, usual = self._answer(checked, signature, (math.inf if self._captured else seconds) if lossy else 0)
        roles = assign_roles_by_group(rows, [kept.group for kept in used]) if real else Roles((), (), ())
        self.tuned_on = {used[index].group or 0 for index in (*roles.calibration, *roles.search)}
        examples = self._examples(prober)
        code = describe_code(prober, self._coverage.conditions) if self._coverage else Code()
        typical = [kept for kept in used if kept.group != MADE_UP] or used
        timed = spread(sorted(typical, key=lambda kept: kept.elements), 17)[1:-1] or typical
        count = int(_TIMING_SECONDS / max(per_element * timed[len(timed) // 2].elements, 1e-6))
        sampled = [{axis: each[name][i] for name, i, axis in _dynamic_places(signature)} for each in shapes]
        return EntryReference(
            name=self._name,
            framework=self._entry.framework,
            signature=signature,
            fingerprint=fingerprint + _hash_cases([examples[0], few[0].path]) + _hash_code(code.files),
            samples_hash=_hash_cases([used[index].path for index in (*roles.calibration, *roles.search)]),
            checks=(*checks, *prober.probes),
            calibration=tuple(used[index].path for index in roles.calibration),
            search=tuple(used[index].path for index in roles.search),
            holdout=tuple(Probe(used[index].path, used[index].name, "sample") for index in roles.holdout),
            holdout_rows=sum(rows[index] for index in roles.holdout),
            examples=examples,
            timing=tuple(kept.path for kept in spread(timed, min(max(count, 1), 8))),
            golden=tuple(self._write(f"golden-{n}", each) for n, each in enumerate(prober.private_inputs())),
            usual=usual,
            fixed_sizes={axis: size for axis, size in sampled[0].items() if all(s[axis] == size for s in sampled)},
            seconds_per_call=per_element * timed[len(timed) // 2].elements,
            size_bytes=self._entry.size_bytes(),
            code=code,
            streams=streams.streams(self._source.constants) if streams else None,
        )

    def make_prober(self, inputs: Sequence[Tensors], signature: Signature, folder: Path) -> Prober:
        observe = self._coverage.observe if self._coverage else lambda each: (self._entry(each), Observed())
        inputs = with_latest_counters(inputs) if self._streams else inputs
        return Prober(self._entry, observe, Generator(inputs, signature), inputs[0], folder)

    def _write(self, name: str, inputs: Tensors) -> Path:
        write_case(self._folder / f"{name}.npz", Case(inputs))
        return self._folder / f"{name}.npz"

    def _reference(self, kept: Kept, call: Any) -> Case:
        inputs = read_case(kept.path).inputs
        case = Case(inputs, answer(call, kept.name, inputs))
        write_case(kept.path, case)
        return case

    def _accepts(self, shapes: Sequence[Shapes], inputs: Tensors) -> bool:
        try:
            with self._checking_sizes():
                if self._streams:
                    return self._streams.can_go_on(inputs, shapes)
                self._entry(inputs)
        except Exception:
            return False
        return True

    def _checking_sizes(self) -> contextlib.AbstractContextManager[object]:
        """torch's fused attention takes keys and values of different lengths, and reads past the shorter."""
        if self._entry.framework != "torch":
            return contextlib.nullcontext()
        from torch.nn.attention import SDPBackend, sdpa_kernel

        plain: contextlib.AbstractContextManager[object] = sdpa_kernel(SDPBackend.MATH)
        return plain

    def _check_repeatable(self, inputs: Tensors) -> None:
        if name := first_difference(self._entry(inputs), self._entry(inputs), self._gate):
            raise VerificationError(
                f'The model is random at inference, or keeps hidden state: "{name}" differs between two runs on the '
                "same input.\n  Make that noise or state an input, so that an artifact can be verified."
            )

    def _check(self, kept: Kept, prober: Prober) -> Probe:
        case = self._reference(kept, prober.observe_sample)
        return Probe(kept.path, f"{describe_shapes(case.inputs)} from {kept.name}", "sample")

    def _check_behaviour(self, first: Case, prober: Prober) -> None:
        if self._coverage:
            from modelport.backends.torch.diagnose.behaviour import check_unchanged, describe_fast_path

            entry: Any = self._entry
            check_unchanged(entry, first.inputs, first.outputs, self._gate)
            # The probes ran on code that was compiled again from the files.
            if first_difference(first.outputs, self._coverage.observe(first.inputs)[0], self._gate):
                raise InputError("The model's source files have changed since they were imported. Restart Python.")
            if failure := self._coverage.failure:
                self._source.warnings.append(f"The model's branches could not all be checked ({failure}).")
            padded = (read_case(probe.path) for probe in prober.probes if "on the right" in probe.label)
            notes = (describe_fast_path(entry, case.inputs, case.outputs, self._gate) for case in padded)
            self._source.warnings += itertools.islice(filter(None, notes), 1)

    def _answer(
        self, answered: list[Kept], signature: Signature, seconds: float
    ) -> tuple[list[Kept], list[int], dict[str, float]]:
        """The samples that have the source's answer, once time is up; their rows; and each output's largest value."""
        used, rows, usual = list[Kept](), list[int](), dict.fromkeys(signature.output_names, 0.0)
        started = time.perf_counter()
        for kept in self._kept:
            if kept in answered:
                case = read_case(kept.path)
            elif time.perf_counter() - started < seconds * (1 if sum(rows) > 3 * MIN_HOLDOUT_ROWS else 3):
                case = self._reference(kept, self._entry)
            else:
                continue
            if list(case.outputs) != signature.output_names:
                raise InputError(
                    f"The model's outputs for {kept.name} are not those for other samples. Return the same."
                )
            used.append(kept)
            rows.append(count_rows(case.outputs, signature, self._streams.pairs if self._streams else ()))
            usual = {name: max(top, largest_value(case.outputs[name])) for name, top in usual.items()}
        return used, rows, usual

    def _examples(self, prober: Prober) -> tuple[Path, ...]:
        """Then come the probe that ran most, and ones that take other branches, for repairs that need them."""
        numbers = prober.history.dependent()
        by_path = {outcomes(run, numbers): path for path, run in reversed(prober.runs.items())}

        def true_outcomes(path: Path) -> int:
            return sum(each.outcome for n in numbers for each in prober.runs[path].observations.get(n, ())[:64])

        busiest = [max(prober.runs, key=true_outcomes)] if numbers else []
        return self._write("example", prober.example()), *busiest, *list(by_path.values())[::-1][: 6 * len(busiest)]


def _for_entry(flags: Sequence[str], inputs: Tensors, source: Source, captured: bool) -> list[str]:
    """With several entries, `--dynamic` and `--static` apply to those that have the input, or to the whole model."""
    others = [*source.entries.values()] if len(source.entries) > 1 else []
    others += [source.whole.entry] if source.whole and captured else []
    elsewhere = {name for entry in others for name in entry.parameters()} - set(inputs)
    return [flag for flag in flags if flag.partition(":")[0] not in elsewhere]


def _dynamic_places(signature: Signature) -> list[tuple[str, int, str]]:
    return [
        (spec.name, i, axis) for spec in signature.inputs for i, axis in enumerate(spec.shape) if isinstance(axis, str)
    ]


def _outputs(example: Tensors, prober: Prober) -> tuple[TensorSpec, ...]:
    """An output axis takes the name of the input axis that it equalled in every run."""
    specs = []
    for name, array in example.items():
        runs = [(sizes, shapes[name]) for sizes, shapes in prober.shapes if len(shapes.get(name, ())) == array.ndim]
        shape: list[int | str] = []
        for index, size in enumerate(array.shape):
            like = (axis for axis in prober.axes if all(sizes[axis] == seen[index] for sizes, seen in runs))
            fixed = all(seen[index] == size for _, seen in runs)
            shape.append(size if fixed else next(like, f"{name}_out_{index}"))
        specs.append(TensorSpec(name, array.dtype.name, tuple(shape)))
    return tuple(specs)


def _hash_cases(paths: Sequence[Path]) -> str:
    digest = hashlib.sha256()
    for case in map(read_case, paths):
        for name, array in (*case.inputs.items(), *case.outputs.items()):
            digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _hash_code(files: Sequence[str]) -> str:
    return hashlib.sha256("".join(line for file in files for line in linecache.getlines(file)).encode()).hexdigest()
