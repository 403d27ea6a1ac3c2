"""Share the user's samples out, so that the final verdict comes from samples that nothing was tuned on."""

import math
import random
from collections.abc import Container, Hashable, Sequence
from dataclasses import dataclass

from modelport.build.samples.read import MADE_UP
from modelport.runtime.core.gate import MIN_HOLDOUT_ROWS, Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors

_USUAL_HOLDOUT = 256  # More would only make every step slower.
_MOST_HOLDOUT = 2000
_ROWS_PER_DROP = 10  # A drop of 1% shows in about a thousand rows.
_MAX_TUNING = 64
_MIN_GROUPS = 4


@dataclass(frozen=True)
class Roles:
    calibration: tuple[int, ...]
    search: tuple[int, ...]
    holdout: tuple[int, ...]


def most_samples(gate: Gate) -> int:
    """How many samples are kept. It takes more to show that a metric has hardly dropped."""
    needed = 0 if gate.max_drop is None else math.ceil(_ROWS_PER_DROP / max(gate.max_drop, 1e-9))
    return min(max(_USUAL_HOLDOUT, needed), _MOST_HOLDOUT) + 2 * _MAX_TUNING


def count_rows(outputs: Tensors, signature: Signature, state: Container[str] = ()) -> int:
    """The rows or frames that one call gives the lossy gate to judge, in the output that has fewest."""
    counts = []
    for spec in [each for each in signature.outputs if each.name not in state] or signature.outputs:
        shape = outputs[spec.name].shape
        if shape:
            dynamic = [size for size, axis in zip(shape[1:], spec.shape[1:], strict=False) if isinstance(axis, str)]
            counts.append(shape[0] * math.prod(dynamic or shape[1:-1]))
    return min(counts, default=1)


def assign_roles(rows: Sequence[int], classes: Sequence[frozenset[Hashable]] = ()) -> Roles:
    """`rows` has each sample's count. The hold-out gets at least 40% of the samples, and enough rows if it can.

    Of each of the `classes` that the samples have, the hold-out gets one, and calibration the next.
    """
    order = list(range(len(rows)))
    random.Random(0).shuffle(order)
    held = max(math.ceil(0.4 * len(order)), len(order) - 2 * _MAX_TUNING)
    while held < len(order) - 1 and sum(rows[index] for index in order[:held]) < MIN_HOLDOUT_ROWS:
        held += 1
    middle = held + math.ceil((len(order) - held) / 2)
    holdout, calibration, search = order[:held], order[held:middle], order[middle:]
    for kind in sorted(frozenset().union(*classes), key=repr):
        have = [[index for index in role if kind in classes[index]] for role in (holdout, calibration, search)]
        if not have[0] and (have[2] or len(calibration) > 1):
            giver = search if have[2] else calibration
            giver.remove(moved := (have[2] or have[1]).pop())
            holdout.append(moved)
        spare = [index for index in have[0] if len(classes[index]) == 1][1:]
        if not have[1] and (have[2] or spare):
            (search if have[2] else holdout).remove(moved := (have[2] or spare)[0])
            calibration.insert(0, moved)
            holdout += [search.pop()] if search and not have[2] else []
    return Roles(tuple(calibration), tuple(search), tuple(holdout))


def assign_roles_by_group(
    rows: Sequence[int], groups: Sequence[int | None], classes: Sequence[frozenset[Hashable]] = ()
) -> Roles:
    """Calls of one recording are alike, so they share a role, if there are recordings enough for every role."""
    real = [index for index, group in enumerate(groups) if group != MADE_UP]
    distinct = list(dict.fromkeys(groups[index] for index in real))
    members = [[index for index in real if groups[index] == group] for group in distinct]
    if len(distinct) < _MIN_GROUPS:
        members = [[index] for index in real]
    shown = [frozenset().union(*(classes[index] for index in each)) for each in members] if classes else []
    roles = assign_roles([sum(rows[index] for index in each) for each in members], shown)
    by_role = roles.calibration, roles.search, roles.holdout
    calibration, search, holdout = ([index for number in role for index in members[number]] for role in by_role)
    return Roles(_thinned(calibration), _thinned(search), tuple(holdout))


def _thinned(indices: list[int]) -> tuple[int, ...]:
    return tuple(indices[:: max(1, round(len(indices) / _MAX_TUNING + 0.2))])
