"""Copy a module without copying its weights, and walk the tensors that it holds."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any, TypeVar

import torch

from modelport.core.nesting import leaves

M = TypeVar("M", bound=torch.nn.Module)

_BOOKKEEPING = frozenset(vars(torch.nn.Module()))


def attributes(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    """Every parameter, buffer and plain attribute under `module`, by dotted name."""
    yield from module.named_parameters()
    yield from module.named_buffers()
    for prefix, part in module.named_modules():
        if isinstance(part, torch.jit.ScriptModule):
            continue
        for key, value in vars(part).items():
            if key not in _BOOKKEEPING and not key.startswith("_flat_weight"):
                yield from leaves(value, f"{prefix}.{key}".lstrip("."))


def light_copy(module: M, share_weights: bool = True) -> M:
    """Running a model can change it, so every use gets a copy. Parameters share their memory; buffers do not."""
    memo: dict[int, Any] = {}
    for _, value in attributes(module):
        if share_weights and type(value) is torch.nn.Parameter:
            memo[id(value)] = torch.nn.Parameter(value.data, value.requires_grad)
        elif isinstance(value, torch.Tensor) and not value.is_leaf:
            memo[id(value)] = value.detach().clone()  # deepcopy refuses these, and weight_norm leaves them behind.
    return copy.deepcopy(module, memo)
