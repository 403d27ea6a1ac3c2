"""The device that a source lives on, and what it takes to probe it there."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelport.runtime.engines.torch.device import allowing_tf32
from modelport.runtime.engines.torch.indices import OUTSIDE, bounded_indices

CPU = torch.device("cpu")


def device_of(module: torch.nn.Module) -> torch.device:
    """The one GPU that holds its weights. A model on several, or on any other device, is run on the CPU."""
    devices = {each.device for each in module.parameters()} or {each.device for each in module.buffers()}
    return devices.pop() if len(devices) == 1 and next(iter(devices)).type == "cuda" else CPU


def wanted_device(module: torch.nn.Module, asked: str | None) -> torch.device:
    own = device_of(module)
    return own if asked in (None, own.type) else torch.device(str(asked))


def rng_state(device: torch.device) -> torch.Tensor:
    """A model on a GPU may draw on the host too."""
    return torch.cat([torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])])


class CheckedIndices(TorchDispatchMode):
    """Raises as the CPU does. Probes look for the ends of tables, and on a GPU the first miss would be the last."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for indices, low, high in bounded_indices(func, args):
            if ((indices < low) | (indices > high)).any():
                raise IndexError(OUTSIDE)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def answering_on(device: torch.device) -> Iterator[None]:
    with contextlib.ExitStack() as modes:
        if device != CPU:
            modes.enter_context(allowing_tf32(False))
            modes.enter_context(CheckedIndices())  # type: ignore[no-untyped-call]
        yield
