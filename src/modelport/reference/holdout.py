"""The source's answers to the samples that only a lossy candidate needs: to calibrate, to search and to be judged."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Sequence
from pathlib import Path

from modelport.core.errors import InputError
from modelport.core.gate import MIN_HOLDOUT_ROWS
from modelport.core.progress import tell
from modelport.core.signature import Signature
from modelport.core.tensors import Case, read_case, write_case
from modelport.reference.binding import answer
from modelport.reference.prepare import PreparedEntry
from modelport.reference.probes import Probe
from modelport.reference.reference import EntryReference, SharedSamples
from modelport.reference.roles import assign_roles_by_group, count_rows
from modelport.reference.store import Kept, hash_cases
from modelport.sources.source import SourceEntry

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


def answer_samples(entry: SourceEntry, reference: EntryReference, folder: Path) -> SharedSamples:
    checked = {probe.path.name: probe.path for probe in reference.checks if probe.kind == "sample"}
    answered: list[Kept] = []
    for kept in (reference.samples[number] for number in reference.wanted):
        tell(f"sample {len(answered) + 1} of {len(reference.wanted)}")
        case = read_case(checked.get(kept.path.name, kept.path))
        outputs = case.outputs or answer(entry, kept.name, case.inputs)
        answered.append(dataclasses.replace(kept, path=folder / kept.path.name))
        write_case(answered[-1].path, Case(case.inputs, outputs))
    return share_out(answered, reference.signature, reference.streams.pairs if reference.streams else {})


def share_out(answered: Sequence[Kept], signature: Signature, state: Container[str]) -> SharedSamples:
    rows = [_count_rows(kept, signature, state) for kept in answered]
    roles = assign_roles_by_group(rows, [kept.group for kept in answered])
    tuning = [answered[index] for index in (*roles.calibration, *roles.search)]
    return SharedSamples(
        calibration=tuple(answered[index].path for index in roles.calibration),
        search=tuple(answered[index].path for index in roles.search),
        holdout=tuple(Probe(answered[index].path, answered[index].name, "sample") for index in roles.holdout),
        holdout_rows=sum(rows[index] for index in roles.holdout),
        digest=hash_cases(read_case(kept.path) for kept in tuning),
        tuned_on=tuple(sorted({kept.group or 0 for kept in tuning})),
    )


def _count_rows(answered: Kept, signature: Signature, state: Container[str]) -> int:
    outputs = read_case(answered.path).outputs
    if list(outputs) != signature.output_names:
        raise InputError(f"The model's outputs for {answered.name} are not those for other samples. Return the same.")
    return count_rows(outputs, signature, state)
