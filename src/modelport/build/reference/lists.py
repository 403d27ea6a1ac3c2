"""Find out how a model treats the items of a list: each by itself, or together."""

import copy
import dataclasses
import re
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from modelport.build.sources.layout import map_leaves
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.forms import CallForm, as_answer, as_calls
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Tensors, as_array
from modelport.runtime.core.tolerance import first_difference

Arguments: TypeAlias = dict[str, Any]

_LENGTHS_TRIED = (2, 3, 9)


def answer_to(entry: SourceEntry, arguments: Arguments) -> Tensors | None:
    twin = copy.copy(entry)  # Binding tells an entry how its arguments are nested.
    try:
        return twin.first_answer(next(iter(twin.bind([("", arguments)]))))
    except Exception:
        return None


def item_outputs(entry: SourceEntry, calls: Sequence[Arguments], lists: Sequence[str]) -> dict[str, str] | None:
    """None unless the source answers a list as it answers each of its items alone."""
    given = [name for name in lists if calls[0].get(name)]
    if not given:
        return {}
    form = CallForm(one_by_one=tuple(given))
    try:
        singles = [single for call in calls for single in as_calls(form, call)]
    except InputError:
        return None
    made_up = [_joined(singles, given, count) for count in _LENGTHS_TRIED]
    for call in (*made_up, *(each for each in calls if len(each[given[0]]) > 1)):
        whole, parts = answer_to(entry, call), [answer_to(entry, single) for single in as_calls(form, call)]
        answers = [each for each in parts if each is not None]
        if whole is None or len(answers) < len(parts):
            return None
        form = dataclasses.replace(form, item_outputs=form.item_outputs or _numbered(answers[0], whole))
        try:
            joined = as_answer(form, answers)
        except (ValueError, KeyError):
            return None
        if list(joined) != list(whole) or first_difference(whole, joined, Gate()):
            return None
    return form.item_outputs


def _joined(singles: Sequence[Arguments], lists: Sequence[str], count: int) -> Arguments:
    """A call with so many of these items. Those that come round again are changed, so that no two are the same."""
    picked = [singles[-1 - number % len(singles)] for number in range(count)]

    def item(number: int, name: str) -> Any:
        def changed(_: str, leaf: Any) -> Any:
            is_float = hasattr(leaf, "shape") and as_array(leaf).dtype.kind == "f"
            return leaf * (1 - 0.1 * (number // len(singles))) if is_float else leaf

        return map_leaves(picked[number][name][0], name, changed)

    return singles[0] | {name: [item(number, name) for number in range(count)] for name in lists}


def _numbered(single: Tensors, several: Tensors) -> dict[str, str]:
    """Where the item's number stands in each output's name."""
    found = {}
    for name in single:
        templates = (
            f"{name[: zero.start()]}{{}}{name[zero.end() :]}" for zero in re.finditer(r"(?<=[._])0(?=\.|$)", name)
        )
        for template in templates:
            if (second := template.replace("{}", "1")) in several and second not in single:
                found[name] = template
    return found


def ragged_axes(name: str, calls: Sequence[Arguments]) -> tuple[int, ...]:
    items = [item for call in calls for item in call.get(name) or ()]
    shapes = {tuple(np.shape(item)) if hasattr(item, "shape") else None for item in items}
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        raise InputError(
            f'The samples give "{name}" lists of several lengths, whose items affect each other and are not arrays of '
            "one rank. Give each sample equally many, or stack them into one array."
        )
    return tuple(axis for axis, sizes in enumerate(zip(*known, strict=True)) if len(set(sizes)) > 1)
