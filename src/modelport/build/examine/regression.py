"""What changed from one bundle to the next: its signature, its outputs and its speed."""

import copy
import dataclasses
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from modelport.build.examine.bench import Contender, timed_rounds
from modelport.build.reference.outputs.statistics import make_statistics
from modelport.build.verify.tally import Fidelity
from modelport.runtime.bundle.golden import compare_within, read_stored, tolerance_of
from modelport.runtime.bundle.manifest import ArtifactRecord, EntryRecord, Manifest
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.channels import scales_among
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.core.gate import GROSS_SNR_DB
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.tensors import Case, Tensors, describe_shapes
from modelport.runtime.core.tolerance import compare_exactly, compare_form
from modelport.runtime.model.load import open_checked

_BOTH_LOSSY_DB = 6.0  # Two artifacts that each meet the gate can err in opposite directions.
_TRIALS = 3
_ANSWERS_FOR_SCALES = 16
_LEAST_SECONDS = 5e-6  # Two processes differ by this much over the same call.


@dataclass(frozen=True)
class Changes:
    """Each list is empty if nothing changed. `slowdown` is the new bundle's time over the old one's."""

    signature: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    speed: tuple[str, ...] = ()
    slowdown: float | None = None
    inputs: int = 0

    @property
    def problems(self) -> tuple[str, ...]:
        return (*self.signature, *self.outputs, *self.speed)


@dataclass(frozen=True)
class Side:
    name: str
    bundle: Bundle
    record: ArtifactRecord

    @property
    def exact(self) -> ArtifactRecord | None:
        records = (self.record, *self.bundle.manifest.artifacts)
        return next((each for each in records if each.precision == "fp32" and each.status == "verified"), None)


def compare_bundles(
    new: Side, old: Side, samples: Mapping[str, list[Tensors]], threads: int | None, seconds: float, allowed: float,
    progress: Progress,
) -> Changes:  # fmt: skip
    """`samples` are real inputs, by entry. `allowed` is the slowdown that is let pass, as a share."""
    if signature := tuple(_signature_changes(new.bundle.manifest, old.bundle.manifest)):
        return Changes(signature)
    for side in (new, old):
        if side.record.status == "not-run":
            raise VerificationError(
                f"{side.record.name} of {side.name} is not-run, so nothing can be compared with it."
            )
    progress("Comparing the outputs")
    real = {entry: [Case(inputs) for inputs in samples.get(entry, ())] for entry in old.bundle.manifest.entries}
    golden = {entry: [*_golden(old, entry), *_golden(new, entry)] for entry in real}
    outputs = []
    if has_exact := bool(new.exact and old.exact):
        ours, theirs = (dataclasses.replace(side, record=side.exact or side.record) for side in (new, old))
        everything = {entry: [*real[entry], *_golden(theirs, entry), *_golden(ours, entry)] for entry in real}
        outputs += _output_changes(ours, theirs, everything, threads, None)
    if lossy := sum(side.record.precision != "fp32" for side in (new, old)):
        least = old.bundle.manifest.gate.min_snr - _BOTH_LOSSY_DB * (lossy - 1)
        # Golden inputs are noise, which a lossy artifact was never held to. Equal exact artifacts say more.
        least = GROSS_SNR_DB if has_exact and not samples else least
        outputs += _output_changes(new, old, {entry: real[entry] or golden[entry] for entry in real}, threads, least)
    timed = {entry: [case.inputs for case in real[entry][:8] or golden[entry][:1]] for entry in real}
    slowdown, is_slower = _slowdown(new, old, timed, threads, seconds, allowed, progress)
    speed = f"{new.record.name} takes {slowdown:.2f}× the time of {old.name}; {1 + allowed:.2f}× is allowed"
    return Changes(
        (), tuple(outputs), (speed,) * is_slower, slowdown, sum(len(real[entry]) + len(golden[entry]) for entry in real)
    )


def _signature_changes(new: Manifest, old: Manifest) -> Iterator[str]:
    for name in sorted(new.entries.keys() ^ old.entries.keys()):
        yield f'the entry "{name}" is {"new" if name in new.entries else "gone"}'
    for name in (name for name in old.entries if name in new.entries):
        now, then = _described(new.entries[name]), _described(old.entries[name])
        for part in (part for part in then if now[part][0] != then[part][0]):
            yield f"the {part} of {name} changed from {then[part][1]} to {now[part][1]}"
    for name in sorted(new.constants.keys() | old.constants.keys()):
        if name in old.constants and new.constants.get(name) != old.constants[name]:
            yield f'the constant "{name}" changed from {old.constants[name]!r} to {new.constants.get(name)!r}'


