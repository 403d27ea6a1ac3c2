"""Measure the source model's own rounding noise, by running it again in double precision."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from modelport.backends.torch.repairs.lacking.linear_algebra import grouped_mm
from modelport.backends.torch.repairs.quantised import Quantisers, is_quantised
from modelport.backends.torch.source.entry import TorchEntry
from modelport.core.cpu import this_cpu
from modelport.core.gate import Gate
from modelport.core.tensors import Case, Tensors
from modelport.core.tolerance import Noise, compare_exactly, largest_errors

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}
_SUMS = re.compile("mm$|mv$|convolution|attention|_norm|softmax|sum$|mean$|fft|rnn")
_DRAWS = 8
_NUDGE = 8 * torch.finfo(torch.float32).eps  # About the rounding error of a long sum.


class _InDouble(TorchDispatchMode):
    """Widens each operator's arguments as it is called, so there is never a second copy of all the weights.

    torch leaves open the order of equal values in a sort or top-k. Here the first wins, or `backwards` the last.
    """

    backwards = False
    sorted = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("topk", "sort") and not kwargs.get("stable") and args[0].ndim:
            self.sorted = True
            return self._top(*args, **kwargs) if name == "topk" else self._sort(*args, **kwargs)
        result = func(*args, **kwargs)
        return result if func.is_view else tree_map(_widen, result)

    def _sort(self, values: torch.Tensor, dim: int = -1, descending: bool = False, **_: Any) -> tuple[Any, Any]:
        ordered, places = (values.flip(dim) if self.backwards else values).sort(
            stable=True, dim=dim, descending=descending
        )
        return ordered, values.shape[dim] - 1 - places if self.backwards else places

    def _top(self, values: torch.Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
        return tuple(part.narrow(dim, 0, k).contiguous() for part in self._sort(values, dim, largest))


class _OtherRounding(TorchDispatchMode):
    """Moves the results of sums by up to a unit in their last place, as adding up in another order would."""

    def __init__(self, seed: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._random = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        return tree_map(self._moved, result) if _SUMS.search(func.overloadpacket.__name__) else result

    def _moved(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
            return value
        unit = torch.finfo(torch.float32).eps
        return value + value * torch.empty_like(value).uniform_(-unit, unit, generator=self._random)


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


def _run(entry: TorchEntry, case: Case, mode: _InDouble) -> Tensors:
    default, module = torch.get_default_dtype(), entry.fresh()
    try:
        torch.set_default_dtype(torch.float64)
        with _AlikeAtTheCall(), mode:
            return entry.run(module, case.inputs, lambda array: _widen(torch.from_numpy(array.copy())))
    except Exception:
        return {}
    finally:
        torch.set_default_dtype(default)


def run_in_double(entry: TorchEntry, case: Case) -> Tensors:
    """Empty if the model does not run so."""
    return _run(entry, case, _InDouble())  # type: ignore[no-untyped-call]


def measure_noise(entry: TorchEntry, case: Case, enough: Mapping[str, float] = {}) -> Noise:
    """The source's own answer is one draw of its rounding errors, and may be a lucky one.

    So while an output's noise is below what is `enough`, a few more are drawn, and the largest counts.
    """
    if is_quantised(entry.module) and any((steps := _tipped_steps(entry, case)).values()):
        return Noise(steps)
    mode = _InDouble()  # type: ignore[no-untyped-call]
    precise = _run(entry, case, mode)
    mode.backwards = True
    reordered = _run(entry, case, mode) if mode.sorted else {}
    tied = tuple(
        name for name in precise if name in reordered and compare_exactly(precise[name], reordered[name], Gate())
    )
    precise = {name: array for name, array in precise.items() if name not in tied}
    errors = largest_errors(precise, case.outputs)
    for seed in range(_DRAWS):
        if all(errors.get(name, needed) >= needed for name, needed in enough.items()):
            break
        drawn = largest_errors(precise, _rounded_otherwise(entry, case, seed))
        errors = {name: max(error, drawn.get(name, 0.0)) for name, error in errors.items()}
    return Noise(errors, tied)


def _tipped_steps(entry: TorchEntry, case: Case) -> dict[str, float]:
    """In a quantised model, a value that lies on the edge between two steps may fall either way."""
    random = torch.Generator().manual_seed(0)

    def run(direction: int | None) -> tuple[Tensors, bool]:
        def nudge(values: torch.Tensor) -> torch.Tensor:
            signs = torch.randint(2, values.shape, generator=random) * 2 - 1 if direction is None else direction
            return values + signs * _NUDGE * values.abs().max() if values.numel() else values

        with Quantisers(nudge) as quantisers:
            return entry(case.inputs), quantisers.has_wide_products

    try:
        exact, has_wide_products = run(0)
        errors = [largest_errors(exact, run(direction)[0]) for direction in (1, -1)]
        # Two steps that tip the same way may cancel.
        while len(errors) < _DRAWS and not any(error for each in errors for error in each.values()):
            errors.append(largest_errors(exact, run(None)[0]))
    except Exception:
        return {}
    if has_wide_products and this_cpu().saturates_int8:
        errors.append(largest_errors(exact, case.outputs))  # There, torch's own sums overflow their 16 bits.
    return {name: max(each.get(name, 0.0) for each in errors) for name in errors[0]}


def _rounded_otherwise(entry: TorchEntry, case: Case, seed: int) -> Tensors:
    try:
        with _OtherRounding(seed):
            return entry.run(entry.fresh(), case.inputs)
    except Exception:
        return {}
