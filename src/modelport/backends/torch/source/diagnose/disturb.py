"""Run a PyTorch model in double precision, with other rounding, and with its ties in another order."""

from __future__ import annotations

import functools
import re
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from modelport.backends.torch.repairs.lacking.linear_algebra import grouped_mm
from modelport.backends.torch.repairs.quantized import Quantizers, is_quantized
from modelport.backends.torch.source.call import TorchCall
from modelport.build.sources.disturbances import DRAWS, ULPS, Disturbance
from modelport.runtime.core.tensors import Array, Tensors, is_float
from modelport.runtime.system.cpu import this_cpu

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_SUMS = re.compile("mm$|mv$|convolution|attention|_norm|softmax|sum$|mean$|fft|rnn")
_EPS = torch.finfo(torch.float32).eps
_NUDGE = 8 * _EPS  # About the rounding error of a long sum.
_TIE_ORDERS = 4


def disturbances(entry: TorchCall, thorough: bool) -> list[Disturbance]:
    """The source's own answer is one draw of its rounding errors, and may be a lucky one. So a few more are drawn."""
    orders = [_OtherTies(order) for order in range(_TIE_ORDERS if thorough else 1)]
    found = [Disturbance(functools.partial(_with_other_ties, entry, each, orders[0]), True) for each in orders]
    if is_quantized(entry.module):
        directions = (0, 1, -1, *[None] * (DRAWS * thorough))
        random = torch.Generator().manual_seed(0)
        tipping = (functools.partial(_with_tipped_steps, entry, each, random) for each in directions)
        found += [Disturbance(call, tips_steps=True) for call in tipping]
    found.append(Disturbance(functools.partial(_in_double, entry)))
    return found + [Disturbance(functools.partial(_rounded_otherwise, entry, n)) for n in range(DRAWS * thorough)]


class _InDouble(TorchDispatchMode):
    """Widens each operator's arguments as it is called, so there is never a second copy of all the weights."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        result = func(*args, **kwargs)
        return result if func.is_view else tree_map(_widen, result)


class _OtherTies(TorchDispatchMode):
    """torch leaves open the order of equal values in a sort or top-k.

    In `order` 0 the first wins, in 1 the last, and in the others any.
    """

    def __init__(self, order: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._order, self._random = order, torch.Generator().manual_seed(order)
        self.has_sorted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name in ("topk", "sort") and not kwargs.get("stable") and args[0].ndim:
            self.has_sorted = True
            return self._top(*args, **kwargs) if name == "topk" else self._sort(*args, **kwargs)
        return func(*args, **kwargs)

    def _sort(self, values: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> tuple[Any, Any]:
        count = values.shape[dim]
        order = torch.arange(count) if self._order < 2 else torch.randperm(count, generator=self._random)
        order = (order.flip(0) if self._order == 1 else order).to(values.device)
        ordered, places = values.index_select(dim, order).sort(stable=True, dim=dim, descending=descending)
        return ordered, order[places]

    def _top(self, values: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        return tuple(part.narrow(dim, 0, k).contiguous() for part in self._sort(values, dim, largest))


class _OtherRounding(TorchDispatchMode):
    """Moves the terms of sums, and their results, by a little, as adding up in another order would."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if name == "gelu":  # Its sum is 1 + erf(x), which rounds as 1 does.
            return func(*args, **kwargs) + args[0] * self._draw(args[0], 0.5)
        if not _SUMS.search(name) or not args:
            return func(*args, **kwargs)
        terms = 1 if name in ("addmm", "baddbmm", "addmv") else 0
        args = (*args[:terms], self._moved(args[terms], ULPS), *args[terms + 1 :])
        return tree_map(lambda value: self._moved(value, 1), func(*args, **kwargs))

    def _moved(self, value: Any, ulps: float) -> Any:
        """Whole numbers stay, since their sums are exact."""
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        moved = torch.empty_like(value).copy_(value)
        return moved.add_(torch.where(value == value.round(), 0, value * self._draw(value, ulps)))

    def _draw(self, like: torch.Tensor, ulps: float) -> torch.Tensor:
        drawn = torch.empty_like(like, device="cpu").uniform_(-ulps * _EPS, ulps * _EPS, generator=self._random)
        return drawn.to(like.device)


class _AlikeAtTheCall(TorchFunctionMode):
    """Some functions, such as a convolution with a bias, compare their arguments' dtypes before any operator runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.float64:
            args, kwargs = tree_map(_widen, (args, kwargs))
        if getattr(func, "__name__", "").lstrip("_") == "grouped_mm":  # Its kernel has no float64.
            return grouped_mm(*tree_map(_widen, args), **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def _in_double(entry: TorchCall, inputs: Tensors) -> Tensors:
    default, module = torch.get_default_dtype(), entry.fresh()
    try:
        torch.set_default_dtype(torch.float64)
        with _AlikeAtTheCall(), _InDouble():  # type: ignore[no-untyped-call]
            return entry.run(module, inputs, _widen)
    finally:
        torch.set_default_dtype(default)


def _with_other_ties(entry: TorchCall, ties: _OtherTies, first: _OtherTies, inputs: Tensors) -> Tensors:
    """Once the `first` order has met no sort, the others would only repeat its call."""
    if ties is not first and not first.has_sorted:
        return {}
    module = entry.fresh()
    with ties:
        return entry.run(module, inputs)


def _rounded_otherwise(entry: TorchCall, seed: int, inputs: Tensors) -> Tensors:
    module = entry.fresh()
    with _OtherRounding(seed):
        return entry.run(module, inputs)


def _with_tipped_steps(entry: TorchCall, direction: int | None, random: torch.Generator, inputs: Tensors) -> Tensors:
    """In a quantized model, a value that lies on the edge between two steps may fall either way.

    Two that tip the same way may cancel, so with no `direction` each goes its own.
    """

    def nudge(values: torch.Tensor) -> torch.Tensor:
        drawn = torch.randint(2, values.shape, generator=random) * 2 - 1 if direction is None else direction
        signs = torch.as_tensor(drawn, device=values.device)
        return values + signs * _NUDGE * values.abs().max() if values.numel() else values

    with Quantizers() as quantizers:
        level = entry(inputs)
    if direction == 0:  # Where torch's own sums overflow their 16 bits, this is its answer on any other CPU.
        return level if quantizers.has_wide_products and this_cpu().saturates_int8 else {}
    with Quantizers(nudge):
        tipped = entry(inputs)
    # Only the move counts. Otherwise a fault in our own account of the quantizers would excuse itself.
    own = entry(inputs)
    return {name: _moved_alike(own[name], level[name], tipped[name]) for name in own}


def _moved_alike(array: Array, before: Array, after: Array) -> Array:
    moved = array + (after - before) if is_float(array) else np.where(after == before, array, after)
    return np.asarray(moved)
