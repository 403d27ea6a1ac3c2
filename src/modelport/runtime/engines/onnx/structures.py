"""Run a session whose inputs or outputs are strings, sequences, maps or optional, with plain arrays on both sides."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.forms import ITEMS, as_listed_output, unpacked_item
from modelport.runtime.core.tensors import Array, Tensors, as_array
from modelport.runtime.engines.runner import Runner

_NUMPY_NAMES = {"float": "float32", "string": "str"}


def is_list(port: Any) -> bool:
    return "seq(tensor" in port.type


def output_names(session: Any) -> list[str]:
    parts = (
        (f"{port.name}.values", f"{port.name}.shapes") if is_list(port) else (port.name,)
        for port in session.get_outputs()
    )
    return [name for each in parts for name in each]


def as_runner(session: Any) -> Runner:
    inputs, outputs = session.get_inputs(), session.get_outputs()
    names = [port.name for port in outputs]

    def run(given: Tensors) -> Sequence[Array]:
        results: list[Array] = session.run(names, given)
        return results

    if all(re.fullmatch(r"tensor\((?!string).*", port.type) for port in (*inputs, *outputs)):
        return run

    def run_converting(given: Tensors) -> Sequence[Array]:
        results = run(as_feeds(session, given))
        return [array for port, result in zip(outputs, results, strict=True) for array in _as_arrays(port, result)]

    return run_converting


def as_feeds(session: Any, given: Tensors) -> dict[str, Any]:
    """The session's feeds, without the inputs that it does not take."""
    feeds: dict[str, Any] = {}
    for port in (*session.get_inputs(), *session.get_overridable_initializers()):
        parts = {key.removeprefix(f"{port.name}."): a for key, a in given.items() if key.startswith(f"{port.name}.")}
        if is_list(port) and parts:
            feeds[port.name] = [np.array(unpacked_item(parts, number)) for number in range(len(parts[ITEMS]))]
        elif port.name in given:
            feeds[port.name] = given[port.name].astype(object) if "string" in port.type else given[port.name]
    return feeds


def _as_arrays(port: Any, result: Any) -> list[Array]:
    if result is None:
        raise ValueError(f'the optional output "{port.name}" has no value')
    if "map(" in port.type:
        return [as_array([[row[key] for key in sorted(row)] for row in result]).astype(np.float32)]
    if not is_list(port):
        return [as_array(result)]
    element = port.type.rpartition("(")[2].rstrip(")")
    return as_listed_output([as_array(item) for item in result], _NUMPY_NAMES.get(element, element))
