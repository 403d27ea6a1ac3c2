"""Find from the samples how an entry is called: with optional inputs, with switches, and with lists of any length."""

from __future__ import annotations

import copy
import dataclasses
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.core.errors import InputError
from modelport.core.forms import CallForm, as_answer, as_calls
from modelport.core.gate import Gate
from modelport.core.nesting import as_positional, flatten_inputs, nest
from modelport.core.tensors import Tensors, as_array
from modelport.core.tolerance import first_difference
from modelport.reference.axes import Place
from modelport.samples.gather import split_label
from modelport.samples.read import Sample
from modelport.sources.layout import is_numbers, map_leaves
from modelport.sources.source import Source, SourceEntry

MAX_VARIANTS = 8
_LISTS_TRIED = 6
_LENGTHS_TRIED = (2, 3, 9)

Arguments = dict[str, Any]


@dataclass(frozen=True)
class Pattern:
    """What one call gives: the flat names of its tensors, and its settings. A list of any length is one name."""

    names: frozenset[str]
    settings: tuple[tuple[str, bool | str], ...]

    @property
    def roots(self) -> set[str]:
        return {name.partition(".")[0] for name in self.names}


def arguments_of(sample: Sample, parameters: Sequence[str]) -> Arguments | None:
    """None if the sample does not go to these parameters by their names or places."""
    data = split_label(sample.data, parameters, False)[0] if sample.kind == "arrays" else None
    if isinstance(data, Mapping):
        data = as_positional(data) or data
    if isinstance(data, tuple | list) and len(data) <= len(parameters):
        data = dict(zip(parameters, data, strict=False))
    if not isinstance(data, Mapping):
        return None
    named = {str(key): value for key, value in data.items()}
    whole = {key: named.pop(key) for key in parameters if key in named} | nest(named)
    return whole if whole.keys() & set(parameters) else None


def _is_list(value: Any) -> bool:
    return type(value) in (list, tuple) and not is_numbers(value)


def _pattern(arguments: Arguments, lists: Iterable[str]) -> Pattern:
    names, settings = {name for name in lists if arguments.get(name) is not None}, {}

    def note(name: str, leaf: Any) -> None:
        if isinstance(leaf, bool | str):
            settings[name] = leaf
        elif leaf is not None:
            names.add(name)

    for name in arguments.keys() - names:
        map_leaves(arguments[name], name, note)
    return Pattern(frozenset(names), tuple(sorted(settings.items())))


def _narrowed(arguments: Arguments, pattern: Pattern, lists: Iterable[str]) -> Arguments | None:
    """The call without the optional inputs that this pattern lacks, if it then has that pattern."""
    unwanted = _pattern(arguments, lists).roots - pattern.roots
    narrowed = arguments | dict.fromkeys(unwanted)
    return narrowed if _pattern(narrowed, lists) == pattern else None


class Forms:
    """Gives the source an entry for each variant, and each entry its samples in the form that it takes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._patterns: dict[str, Pattern] = {}
        self._varying: dict[str, frozenset[Place]] = {}

    def varying_axes(self, name: str) -> frozenset[Place]:
        """Those that vary in the samples of any variant. This one's own may be too few to show it."""
        return self._varying.get(self.origin_of(name), frozenset())

    def origin_of(self, name: str) -> str:
        """The entry whose samples this one has."""
        return self._source.forms.get(name, CallForm()).variant_of or name

    def shaped(self, name: str, samples: Iterable[Sample]) -> Iterable[Sample]:
        return self._shaped(name, samples) if name in self._patterns else samples

    def _shaped(self, name: str, samples: Iterable[Sample]) -> Iterator[Sample]:
        form = self._source.forms[name]
        for sample in samples:
            given = arguments_of(sample, form.parameters) or {}
            label = split_label(sample.data, form.parameters, False)[1]
            if narrowed := _narrowed(given, self._patterns[name], (*form.one_by_one, *form.packed)):
                for call in as_calls(form, narrowed):
                    yield dataclasses.replace(sample, data=call, label=sample.label if label is None else label)

    def find(self, name: str, samples: Iterable[Sample], are_at_hand: bool) -> None:
        """Samples that `are_at_hand` cost nothing to read."""
        entry, stated = self._source.entries[name], self._source.forms.get(name, CallForm())
        parameters = entry.parameters()
        may_vary = are_at_hand or entry.has_optional_inputs() or bool(stated.packed)
        calls = _calls_that_may_vary(samples, parameters, may_vary)
        lists = list(stated.packed) or _varying_lists(calls)
        patterns = _with_subsets(list(dict.fromkeys(_pattern(call, lists) for call in calls)))
        if stated.listed_outputs:
            self._source.forms[name] = dataclasses.replace(stated, parameters=tuple(parameters))
        if not calls or not (lists or patterns[1:]):
            return
        form = dataclasses.replace(stated, parameters=tuple(parameters))
        variants = []
        for pattern in patterns:
            own = [each for call in calls if (each := _narrowed(call, pattern, lists))]
            is_sampled = any(_pattern(call, lists) == pattern for call in calls)
            if is_sampled or _answer(entry, own[0]) is not None:
                variants.append((pattern, own))
        if len(variants) > MAX_VARIANTS:
            raise InputError(
                f"The samples call the model in {len(variants)} ways, with other inputs or settings, and the limit is "
                f"{MAX_VARIANTS}. Keep those that you will use."
            )
        self._add(name, form, lists, variants)
        self._varying[name] = _varying_axes(calls)

    def _add(
        self, name: str, form: CallForm, lists: list[str], variants: list[tuple[Pattern, list[Arguments]]]
    ) -> None:
        entry = self._source.entries[name]
        by_item = [None if form.packed else _item_outputs(entry, own, lists) for _, own in variants]
        if lists and None not in by_item:
            form = dataclasses.replace(form, one_by_one=tuple(lists))
        elif lists:
            calls = [call for _, own in variants for call in own]
            if not form.packed and all(len(call[each]) == 1 for call in calls for each in lists if call.get(each)):
                return  # Nothing shows that the model takes more than one item.
            form = dataclasses.replace(form, packed={each: _ragged_axes(each, calls) for each in lists})
            entry.take_packed(lists)
        fixed = set.intersection(*(set(pattern.settings) for pattern, _ in variants))
        for number, (pattern, _) in enumerate(variants):
            own_name = f"{name}-{number + 1}" if number else name
            self._source.entries[own_name], self._patterns[own_name] = copy.copy(entry), pattern
            self._source.forms[own_name] = dataclasses.replace(
                form,
                variant_of=name if number else None,
                settings=dict(each for each in pattern.settings if each not in fixed),
                item_outputs=by_item[number] or {},
            )


