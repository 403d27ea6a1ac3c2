"""Call a torch function on NumPy arrays."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import Runner, Settings


def _renew_threads() -> None:
    """torch gives up the pool that it inherited only when asked for threads. Otherwise it waits for it at exit."""
    torch.set_num_threads(torch.get_num_threads())


os.register_at_fork(after_in_child=_renew_threads)


def to_tensor(array: Array) -> torch.Tensor:
    """Always a copy: a model may write into its input."""
    return torch.from_numpy(np.array(array, order="C"))


def to_array(value: Any) -> Array:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    array: Array = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    return array


def positional_runner(function: Callable[..., Any], signature: Signature, settings: Settings) -> Runner:
    torch.set_num_threads(max(1, settings.threads // settings.streams))  # torch has one pool for the whole process.
    names = signature.input_names

    def run(inputs: Tensors) -> Sequence[Array]:
        with torch.no_grad():
            result = function(*[to_tensor(inputs[name]) for name in names])
        return [to_array(value) for value in flatten_outputs(result).values()]

    return run
