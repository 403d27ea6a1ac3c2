"""Copy a module without copying its weights, and walk the tensors that it holds."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_map_only

from modelport.backends.torch.source.closures import rebind_functions
from modelport.runtime.core.nesting import leaves

M = TypeVar("M", bound=torch.nn.Module)

_STATELESS = ("transformers.", "timm.")
_SETTINGS, _HELD = (int, float, str), (torch.Tensor, torch.nn.Module)
_WALKED = ("_modules", "_flat_weight_refs")  # They only point to what is compared elsewhere.
_MOST_DEPTH = 5
_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def attributes(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Every parameter, buffer and plain attribute under `module`, by dotted name."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            continue
        for key, value in own_attributes(part).items():
            yield from leaves(value, f"{prefix}.{key}".lstrip("."))


def own_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """The plain ones, without those that torch keeps for itself."""
    return {k: v for k, v in vars(module).items() if k not in _BOOKKEEPING and not k.startswith("_flat_weight")}


@contextlib.contextmanager
def settings_restored(module: torch.nn.Module) -> Iterator[None]:
    """Some layers of libraries whose models have no state adapt for good to a size that they have met.

    A window shrinks, say, or a table of positions is stretched. The answer that counts is the freshly loaded model's.
    """
    parts = [part for part in module.modules() if type(part).__module__.startswith(_STATELESS)]
    holders: list[dict[str, Any]] = [
        holder for part in parts for holder in (vars(part), part._buffers, part._parameters, part._modules) if holder
    ]
    before = [{k: v for k, v in holder.items() if type(v) in _SETTINGS or isinstance(v, _HELD)} for holder in holders]
    try:
        yield
    finally:
        for holder, values in zip(holders, before, strict=True):
            holder.update(values)


def light_copy(module: M, share_weights: bool = True, device: torch.device | None = None) -> M:
    """Running a model can change it, so every use gets a copy. Parameters share their memory; buffers do not.

    On another `device`, it also has the tensors and devices that it holds as plain attributes, which `to` leaves.
    """
    memo: dict[int, Any] = {}
    for _, value in attributes(module):
        if device and isinstance(value, torch.device):
            memo[id(value)] = device
        elif device and isinstance(value, torch.Tensor) and value.device != device:
            moved = value.detach().to(device)
            is_weight = type(value) is torch.nn.Parameter
            memo[id(value)] = torch.nn.Parameter(moved, value.requires_grad) if is_weight else moved
        elif isinstance(value, torch.Tensor) and value.layout != torch.strided:
            memo[id(value)] = value  # deepcopy refuses the compressed layouts.
        elif share_weights and type(value) is torch.nn.Parameter:
            memo[id(value)] = torch.nn.Parameter(value.data, value.requires_grad)
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()  # deepcopy refuses these, and weight_norm leaves them behind.
    copied = copy.deepcopy(module, memo)
    rebind_functions(memo)
    return copied.to(device) if device else copied


def moved_values(values: dict[str, Any], device: torch.device) -> dict[str, Any]:
    moved: dict[str, Any] = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), values)
    return moved


def is_unchanged(copied: torch.nn.Module, module: torch.nn.Module) -> bool:
    """Whether a `light_copy` is sure to be as it was made. Finding out takes a quarter of the time of another copy."""
    parts, originals = list(copied.modules()), list(module.modules())
    return len(parts) == len(originals) and all(map(_is_same_layer, parts, originals))


def _is_same_layer(part: torch.nn.Module, original: torch.nn.Module) -> bool:
    if type(part) is not type(original) or isinstance(part, torch.jit.ScriptModule):
        return False
    is_stateless = type(part).__module__.startswith(_STATELESS)
    ours, theirs = ({k: v for k, v in vars(each).items() if k not in _WALKED} for each in (part, original))
    return _is_same(ours, theirs, is_stateless)


def _is_same(value: Any, original: Any, trusts_objects: bool, depth: int = 0) -> bool:
    """An object of any other class counts as changed, unless it is trusted, as a library's config is."""
    if value is original:
        return True
    if type(value) is not type(original) or depth > _MOST_DEPTH:
        return False
    if isinstance(value, dict):
        pairs = ((value[key], original[key]) for key in value)
        return list(value) == list(original) and all(_is_same(*pair, trusts_objects, depth + 1) for pair in pairs)
    if isinstance(value, list | tuple):
        pairs = (pair for pair in zip(value, original, strict=False))
        return len(value) == len(original) and all(_is_same(*pair, trusts_objects, depth + 1) for pair in pairs)
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_quantized or value.dtype != original.dtype:
            return False
        return value.is_set_to(original) or torch.equal(value, original)
    if isinstance(value, set):
        return bool(value == original)
    return bool(value == original) if isinstance(value, _SETTINGS) else trusts_objects
