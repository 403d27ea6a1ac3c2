"""Measure the source model's own rounding noise, by running it again in double precision."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from modelport.backends.torch.source.entry import TorchEntry
from modelport.core.gate import Gate
from modelport.core.tensors import Case, Tensors
from modelport.core.tolerance import Noise, compare_exactly

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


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


class _AlikeAtTheCall(TorchFunctionMode):
    """Some functions, such as a convolution with a bias, compare their arguments' dtypes before any operator runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(args[0], torch.Tensor) and args[0].dtype == torch.float64:
            args, kwargs = tree_map(_widen, (args, kwargs))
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


def measure_noise(entry: TorchEntry, case: Case) -> Noise:
    mode = _InDouble()  # type: ignore[no-untyped-call]
    precise = _run(entry, case, mode)
    mode.backwards = True
    reordered = _run(entry, case, mode) if mode.sorted else {}
    tied = tuple(
        name for name in precise if name in reordered and compare_exactly(precise[name], reordered[name], Gate())
    )
    errors = {}
    for name, rounded in case.outputs.items():
        if name in precise and precise[name].shape == rounded.shape and rounded.dtype.kind in "fc" and name not in tied:
            with np.errstate(invalid="ignore"):
                error = np.abs(precise[name] - rounded)
            errors[name] = float(error.max(where=np.isfinite(error), initial=0))
    return Noise(errors, tied)
