"""Export a model that calls autograd inside `forward`, by recording the backward pass as ordinary operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode

from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Job
from modelport.runtime.core.tensors import read_case

_ATEN: Any = torch.ops.aten


def takes_gradients(job: Job, entry: TorchEntry) -> bool:
    called = set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            called.add(getattr(func, "__name__", ""))
            return func(*args, **(kwargs or {}))

    with Watch():
        entry.first_answer(read_case(job.examples[0]).inputs)
    return bool(called & {"grad", "backward"})


def with_gradients_spelt_out(flat: torch.nn.Module, example: Sequence[torch.Tensor]) -> torch.nn.Module:
    flat.requires_grad_(False)
    norms = get_decompositions([_ATEN.native_layer_norm, _ATEN.native_group_norm])
    table: Any = dict(core_aten_decompositions()) | norms
    table[_ATEN.convolution_backward.default] = _convolution_backward
    recorded: torch.nn.Module = make_fx(flat, table, "symbolic", _allow_non_fake_inputs=True)(*example)
    return recorded


def _convolution_backward(
    slope: torch.Tensor, given: torch.Tensor, weight: torch.Tensor, bias_sizes: Any, *settings: Any
) -> Any:
    """For the input alone: a transposed convolution, whose end is then padded or cut to the input's size."""
    stride, padding, dilation, is_transposed, _, groups, _ = settings
    if is_transposed:
        return _ATEN.convolution(slope, weight, None, stride, padding, dilation, False, [0], groups), None, None
    none = [0] * (given.ndim - 2)
    spread = _ATEN.convolution(slope, weight, None, stride, none, dilation, True, none, groups)
    spread = _ATEN.constant_pad_nd(spread, [side for step in reversed(stride) for side in (0, step)])
    for axis, before in enumerate(padding, 2):
        spread = spread.index_select(axis, torch.arange(given.shape[axis]) + before)
    return spread, None, None
