"""Probe one entry of the source model: infer its signature, and collect what the exact gate will check."""

import contextlib
import dataclasses
from collections.abc import Sequence
from pathlib import Path

from modelport.build.core.request import SourceRef
from modelport.build.reference.axes import infer_signature, narrow_signature, parse_overrides
from modelport.build.reference.binding import answer, weigh_sample
from modelport.build.reference.code import Code, describe_code, hash_code
from modelport.build.reference.generate import Generator
from modelport.build.reference.holdout import plan_answers, share_out
from modelport.build.reference.observation import outcomes
from modelport.build.reference.prepare import PreparedEntry
from modelport.build.reference.probes import Probe, Prober
from modelport.build.reference.reference import EntryReference, SharedSamples
from modelport.build.reference.stateful import allow_empty_state, with_latest_counters, without_counter_bounds
from modelport.build.reference.store import Kept, hash_cases, spread
from modelport.build.reference.tables import find_id_range
from modelport.build.samples.read import MADE_UP
from modelport.build.sources.source import Source
from modelport.runtime.core.admission import outside_table
from modelport.runtime.core.channels import measure_scales, write_scales
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import IdRange, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, Tensors, describe_shapes, dtype_name, read_case, write_case
from modelport.runtime.core.tolerance import first_difference

AFTER_PROBES = "after.npz"  # The first sample's answer once the probes had run.
# In nominal seconds. The exact gate runs as many samples as fit in the first, besides the probes.
_CHECK_WORK = 2.0
_LEAST_CALL_WORK = 0.02
_TIMING_WORK = 0.3
_LIKE_A_SAMPLE = 4  # Times the size of the largest.


