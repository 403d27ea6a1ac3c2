"""How flat, named tensors are nested into the arguments of one call."""

from __future__ import annotations

import copy
import dataclasses
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import as_positional, children, flatten_inputs, nest
from modelport.runtime.core.tensors import Tensors, as_array

_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


class Slot:
    """Where the input `name` goes. `number` says that the samples gave a Python number there."""

    # Not a dataclass, which would count as nesting.
    def __init__(self, name: str, number: bool) -> None:
        self.name, self.number = name, number


@dataclass(frozen=True)
class Layout:
    """`arguments` hold Slots, and settings (booleans, strings) that are fixed. The first `by_position` go unnamed."""

    arguments: dict[str, Any]
    by_position: int = 0

    def slots(self) -> list[Slot]:
        return [leaf for leaf in flatten_inputs(self.arguments).values() if isinstance(leaf, Slot)]

    def settings(self) -> dict[str, Any]:
        return {name: leaf for name, leaf in flatten_inputs(self.arguments).items() if not isinstance(leaf, Slot)}

    def fill(self, tensors: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        filled = {
            key: map_leaves(value, key, lambda _, leaf: tensors[leaf.name] if isinstance(leaf, Slot) else leaf)
            for key, value in self.arguments.items()
        }
        return [filled.pop(key) for key in list(filled)[: self.by_position]], filled

    def matches(self, other: Layout) -> bool:
        same_slots = {slot.name for slot in self.slots()} == {slot.name for slot in other.slots()}
        return same_slots and repr(self.settings()) == repr(other.settings())

    def __str__(self) -> str:
        return ", ".join([slot.name for slot in self.slots()] + [f"{k}={v!r}" for k, v in self.settings().items()])


def parameter_names(spec: inspect.Signature) -> list[str]:
    return [name for name, parameter in spec.parameters.items() if parameter.kind not in _VARIADIC]


def has_defaults(spec: inspect.Signature) -> bool:
    return any(each.default is not each.empty or each.kind is each.VAR_KEYWORD for each in spec.parameters.values())


def as_call(sample: Any, spec: inspect.Signature) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A sample is a dict of keyword arguments, a tuple of positional ones, or the one argument."""
    if not isinstance(sample, Mapping):
        return (tuple(sample) if isinstance(sample, tuple | list) else (sample,)), {}
    kwargs, names = nest({str(key): value for key, value in sample.items()}), parameter_names(spec)
    if names and not set(kwargs) & set(names):
        if any(word in str(spec.parameters[names[0]].annotation).lower() for word in ("dict", "mapping")):
            return (kwargs,), {}
        if args := as_positional(kwargs):
            return args, {}
    return (), kwargs


def by_name(name: str, sample: Any, names: Sequence[str]) -> Tensors:
    """A sample for a model that states its inputs' `names`, in their order. Any other keys come last."""
    sample = (isinstance(sample, Mapping) and as_positional(sample)) or sample
    if not isinstance(sample, Mapping):
        values = sample if isinstance(sample, tuple | list) else (sample,)
        if len(values) != len(names):
            raise InputError(f"{name} has {len(values)} arrays, but the model takes {', '.join(names)}.")
        sample = dict(zip(names, values, strict=True))
    flat = {key: as_array(sample[key]) for key in names if key in sample and _is_plain_list(sample[key])}
    others = {key: value for key, value in sample.items() if key not in flat}
    flat |= {key: as_array(value) for key, value in flatten_inputs(others).items()}
    return {key: flat[key] for key in names if key in flat} | flat


def _is_plain_list(value: Any) -> bool:
    """Of numbers or of texts, and so one array."""
    return isinstance(value, list) and all(
        isinstance(item, int | float | str) or _is_plain_list(item) for item in value
    )


def lay_out(
    sample: str, spec: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Layout, dict[str, Any]]:
    """One call's layout, and its tensors by name, in the order of the parameters."""
    try:
        bound = spec.bind(*args, **kwargs)
    except TypeError as error:
        given = ", ".join(f'"{name}"' for name in kwargs) if kwargs else f"{len(args)} unnamed array(s)"
        raise InputError(
            f"{sample} has {given}, but the model takes {', '.join(parameter_names(spec))} ({error}). "
            "Name each array after the parameter that takes it."
        ) from None
    arguments: dict[str, Any] = {}
    by_position = 0
    for key, value in bound.arguments.items():
        kind = spec.parameters[key].kind
        if kind is inspect.Parameter.VAR_KEYWORD:
            arguments |= value
        elif kind is inspect.Parameter.VAR_POSITIONAL:
            arguments |= {f"{key}_{index}": item for index, item in enumerate(value)}
        else:
            arguments[key] = value
        if kind in (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.POSITIONAL_ONLY):
            by_position = len(arguments)
    tensors: dict[str, Any] = {}

    def take(name: str, leaf: Any) -> Any:
        number = isinstance(leaf, int | float) and not isinstance(leaf, bool)
        if not (number or isinstance(leaf, list) or hasattr(leaf, "__array__")):
            return leaf
        tensors[name] = leaf
        if number or isinstance(leaf, list):
            array = np.asarray(leaf)
            tensors[name] = array.astype(np.float32) if array.dtype == np.float64 else array
        return Slot(name, number)

    return Layout({key: map_leaves(value, key, take) for key, value in arguments.items()}, by_position), tensors


def is_numbers(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and all(isinstance(v, int | float) or is_numbers(v) for v in value)


def map_leaves(value: Any, name: str, change: Callable[[str, Any], Any]) -> Any:
    if is_numbers(value) or (parts := children(value)) is None:
        return change(name, value)
    parts = {key: map_leaves(part, f"{name}.{key}", change) for key, part in parts.items()}
    if dataclasses.is_dataclass(value):
        rebuilt = copy.copy(value)
        for key, part in parts.items():
            object.__setattr__(rebuilt, key, part)
        return rebuilt
    if isinstance(value, Mapping):
        return parts
    return type(value)(**parts) if hasattr(value, "_fields") else type(value)(parts.values())
