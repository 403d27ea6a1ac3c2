"""How a call of the source becomes calls of an artifact, whose inputs and outputs are a fixed set of tensors."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors, as_array

ITEMS, LENGTHS = "items", "lengths_"
MAX_VARIANTS = 8


@dataclass(frozen=True)
class CallForm:
    """An entry may be a `variant_of` another, for calls with other inputs or `settings`. `parameters` are the source's.

    Lists in `one_by_one` are run an item at a time. `item_outputs` then have a name for each item, with `{}` for its
    number; the other outputs are joined. Lists in `packed` arrive padded, with their lengths along the axes given.
    `listed_outputs` come as `NAME.values` and `NAME.shapes`. With `kept_state`, the source kept its state to itself.
    Each output in `written` is what the source leaves in that input, which it writes into.
    """

    variant_of: str | None = None
    parameters: tuple[str, ...] = ()
    settings: dict[str, bool | str] = field(default_factory=dict)
    one_by_one: tuple[str, ...] = ()
    item_outputs: dict[str, str] = field(default_factory=dict)
    packed: dict[str, tuple[int, ...]] = field(default_factory=dict)
    listed_outputs: tuple[str, ...] = ()
    kept_state: bool = False
    written: dict[str, str] = field(default_factory=dict)


def as_calls(form: CallForm, arguments: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """The arguments of each call of the artifact."""
    lists = {name: value for name, value in arguments.items() if isinstance(value, list | tuple)}
    packed = {name: pack(name, lists[name], axes) for name, axes in form.packed.items() if name in lists}
    whole = {**arguments, **packed}
    split = [name for name in form.one_by_one if name in lists]
    counts = {len(lists[name]) for name in split}
    if 0 in counts or len(counts) > 1:
        raise InputError(f"{' and '.join(split)} must hold {'equally many items, and ' * len(split[1:])}at least one.")
    for number in range(max(counts, default=1)):
        yield whole | {name: lists[name][number : number + 1] for name in split}


def as_answer(form: CallForm, answers: Sequence[Tensors]) -> Tensors:
    """The source's outputs, from those of each call."""
    if not form.one_by_one:
        return _with_lists(answers[0], form.listed_outputs)
    groups: dict[str, list[str]] = {}
    for name in answers[0]:
        groups.setdefault(form.item_outputs.get(name, name).partition("{}")[0], []).append(name)
    joined = {}
    for names in groups.values():
        if names[0] not in form.item_outputs:
            joined[names[0]] = np.concatenate([each[names[0]] for each in answers])
            continue
        for number, each in enumerate(answers):
            joined |= {form.item_outputs[name].replace("{}", str(number)): each[name] for name in names}
    return joined


def pack(name: str, items: Sequence[Any], axes: Sequence[int]) -> Tensors:
    arrays = [as_array(each) for each in items]
    if not arrays:
        return {ITEMS: np.zeros(0, np.float32)}
    kinds = {(each.dtype, each.ndim, *(n for axis, n in enumerate(each.shape) if axis not in axes)) for each in arrays}
    if len(kinds) > 1 or max(axes, default=-1) >= arrays[0].ndim:
        free = f"their sizes along {list(axes)}" if axes else "their values"
        raise InputError(f'The items of "{name}" may differ only in {free}, as they did in the samples.')
    shapes = np.array([each.shape for each in arrays], np.int64)
    padded = np.zeros((len(arrays), *shapes.max(0)), arrays[0].dtype)
    for number, array in enumerate(arrays):
        padded[(slice(number, number + 1), *(slice(size) for size in array.shape))] = array
    return {ITEMS: padded} | {f"{LENGTHS}{axis}": shapes[:, axis].copy() for axis in axes}


def unpacked_item(packed: Mapping[str, Any], number: Any) -> Any:
    """One item of a listed output, for arrays of any library."""
    item = packed[ITEMS][number]
    for key in sorted(packed.keys() - {ITEMS}):
        item = item[(*[slice(None)] * int(key.removeprefix(LENGTHS)), slice(packed[key][number]))]
    return item


def as_listed_output(items: Sequence[Array], dtype: Any) -> list[Array]:
    """The values, and a row of sizes for each item. An item with fewer axes than another fills its row with -1."""
    rank = max((each.ndim for each in items), default=0)
    shapes = np.array([[*each.shape, *[-1] * (rank - each.ndim)] for each in items], np.int64)
    return [np.concatenate([np.zeros(0, dtype), *map(np.ravel, items)]), shapes.reshape(len(items), rank)]


def _with_lists(outputs: Tensors, listed: Sequence[str]) -> Tensors:
    found = {}
    for name, array in outputs.items():
        root, _, part = name.rpartition(".")
        if root not in listed:
            found[name] = array
        elif part == "values":
            shapes = [row[row >= 0] for row in outputs[f"{root}.shapes"]]
            pieces = np.split(array, np.cumsum([shape.prod() for shape in shapes], dtype=np.int64)[:-1])
            found |= {f"{root}.{number}": pieces[number].reshape(shape) for number, shape in enumerate(shapes)}
    return found