class Exploration:
    """Writes all its files into `folder`. Only `real` samples, the user's own, can judge a lossy artifact."""

    def __init__(self, prepared: PreparedEntry, folder: Path, ref: SourceRef, real: bool) -> None:
        self._prepared, self._folder, self._ref, self._real = prepared, folder, ref, real
        self._entry, self._streams = prepared.entry, prepared.streams
        self._watcher = self._entry.watcher()

    def run(self, gate: Gate) -> EntryReference:
        prepared, few = self._prepared, self._prepared.few
        inputs = [read_case(kept.path).inputs for kept in few]
        patterns = with_latest_counters(inputs) if self._streams else inputs
        signature = self._input_signature(inputs, patterns)
        prober = Prober(self._entry, self._watcher, Generator(patterns, signature), self._folder)
        prober.choose_base(patterns[0])
        timed = self._typical_samples()
        middle = timed[len(timed) // 2]
        work = weigh_sample(self._entry, middle)
        typical = prober.first_work * middle.elements / max(few[0].elements, 1)
        affordable = max(0, int(_CHECK_WORK / max(typical, _LEAST_CALL_WORK)) - len(few))
        others = [kept for kept in prepared.kept if kept not in few][:affordable]
        checked = [self._answered(kept, prober) for kept in (*few, *others)]
        prober.explore([signature.sizes(each) for each in inputs], self._entry.switch_lengths())
        state = self._streams.initial if self._streams else {}
        axes = without_counter_bounds(prober.probed_axes(), signature, inputs[0], state)
        signature = Signature(signature.inputs, _outputs(prepared.first.outputs, prober), axes)
        warnings = self._check_behaviour(prober, gate)

        pairs = self._streams.pairs if self._streams else {}
        shared = share_out(checked, signature, pairs)
        wanted, expected_rows = plan_answers(prepared, checked, signature, work / max(middle.elements, 1))
        examples = self._examples(prober)
        code = describe_code(prober, self._watcher.conditions) if self._watcher else Code()
        sampled = [signature.sizes_of(shapes) for shapes in prepared.shapes]
        timing = spread(timed, min(max(int(_TIMING_WORK / work), 1), 8))
        return EntryReference(
            name=prepared.name,
            framework=self._entry.framework,
            title=self._entry.title,
            signature=signature,
            fingerprint=prepared.fingerprint + hash_cases([read_case(examples[0]), prepared.first]) + hash_code(code),
            checks=(*map(_as_check, checked), *prober.probes),
            examples=examples,
            timing=tuple(self._write(f"timing-{n}", read_case(kept.path).inputs) for n, kept in enumerate(timing)),
            golden=tuple(self._write(f"golden-{n}", each) for n, each in enumerate(prober.private_inputs())),
            scales=self._scales(checked, prober, signature),
            fixed_sizes={axis: size for axis, size in sampled[0].items() if all(s[axis] == size for s in sampled)},
            code=code,
            prober=prober.state(tuple(self._write(f"pattern-{n}", each) for n, each in enumerate(patterns))),
            shared=shared if self._real else SharedSamples(),
            expected_rows=expected_rows if self._real else 0,
            wanted=wanted,
            call_work=work,
            check_work=work * len(checked) + prober.work,
            warnings=tuple(warnings),
            ids={} if self._streams else self._id_ranges(prober, signature),
        )

    def _input_signature(self, inputs: Sequence[Tensors], patterns: Sequence[Tensors]) -> Signature:
        prepared, declared = self._prepared, self._entry.declared
        dynamic = _for_entry(self._ref.dynamic, inputs[0], prepared.source, prepared.captured)
        static = _for_entry(self._ref.static, inputs[0], prepared.source, prepared.captured)
        overrides = parse_overrides(dynamic, static, inputs[0])
        if declared:
            signature = narrow_signature(declared, overrides, prepared.shapes, patterns, self._accepts)
        else:
            others = [overrides.applied_to(shapes, prepared.shapes[0]) for shapes in prepared.other_shapes]
            signature = infer_signature(
                [*prepared.shapes, *others], patterns, self._accepts, overrides, prepared.varying
            )
        return allow_empty_state(signature, self._streams.initial) if self._streams else signature

    def _accepts(self, inputs: Tensors) -> bool:
        try:
            with self._entry.checking_sizes():
                if self._streams:
                    return self._streams.can_go_on(inputs, self._prepared.shapes)
                self._entry(inputs)
        except Exception:
            return False
        return True

    def _typical_samples(self) -> list[Kept]:
        """Some samples in order of size, without the extremes."""
        kept = self._prepared.kept
        typical = sorted([each for each in kept if each.group != MADE_UP] or kept, key=lambda each: each.elements)
        return spread(typical, 17)[1:-1] or typical

    def _answered(self, kept: Kept, prober: Prober) -> Kept:
        inputs, path = read_case(kept.path).inputs, self._folder / kept.path.name
        write_case(path, Case(inputs, answer(prober.observe_sample, kept.name, inputs)))
        return dataclasses.replace(kept, path=path)

    def _scales(self, checked: Sequence[Kept], prober: Prober, signature: Signature) -> Path:
        """Answers can grow with the size of the input, so the large probes do not count."""
        most = _LIKE_A_SAMPLE * max(kept.path.stat().st_size for kept in checked)
        alike = [p.path for p in prober.probes if p.design and p.design.is_ordinary and p.path.stat().st_size <= most]
        samples, others = ((read_case(path).outputs for path in paths) for paths in ([k.path for k in checked], alike))
        scales = measure_scales(samples, others, {spec.name: spec.shape for spec in signature.outputs})
        write_scales(self._folder / "scales.npz", scales)
        return self._folder / "scales.npz"

    def _id_ranges(self, prober: Prober, signature: Signature) -> dict[str, IdRange]:
        """A bound that follows a size, a mask or another input is no table's."""
        roles = prober.roles
        specs = [spec for spec in signature.inputs if roles[spec.name].kind == "integer"]
        shapes = sorted((p for p in prober.probes if p.kind == "shape"), key=lambda probe: probe.path.stat().st_size)
        varied = [p for p in prober.probes if p.design and (p.padding == "right" or p.design.integers == "lowest")]
        chosen = [*shapes[:1], *shapes[len(shapes) * 3 // 4 :][:1], *varied] if specs else []
        calls = [read_case(probe.path).inputs for probe in chosen]
        found = {spec.name: find_id_range(self._entry, spec, roles[spec.name], calls) for spec in specs}
        samples = [read_case(kept.path).inputs for kept in self._prepared.few]
        return {n: ids for n, ids in found.items() if ids and not any(outside_table(s[n], ids) for s in samples)}

    def _write(self, name: str, inputs: Tensors) -> Path:
        write_case(self._folder / f"{name}.npz", Case(inputs))
        return self._folder / f"{name}.npz"

    def _check_behaviour(self, prober: Prober, gate: Gate) -> list[str]:
        first, watcher = self._prepared.first, self._watcher
        padded = (read_case(probe.path) for probe in prober.probes if probe.padding == "right")
        warnings = self._entry.check_after_probes(first, padded, gate)
        after = watcher.observe(first.inputs)[0] if watcher else self._entry(first.inputs)
        write_case(self._folder / AFTER_PROBES, Case({}, after))
        # The probes ran on a copy whose code was compiled again. Either they left state in it, or the files differ.
        if watcher and first_difference(first.outputs, after, gate):
            for probe in prober.probes:
                with contextlib.suppress(Exception):
                    self._entry(read_case(probe.path).inputs)
            self._entry.check_after_probes(first, (), gate)
            if first_difference(first.outputs, (self._entry.watcher() or watcher).observe(first.inputs)[0], gate):
                raise InputError("The model's source files have changed since they were imported. Restart Python.")
            raise VerificationError(
                "The model keeps hidden state between calls: after inputs of other sizes or values, it answers the "
                "first sample differently.\n  Reset what it stores at the start of each call."
            )
        if watcher and watcher.failure:
            warnings.insert(0, f"The model's branches could not all be checked ({watcher.failure}).")
        return warnings

    def _examples(self, prober: Prober) -> tuple[Path, ...]:
        """Then come the probe that ran most, and ones that take other branches, for repairs that need them."""
        numbers = prober.history.dependent()
        by_path = {outcomes(run, numbers): path for path, run in reversed(prober.runs.items())}

        def true_outcomes(path: Path) -> int:
            return sum(each.outcome for n in numbers for each in prober.runs[path].observations.get(n, ())[:64])

        busiest = [max(prober.runs, key=true_outcomes)] if numbers else []
        return self._write("example", prober.example()), *busiest, *list(by_path.values())[::-1][: 6 * len(busiest)]


def _as_check(kept: Kept) -> Probe:
    return Probe(kept.path, f"{describe_shapes(read_case(kept.path).inputs)} from {kept.name}", "sample")


def _for_entry(flags: Sequence[str], inputs: Tensors, source: Source, captured: bool) -> list[str]:
    """With several entries, `--dynamic` and `--static` apply to those that have the input, or to the whole model."""
    others = [*source.entries.values()] if len(source.entries) > 1 else []
    others += [source.whole.entry] if source.whole and captured else []
    elsewhere = {name for entry in others for name in entry.parameters()} - set(inputs)
    return [flag for flag in flags if flag.partition(":")[0] not in elsewhere]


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
        specs.append(TensorSpec(name, dtype_name(array), tuple(shape)))
    return tuple(specs)