def _described(entry: EntryRecord) -> dict[str, tuple[object, str]]:
    """Each part as what is compared, and as words. An axis counts by its place and its bounds, not by its name."""
    signature = entry.signature
    axes = list(dict.fromkeys(axis for spec in signature.inputs for axis in spec.shape if isinstance(axis, str)))
    parts: dict[str, tuple[object, str]] = {}
    for part, specs in (("inputs", signature.inputs), ("outputs", signature.outputs)):
        shapes = [
            [a if isinstance(a, int) else (axes.index(a) if a in axes else -1,) for a in spec.shape] for spec in specs
        ]
        parts[part] = ([(spec.name, spec.dtype) for spec in specs], shapes), f"({'; '.join(map(str, specs))})"
    bounds = [str(signature.axes[axis]) for axis in axes]
    parts["axes"] = bounds, f"({', '.join(f'{axis} {span}' for axis, span in zip(axes, bounds, strict=True))})"
    return parts | {"state": (entry.state, str(entry.state))}


def _golden(side: Side, entry: str) -> list[Case]:
    return [read_stored(side.bundle, each.path) for each in side.record.golden if each.entry == entry]


def _output_changes(
    new: Side, old: Side, inputs: Mapping[str, Sequence[Case]], threads: int | None, min_snr: float | None
) -> list[str]:
    """With no `min_snr`, the exact gate applies."""
    ours, theirs = (open_checked(side.bundle, side.record, threads, with_golden=False) for side in (new, old))
    gate, problems = old.bundle.manifest.gate, {}
    for entry, cases in inputs.items():
        answers = [theirs.entry(entry)(**copy.deepcopy(case.inputs)) for case in cases]
        # Few answers cannot show a channel's scale. A golden vector brings its own.
        is_enough = len(answers) >= _ANSWERS_FOR_SCALES
        usual = scales_among(answers) if is_enough else {}
        answered = [Case(case.inputs, each) for case, each in zip(cases, answers, strict=True)]
        fidelity = Fidelity(gate, make_statistics(answered, {}) if is_enough and min_snr is not None else None)
        for case, expected in zip(cases, answers, strict=True):
            call = case.inputs
            try:
                got = ours.entry(entry)(**copy.deepcopy(call))
            except InputError as error:
                problems[entry, ""] = f"{entry} no longer takes {describe_shapes(call)}: {error}"
                break
            for name, array in expected.items():
                if min_snr is not None:
                    found = compare_form(array, got[name])
                elif (tolerance := tolerance_of(case, name)) is not None:
                    found = compare_within(array, got[name], gate, tolerance)
                else:
                    found = compare_exactly(array, got[name], gate, usual.get(name, ()))
                if found:
                    where = f'the output "{name}" of {entry} changed at {describe_shapes(call)}'
                    problems.setdefault((entry, name), f"{where}: {found.text.replace('the source', old.name)}")
            if min_snr is not None and not problems:
                fidelity.add(Case(call, expected), got)
        for output in fidelity.outputs():
            if output.snr_db is not None and output.snr_db < (min_snr or 0):
                problems[entry, output.name] = (
                    f'the output "{output.name}" of {entry} changed: {output.snr_db:.1f} dB SNR against {old.name}, '
                    f"where {min_snr:g} is asked for"
                )
            elif output.snr_db is None and (output.agreement or 0) < 1 - 2 * (1 - gate.min_agreement):
                problems[entry, output.name] = (
                    f'the output "{output.name}" of {entry} agrees in {output.agreement or 0:.1%} of its values'
                )
    return list(problems.values())


def _slowdown(
    new: Side, old: Side, inputs: dict[str, list[Tensors]], threads: int | None, seconds: float, allowed: float,
    progress: Progress,
) -> tuple[float, bool]:  # fmt: skip
    """It is beyond noise if three quarters of the paired rounds show it, and again each time in fresh processes."""
    contenders, medians = [Contender(side.name, side.bundle, side.record, inputs) for side in (new, old)], []
    for _ in range(_TRIALS):
        ours, theirs = (each.rounds for each in timed_rounds(contenders, threads, seconds, progress))
        ratios = [a.latency / b.latency for a, b in zip(ours, theirs, strict=True)]
        medians.append(statistics.median(ratios))
        excess = min(each.latency for each in ours) - min(each.latency for each in theirs)
        if statistics.quantiles(ratios)[0] <= 1 + allowed or excess < _LEAST_SECONDS:
            return medians[-1], False
    return statistics.median(medians), True
