"""Measure the source model's own rounding noise, by running it again in double precision."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from modelport.core.tensors import Case
from modelport.sources.torch_entry import TorchEntry
from modelport.verify.gates import Noise

_WIDER = {torch.float32: torch.float64, torch.complex64: torch.complex128}


class _InDouble(TorchDispatchMode):
    """Widens each operator's arguments as it is called, so there is never a second copy of all the weights."""

    tied = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(_widen, (args, kwargs or {}))
        name = func.overloadpacket.__name__
        if name in ("topk", "sort") and not kwargs.get("stable") and args[0].is_floating_point() and args[0].ndim:
            place = 2 if name == "topk" else 1
            ordered = args[0].sort(args[place] if len(args) > place else -1).values
            self.tied |= bool((ordered.diff(dim=args[place] if len(args) > place else -1) == 0).any())
        result = func(*args, **kwargs)
        return result if func.is_view else tree_map(_widen, result)


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return _WIDER.get(value, value) if isinstance(value, torch.dtype) else value


def measure_noise(entry: TorchEntry, case: Case) -> Noise:
    default = torch.get_default_dtype()
    module = entry.fresh()
    try:
        torch.set_default_dtype(torch.float64)
        with _InDouble() as mode:  # type: ignore[no-untyped-call]
            precise = entry.run(module, case.inputs, lambda array: _widen(torch.from_numpy(array.copy())))
    except Exception:
        return Noise({})
    finally:
        torch.set_default_dtype(default)
    errors = {}
    for name, rounded in case.outputs.items():
        if name in precise and precise[name].shape == rounded.shape and rounded.dtype.kind in "fc":
            with np.errstate(invalid="ignore"):
                error = np.abs(precise[name] - rounded)
            errors[name] = float(error.max(where=np.isfinite(error), initial=0))
    return Noise(errors, mode.tied)
