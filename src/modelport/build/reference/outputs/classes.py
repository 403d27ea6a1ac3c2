"""Which of a model's classes its samples show."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from modelport.build.core.fidelity import Meaning
from modelport.build.reference.outputs.answers import as_rows, is_real
from modelport.build.reference.outputs.decisions import choices, thresholds
from modelport.build.reference.outputs.missing import quietly
from modelport.runtime.core.tensors import Case

FEW_CLASSES = 20  # Samples that stand for the model's use would show every one of so few.

# "some" classes are always missing where there are many. With a "narrow" choice, an artifact's ranges may be too
# narrow for the rest. With "one" class, nothing shows that it tells classes apart at all.
Extent: TypeAlias = Literal["some", "narrow", "one"]


@dataclass(frozen=True)
class Lack:
    extent: Extent
    text: str


@dataclass(frozen=True)
class Shown:
    """The classes or labels that the source gives in one call's `rows`, of the `possible` ones. -1 is no label."""

    classes: frozenset[int]
    possible: int
    rows: int


def classes_shown(case: Case, meanings: Mapping[str, Meaning]) -> dict[str, Shown]:
    found = {}
    for name, meaning in meanings.items():
        array = case.outputs[name]
        if {"class", "threshold"} & set(meaning.decisions) and "neighbours" not in meaning.decisions and array.size:
            rows = as_rows(array, meaning.has_rows)
            with quietly():
                data = is_real(rows, case.inputs)
                if "class" in meaning.decisions:
                    kinds, possible = choices(rows, rows, data, meaning, True).kinds, rows.shape[meaning.axis]
                else:
                    kinds = thresholds(rows, rows, data, meaning).kinds
                    possible = 1 + (len(meaning.channels) or (rows.shape[meaning.axis] if meaning.axis else 1))
            if rows.ndim > 2 and not meaning.is_certain:  # Most such outputs are features, where any channel may lead.
                possible = min(possible, 2)
            found[name] = Shown(frozenset(np.unique(kinds).tolist()), possible, len(kinds))
    return found


def find_lacks(calls: Sequence[Mapping[str, Shown]], meanings: Mapping[str, Meaning]) -> tuple[Lack, ...]:
    lacks = []
    for name, meaning in meanings.items():
        if shown := [each[name] for each in calls if name in each]:
            seen = Counter(kind for each in shown for kind in each.classes)
            lack = _lack(name, meaning, frozenset(seen), shown[0].possible, sum(each.rows for each in shown))
            lone = [kind for kind, count in seen.items() if count == 1 and kind >= 0]
            if not lack and lone and len(seen) <= shown[0].possible <= FEW_CLASSES:
                # That sample can be calibrated on, or judged, but not both.
                lack = Lack("narrow", f'only one sample shows class {min(lone)} of "{name}"')
            lacks += [lack] if lack else []
    return tuple(lacks)


def _lack(name: str, meaning: Meaning, seen: frozenset[int], possible: int, rows: int) -> Lack | None:
    if not seen or len(seen) >= possible:
        return None
    has_classes = "class" in meaning.decisions
    if len(seen) == 1:
        side = "below" if -1 in seen else "above"
        what = f'only class {min(seen)} of "{name}"' if has_classes else f'"{name}" only {side} its threshold'
        if meaning.is_certain:
            return Lack("one", f"the samples show {what}")
        return Lack("narrow", f"the samples show {what}, if it holds scores") if has_classes or -1 in seen else None
    given, labels = len(seen - {-1}), possible - (not has_classes)
    if given == labels:
        return None
    by_chance = labels * (1 - math.exp(-rows / labels))
    text = f'the samples show {given} of the {labels} {"classes" if has_classes else "labels"} of "{name}"'
    if labels <= FEW_CLASSES and not meaning.channels:
        text += f", and lack {', '.join(str(each) for each in range(labels) if each not in seen)}"
    text += "" if meaning.is_certain else ", if it holds scores"
    is_narrow = labels <= FEW_CLASSES or (has_classes and meaning.is_certain and given < by_chance / 2)
    return Lack("narrow" if is_narrow else "some", text)
