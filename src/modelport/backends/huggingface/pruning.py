"""A part of a model as an entry of its own, with only the weights that it uses."""

import contextlib
import copy
from collections.abc import Callable, Container
from typing import Any

import torch


def without_unused(model: Any, call: Callable[[], object], depth: int = 1) -> Any:
    """A shallow copy of the model, without the submodules, down to this depth, that the `call` does not reach."""
    reached = set[torch.nn.Module]()
    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda called, _: reached.add(called)))
        call()
    return _pruned(model, reached, depth)


def _pruned(module: Any, reached: Container[torch.nn.Module], depth: int) -> Any:
    if not depth:
        return module
    used = {name: part for name, part in module.named_children() if any(each in reached for each in part.modules())}
    pruned = copy.copy(module)
    pruned._modules = {name: _pruned(part, reached, depth - 1) for name, part in used.items()}
    return pruned
