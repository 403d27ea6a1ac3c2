"""Count the work of a PyTorch call, operator by operator."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from modelport.build.sources.work import Tally

_LOOKUPS = ("embedding", "index", "index_select", "gather")  # They read only as much as they write.


class Counting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.tally = Tally()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Left true, the first call imports torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name, given = func.overloadpacket.__name__, _tensors(args)
        made = _tensors(result if isinstance(result, tuple | list) else [result])
        moved = [] if func.is_view else made if name in _LOOKUPS else given + made
        size = sum(tensor.numel() * tensor.element_size() for tensor in moved)
        self.tally.add(size, _products(name, args, made[0]) if made else 0)
        if name.startswith("_scaled_dot_product"):
            self.tally.hold(math.prod(args[0].shape[:-1]) * args[1].shape[-2] * args[0].element_size())
        return result


def _tensors(values: Any) -> list[torch.Tensor]:
    return [value for value in values if isinstance(value, torch.Tensor)]


def _products(name: str, args: Any, result: torch.Tensor) -> int:
    if name in ("mm", "bmm", "mv"):
        return int(result.numel() * args[0].shape[-1])
    if name.startswith("linear") and isinstance(args[1], torch.ScriptObject):  # A quantized one, with packed weights.
        return int(result.numel() * args[0].shape[-1])
    if name in ("addmm", "baddbmm", "addmv"):
        return int(result.numel() * args[1].shape[-1])
    if name in ("convolution", "_convolution"):
        is_transposed = args[6]
        return int((args[0] if is_transposed else result).numel() * math.prod(args[1].shape[1:]))
    if name.startswith("_scaled_dot_product"):
        return int((args[0].numel() + result.numel()) * args[1].shape[-2])
    if name == "mkldnn_rnn_layer":
        return int(math.prod(args[0].shape[:-1]) * (args[1].numel() + args[2].numel()))
    return 0
