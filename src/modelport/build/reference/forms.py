"""Find from the samples how an entry is called: with optional inputs, with switches, and with lists of any length."""

import copy
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelport.build.reference.axes import Place
from modelport.build.reference.lists import Arguments, answer_to, item_outputs, ragged_axes
from modelport.build.samples.gather import split_label
from modelport.build.samples.read import Sample
from modelport.build.sources.layout import is_numbers, map_leaves
from modelport.build.sources.source import Source, SourceEntry
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.forms import MAX_VARIANTS, CallForm, as_calls
from modelport.runtime.core.nesting import as_positional, flatten_inputs, nest

_CALLS_KEPT = 6  # Of each kind.


@dataclass(frozen=True)
class Pattern:
    """What one call gives: the flat names of its tensors, and its settings. A list of any length is one name."""

    names: frozenset[str]
    settings: tuple[tuple[str, bool | str], ...]

    @property
    def roots(self) -> set[str]:
        return {name.partition(".")[0] for name in self.names}


def arguments_of(sample: Sample, parameters: Sequence[str]) -> Arguments | None:
    """A sample's arguments, or None if it does not go to these parameters by their names or places."""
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


@dataclass(frozen=True)
class Variant:
    """One kind of call. `lists` are the arguments of any length, and `always` those that are given even if as None."""

    pattern: Pattern
    lists: tuple[str, ...]
    always: frozenset[str]

    def narrowed(self, arguments: Arguments) -> Arguments | None:
        """The call without the optional inputs that this variant lacks, if it then is one of its calls."""
        unwanted = _pattern(arguments, self.lists).roots - self.pattern.roots
        kept = {name: value for name, value in arguments.items() if name not in unwanted}
        kept |= dict.fromkeys(unwanted & self.always)
        return kept if _pattern(kept, self.lists) == self.pattern else None

    def calls_among(self, calls: Iterable[Arguments]) -> list[Arguments]:
        return list(filter(None, map(self.narrowed, calls)))


class Forms:
    """Gives the source an entry for each variant, and each entry its samples in the form that it takes."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._variants: dict[str, Variant] = {}
        self._varying: dict[str, frozenset[Place]] = {}

    def origin_of(self, name: str) -> str:
        """The entry whose samples this one has."""
        return self._source.forms.get(name, CallForm()).variant_of or name

    def varying_axes(self, name: str) -> frozenset[Place]:
        """The axes that vary in the samples of any variant. This one's own may be too few to show it."""
        return self._varying.get(self.origin_of(name), frozenset())

    def shaped(self, name: str, samples: Iterable[Sample]) -> Iterable[Sample]:
        return self._shaped(name, samples) if name in self._variants else samples

    def _shaped(self, name: str, samples: Iterable[Sample]) -> Iterator[Sample]:
        form = self._source.forms[name]
        for sample in samples:
            label = split_label(sample.data, form.parameters, False)[1]
            if narrowed := self._variants[name].narrowed(arguments_of(sample, form.parameters) or {}):
                for call in as_calls(form, narrowed):
                    yield dataclasses.replace(sample, data=call, label=sample.label if label is None else label)

    def find(self, name: str, samples: Iterable[Sample], are_at_hand: bool) -> None:
        """Samples that `are_at_hand` cost nothing to read."""
        entry = self._source.entries[name]
        form = dataclasses.replace(self._source.forms.get(name, CallForm()), parameters=tuple(entry.parameters()))
        if form.listed_outputs:
            self._source.forms[name] = form
        may_vary = are_at_hand or entry.has_optional_inputs() or bool(form.packed)
        calls = [] if entry.declared else _calls_that_may_vary(samples, form.parameters, may_vary)
        lists = tuple(form.packed or _varying_lists(entry, calls))
        variants = _find_variants(entry, calls, lists)
        if not calls or not (lists or variants[1:]):
            return
        by_item = [None if form.packed else item_outputs(entry, each.calls_among(calls), lists) for each in variants]
        if None not in by_item:
            form = dataclasses.replace(form, one_by_one=lists)
        else:
            form = dataclasses.replace(form, packed={each: ragged_axes(each, calls) for each in lists})
            entry.take_packed(lists)
        if listed := [each for each in form.written.values() if each.partition(".")[0] in lists]:
            raise InputError(
                f'The model writes into "{listed[0]}", an item of a list of any length. Write into a clone.'
            )
        self._varying[name] = _varying_axes(calls)
        fixed = set.intersection(*(set(each.pattern.settings) for each in variants))
        for number, variant in enumerate(variants):
            own = f"{name}-{number + 1}" if number else name
            self._source.entries[own], self._variants[own] = copy.copy(entry), variant
            self._source.forms[own] = dataclasses.replace(
                form,
                variant_of=name if number else None,
                settings=dict(each for each in variant.pattern.settings if each not in fixed),
                item_outputs=by_item[number] or {},
                written={output: each for output, each in form.written.items() if each in variant.pattern.names},
            )


def _find_variants(entry: SourceEntry, calls: Sequence[Arguments], lists: tuple[str, ...]) -> list[Variant]:
    """The variants that the samples show, and those besides that the source takes."""
    seen = list(dict.fromkeys(_pattern(call, lists) for call in calls))
    if len(seen) > MAX_VARIANTS:
        raise InputError(
            f"The samples call the model in {len(seen)} ways, with other inputs or settings, and the limit is "
            f"{MAX_VARIANTS}. Keep those that you will use."
        )
    always = frozenset(name for name in (calls[0] if calls else ()) if all(name in call for call in calls))
    variants = [Variant(pattern, lists, always) for pattern in _with_subsets(seen)]
    return [each for each in variants if each.pattern in seen or answer_to(entry, each.calls_among(calls)[0])]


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
        alike += [call] * (len(alike) < _CALLS_KEPT)
    return [call for alike in found.values() for call in alike]


def _varying_lists(entry: SourceEntry, calls: Sequence[Arguments]) -> list[str]:
    """A list that always holds one item counts only if the source shows that it takes more, as a detector does."""
    names = dict.fromkeys(name for call in calls for name, value in call.items() if _is_list(value))
    lengths = {name: {len(call[name]) for call in calls if _is_list(call.get(name))} for name in names}
    if varying := [name for name, seen in lengths.items() if len(seen) > 1]:
        return varying
    single = [name for name, seen in lengths.items() if seen == {1}]
    alike = [call for call in calls if _pattern(call, single) == _pattern(calls[0], single)]
    return single if single and item_outputs(entry, alike, single) is not None else []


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