def _calls_that_may_vary(samples: Iterable[Sample], parameters: Sequence[str], may_vary: bool) -> list[Arguments]:
    """A few of each shape of call. Most models' first sample shows that the others need not be read."""
    found: dict[object, list[Arguments]] = {}
    for sample in samples:
        if (call := arguments_of(sample, parameters)) is None:
            return []
        pattern = _pattern(call, ())
        is_plain = not pattern.settings and not any(each is None or _is_list(each) for each in call.values())
        if is_plain and not may_vary and not found:
            return []
        alike = found.setdefault(pattern, [])
        alike += [call] * (len(alike) < _LISTS_TRIED)
    return [call for alike in found.values() for call in alike]


def _varying_lists(calls: Sequence[Arguments]) -> list[str]:
    """A list that always holds one item may be a detector's, which takes any number."""
    names = dict.fromkeys(name for call in calls for name, value in call.items() if _is_list(value))
    lengths = {name: {len(call[name]) for call in calls if _is_list(call.get(name))} for name in names}
    return [name for name, seen in lengths.items() if len(seen) > 1 or seen == {1}]


def _varying_axes(calls: Sequence[Arguments]) -> frozenset[Place]:
    sizes: dict[Place, set[int]] = {}
    for name, leaf in (each for call in calls for each in flatten_inputs(call).items()):
        for axis, size in enumerate(getattr(leaf, "shape", ())):
            sizes.setdefault((name, axis), set()).add(size)
    return frozenset(place for place, seen in sizes.items() if len(seen) > 1)


def _with_subsets(seen: list[Pattern]) -> list[Pattern]:
    """The fullest comes first. While they are few, optional inputs are also left out in ways that no sample shows."""
    seen = sorted(seen, key=lambda each: -len(each.names))
    optional = sorted({root for each in seen for root in each.roots if not all(root in other.roots for other in seen)})
    subsets = [
        dataclasses.replace(each, names=frozenset(name for name in each.names if name.partition(".")[0] not in dropped))
        for each in seen
        for count in range(len(optional[:3]) + 1)
        for dropped in itertools.combinations(optional, count)
    ]
    every = list(dict.fromkeys([*seen, *subsets]))
    return every if len(every) <= MAX_VARIANTS else seen


def _answer(entry: SourceEntry, arguments: Arguments) -> Tensors | None:
    twin = copy.copy(entry)  # Binding tells an entry how its arguments are nested.
    try:
        return twin.first_answer(next(iter(twin.bind([("", arguments)]))))
    except Exception:
        return None


def _item_outputs(entry: SourceEntry, calls: Sequence[Arguments], lists: Sequence[str]) -> dict[str, str] | None:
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
        whole, parts = _answer(entry, call), [_answer(entry, single) for single in as_calls(form, call)]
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


def _ragged_axes(name: str, calls: Sequence[Arguments]) -> tuple[int, ...]:
    items = [item for call in calls for item in call.get(name) or ()]
    shapes = {tuple(np.shape(item)) if hasattr(item, "shape") else None for item in items}
    known = [shape for shape in shapes if shape is not None]
    if len(known) < len(shapes) or len(set(map(len, known))) > 1:
        raise InputError(
            f'The samples give "{name}" lists of several lengths, whose items affect each other and are not arrays of '
            "one rank. Give each sample equally many, or stack them into one array."
        )
    return tuple(axis for axis, sizes in enumerate(zip(*known, strict=True)) if len(set(sizes)) > 1)
