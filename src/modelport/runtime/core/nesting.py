"""Nested inputs and outputs as flat, stable names."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any


def children(value: Any) -> dict[Any, Any] | None:
    """The parts of a dict, dataclass, tuple or list, by key; None for anything else."""
    if isinstance(value, Mapping):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # Past the class's own lookup, which in a transformers config refuses some of its fields.
        return {field.name: object.__getattribute__(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        # torch's own result tuples (values, indices) are struct sequences, which have only __match_args__.
        names = getattr(value, "_fields", None) or getattr(value, "__match_args__", None)
        return dict(zip(names, value, strict=True)) if names else dict(enumerate(value))
    return None


def leaves(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Every leaf under `value`, its keys joined with dots. None is dropped."""
    parts = children(value)
    if parts is not None:
        for key, part in parts.items():
            yield from leaves(part, f"{name}.{key}")
    elif value is not None:
        yield name, value


def flatten_inputs(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: leaf for key, value in arguments.items() for name, leaf in leaves(value, key)}


def flatten_outputs(result: Any) -> dict[str, Any]:
    parts = children(result)
    if parts is None:
        parts = {0: result}
    return flatten_inputs({f"output_{key}" if isinstance(key, int) else str(key): part for key, part in parts.items()})


def nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flatten_inputs` from the names alone: dots open a dict, and keys 0, 1, ... make it a tuple."""
    groups: dict[str, dict[str, Any]] = {}
    for name, value in flat.items():
        head, _, rest = name.partition(".")
        groups.setdefault(head, {})[rest] = value
    nested: dict[str, Any] = {}
    for head, group in groups.items():
        if "" in group:
            nested[head] = group[""]
            continue
        parts = nest(group)
        positions = [str(index) for index in range(len(parts))]
        nested[head] = tuple(parts[key] for key in positions) if set(parts) == set(positions) else parts
    return nested


def as_positional(named: Mapping[str, Any]) -> tuple[Any, ...] | None:
    """The arrays of a file saved as `np.savez(path, a, b)`, which names them arr_0, arr_1; None for any other."""
    return tuple(named.values()) if list(named) == [f"arr_{index}" for index in range(len(named))] else None
