"""Share the user's samples out, so that the final verdict comes from samples that nothing was tuned on."""

from __future__ import annotations

import math
import random
from collections.abc import Container, Sequence
from dataclasses import dataclass

from modelport.core.gate import MIN_HOLDOUT_ROWS
from modelport.core.signature import Signature
from modelport.core.tensors import Tensors
from modelport.samples.read import MADE_UP

MAX_SAMPLES = 384  # More would only make every step slower: 256 to judge on, and 64 each to calibrate and search.
_MAX_TUNING = 64
_MIN_GROUPS = 4


@dataclass(frozen=True)
class Roles:
    calibration: tuple[int, ...]
    search: tuple[int, ...]
    holdout: tuple[int, ...]


def count_rows(outputs: Tensors, signature: Signature, state: Container[str] = ()) -> int:
    """The rows or frames that one call gives the lossy gate to judge, in the output that has fewest."""
    counts = []
    for spec in [each for each in signature.outputs if each.name not in state] or signature.outputs:
        shape = outputs[spec.name].shape
        if shape:
            dynamic = [size for size, axis in zip(shape[1:], spec.shape[1:], strict=False) if isinstance(axis, str)]
            counts.append(shape[0] * math.prod(dynamic or shape[1:-1]))
    return min(counts, default=1)


def assign_roles(rows: Sequence[int]) -> Roles:
    """`rows` has each sample's count. The hold-out gets at least 40% of the samples, and enough rows if it can."""
    order = list(range(len(rows)))
    random.Random(0).shuffle(order)
    held = max(math.ceil(0.4 * len(order)), len(order) - 2 * _MAX_TUNING)
    while held < len(order) - 1 and sum(rows[index] for index in order[:held]) < MIN_HOLDOUT_ROWS:
        held += 1
    middle = held + math.ceil((len(order) - held) / 2)
    return Roles(tuple(order[held:middle]), tuple(order[middle:]), tuple(order[:held]))


def assign_roles_by_group(rows: Sequence[int], groups: Sequence[int | None]) -> Roles:
    """Calls of one recording are alike, so they share a role, if there are recordings enough for every role."""
    real = [index for index, group in enumerate(groups) if group != MADE_UP]
    distinct = list(dict.fromkeys(groups[index] for index in real))
    members = [[index for index in real if groups[index] == group] for group in distinct]
    if len(distinct) < _MIN_GROUPS:
        members = [[index] for index in real]
    roles = assign_roles([sum(rows[index] for index in each) for each in members])
    calibration, search, holdout = (
        [index for number in role for index in members[number]]
        for role in (roles.calibration, roles.search, roles.holdout)
    )
    return Roles(_thinned(calibration), _thinned(search), tuple(holdout))


def _thinned(indices: list[int]) -> tuple[int, ...]:
    return tuple(indices[:: max(1, math.ceil(len(indices) / _MAX_TUNING))])
