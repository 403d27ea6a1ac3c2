"""The source's answers to the samples that only a lossy candidate needs: to calibrate, to search and to be judged."""

import dataclasses
import math
import shutil
from collections.abc import Container, Mapping, Sequence
from pathlib import Path

from modelport.build.core.fidelity import Hint, Meaning
from modelport.build.reference.batches import answer_in_batches
from modelport.build.reference.copies import number_rows
from modelport.build.reference.outputs.classes import FEW_CLASSES, Shown, classes_shown, find_lacks
from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.prepare import PreparedEntry
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference, SharedSamples
from modelport.build.reference.roles import assign_roles_by_group, count_rows
from modelport.build.reference.rows import find_independent_rows
from modelport.build.reference.store import Kept, hash_cases
from modelport.build.reference.stretches import FAR_LOUDER, FAR_QUIETER, LOUDER, QUIETER, Stretcher
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import MIN_HOLDOUT_ROWS
from modelport.runtime.core.progress import tell
from modelport.runtime.core.row_mixing import IndependentRows
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import read_case, write_case

_WORK = 18.0  # Nominal seconds, for all entries together; and three times that while the rows are few.
_AMPLE_ROWS = 3 * MIN_HOLDOUT_ROWS


def plan_answers(
    prepared: PreparedEntry, checked: Sequence[Kept], signature: Signature, work_per_element: float
) -> tuple[tuple[int, ...], int]:
    """Which samples are worth running, and how many rows their hold-out will have, going by the `checked` ones."""
    state = prepared.streams.pairs if prepared.streams else {}
    known = {kept.path.name: _count_rows(kept, signature, state) for kept in checked}
    allowed = _WORK / len(prepared.source.entries)
    wanted, rows, work = list[int](), list[int](), 0.0
    for number, kept in enumerate(prepared.kept):
        is_affordable = work < allowed * (1 if sum(rows) > _AMPLE_ROWS else 3)
        # Captured samples were limited already, and every part must share out the same runs.
        if kept.path.name in known or is_affordable or prepared.captured:
            alike = min(checked, key=lambda each: abs(each.elements - kept.elements))
            wanted.append(number)
            rows.append(known.get(kept.path.name, known[alike.path.name]))
            work += 0 if kept.path.name in known else work_per_element * kept.elements
    roles = assign_roles_by_group(rows, [prepared.kept[number].group for number in wanted])
    return tuple(wanted), sum(rows[index] for index in roles.holdout)


def answer_samples(
    entry: SourceEntry, reference: EntryReference, hints: Mapping[str, Hint], folder: Path
) -> SharedSamples:
    """All that a lossy candidate is built with and judged on."""
    rows = find_independent_rows(entry, reference, folder)
    if not reference.shared.holdout:  # The samples are made up.
        return SharedSamples(meanings=find_meanings((), hints), rows=rows)
    state = reference.streams.pairs if reference.streams else {}
    answered = _answered(entry, reference, rows, folder)
    meanings = find_meanings((read_case(kept.path) for kept in answered), hints)
    shared = _share_out_distinct(answered, reference.signature, state, meanings)
    if shared.holdout_rows < MIN_HOLDOUT_ROWS:
        return dataclasses.replace(shared, rows=rows)
    held = [probe.path for probe in shared.holdout]
    stretcher = Stretcher(entry, reference, [kept.path for kept in answered], state.values(), folder)
    return dataclasses.replace(
        shared,
        rows=rows,
        stretches=sum((stretcher.stretch(held, gain) for gain in (LOUDER, QUIETER, FAR_LOUDER, FAR_QUIETER)), ()),
        louder=sum((each.paths for each in stretcher.stretch(shared.calibration, LOUDER)), ()),
        quieter=sum((each.paths for each in stretcher.stretch(shared.calibration, QUIETER)), ()),
    )


def _answered(entry: SourceEntry, reference: EntryReference, rows: IndependentRows | None, folder: Path) -> list[Kept]:
    checked = {probe.path.name: probe.path for probe in reference.checks if probe.kind == "sample"}
    wanted = [reference.samples[number] for number in reference.wanted]
    for name in (kept.path.name for kept in wanted if kept.path.name in checked):
        shutil.copyfile(checked[name], folder / name)
    others = [kept for kept in wanted if kept.path.name not in checked]
    for done, (kept, case) in enumerate(answer_in_batches(entry, reference, others, rows), 1):
        tell(f"sample {min(done, len(others))} of {len(others)}")
        write_case(folder / kept.path.name, case)
    return [dataclasses.replace(kept, path=folder / kept.path.name) for kept in wanted]


def share_out(checked: Sequence[Kept], signature: Signature, state: Container[str]) -> SharedSamples:
    """Give the samples their roles for drafts, which are never judged."""
    rows = [_count_rows(kept, signature, state) for kept in checked]
    roles = assign_roles_by_group(rows, [kept.group for kept in checked])
    return _in_roles(checked, rows, roles.calibration, roles.search, roles.holdout)


def _share_out_distinct(
    answered: Sequence[Kept], signature: Signature, state: Container[str], meanings: dict[str, Meaning]
) -> SharedSamples:
    """A copy has no role, and a sample that has a row in common with the hold-out is not tuned on."""
    samples, rows, numbers, seen = list[Kept](), list[int](), list[list[int]](), set[int]()
    for kept, own in zip(
        answered, number_rows((read_case(each.path) for each in answered), len(answered)), strict=True
    ):
        count = _count_rows(kept, signature, state)
        if fresh := set(own) - seen:
            samples.append(kept)
            rows.append(math.ceil(count * len(fresh) / len(own)))
            numbers.append(own)
            seen |= fresh
    shown = [classes_shown(read_case(kept.path), meanings) for kept in samples]
    roles = assign_roles_by_group(rows, [kept.group for kept in samples], list(map(_few_classes, shown)))
    held = {number for index in roles.holdout for number in numbers[index]}
    calibration = [index for index in roles.calibration if held.isdisjoint(numbers[index])]
    search = [index for index in roles.search if held.isdisjoint(numbers[index])]
    divided = _in_roles(samples, rows, calibration, search, roles.holdout)
    lacks = find_lacks(shown, meanings)
    return dataclasses.replace(divided, meanings=meanings, lacks=lacks, copies=len(answered) - len(samples))


def _few_classes(shown: Mapping[str, Shown]) -> frozenset[tuple[str, int]]:
    few = {name: each for name, each in shown.items() if len(each.classes) <= each.possible <= FEW_CLASSES}
    return frozenset((name, kind) for name, each in few.items() for kind in each.classes)


def _in_roles(
    samples: Sequence[Kept], rows: Sequence[int], calibration: Sequence[int], search: Sequence[int], held: Sequence[int]
) -> SharedSamples:
    tuning = [samples[index] for index in (*calibration, *search)]
    return SharedSamples(
        calibration=tuple(samples[index].path for index in calibration),
        search=tuple(samples[index].path for index in search),
        holdout=tuple(Probe(samples[index].path, samples[index].name, "sample") for index in held),
        holdout_rows=sum(rows[index] for index in held),
        digest=hash_cases(read_case(kept.path) for kept in tuning),
        tuned_on=tuple(sorted({kept.group or 0 for kept in tuning})),
    )


def _count_rows(answered: Kept, signature: Signature, state: Container[str]) -> int:
    outputs = read_case(answered.path).outputs
    if list(outputs) != signature.output_names:
        raise InputError(f"The model's outputs for {answered.name} are not those for other samples. Return the same.")
    return count_rows(outputs, signature, state)
