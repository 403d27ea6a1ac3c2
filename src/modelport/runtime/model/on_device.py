"""Calls with torch tensors that lie on a device. Only what the checks need of them is brought to the host."""

import sys
from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.nesting import flatten_inputs
from modelport.runtime.core.tensors import as_array, outline_of


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def gpu_of(inputs: Mapping[str, Any]) -> Any:
    """The device of the first input that is a torch tensor on a GPU, or None."""
    for value in inputs.values():
        if type(value) is not np.ndarray:
            leaves = flatten_inputs({"": value}).values() if _may_hold_tensors(value) else ()
            if device := next((leaf.device for leaf in leaves if is_tensor(leaf) and leaf.is_cuda), None):
                return device
    return None


def _may_hold_tensors(value: Any) -> bool:
    """A long list of numbers is not walked."""
    while isinstance(value, list) and value:
        value = value[0]
    return not isinstance(value, int | float | str)


def first_device(inputs: Mapping[str, Any]) -> Any:
    tensors = [leaf for leaf in flatten_inputs(inputs).values() if is_tensor(leaf)]
    if not tensors:
        raise InputError("on_device takes torch tensors. With arrays, call the model itself.")
    return gpu_of(inputs) or tensors[0].device


def for_checks(name: str, value: Any, ids: Container[str], peaks: Container[str]) -> Any:
    """An array with a tensor's shape and dtype. It has the values only of `ids`, and the extreme one of `peaks`."""
    if not is_tensor(value):
        return value
    if name in ids or (name in peaks and not value.is_floating_point()):
        return as_array(value)
    try:
        return outline_of(value, value.detach().abs().max().item() if name in peaks and value.numel() else 0)
    except TypeError:
        raise InputError(f'input "{name}" has dtype {value.dtype}. Convert it with .float().') from None


def on_host(inputs: dict[str, Any]) -> dict[str, Any]:
    pytree = sys.modules["torch"].utils._pytree
    moved: dict[str, Any] = pytree.tree_map_only(sys.modules["torch"].Tensor, as_array, inputs)
    return moved


def as_tensor(value: Any, device: Any) -> Any:
    return value.detach() if is_tensor(value) else sys.modules["torch"].tensor(value, device=device)
