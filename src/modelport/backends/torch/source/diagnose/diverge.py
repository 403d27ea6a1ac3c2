"""Find the first module of a PyTorch model whose output an artifact does not reproduce.

Exporters rename and fuse freely, so tensors are matched by value. A module counts as reproduced if its output, or
any module output computed from it, turns up among the artifact's tensors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from modelport.backends.torch.source.call import TorchCall
from modelport.build.sources.own_code import calling_line, own_files, quote
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.torch.call import to_array


@dataclass(frozen=True)
class Divergence:
    """`module` is "" for the model's own method. `before` says that the module's input has not been found either."""

    module: str
    kind: str
    place: str | None
    before: bool = False

    def __str__(self) -> str:
        if not self.module:
            return f"Every submodule agrees; the difference arises in the code of {self.kind} itself."
        text = f'The first module whose output diverges is "{self.module}" ({self.kind})'
        text += ", or the code just before it." if self.before else "."
        return f"{text}\n  {self.place}" if self.place else text


@dataclass(frozen=True)
class _Call:
    divergence: Divergence
    inputs: list[Array]
    outputs: list[Array]
    upstream: int  # A bit for each call that fed it.


class _Lineage(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.bits = WeakIdKeyDictionary()

    def of(self, value: Any) -> int:
        bits = 0
        for tensor in _tensors(value):
            bits |= self.bits.get(tensor, 0)
        return bits

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if bits := self.of((args, kwargs)):
            for tensor in _tensors(args[0] if result is None else result):
                self.bits[tensor] = bits
        return result


def _tensors(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _arrays(value: Any) -> list[Array]:
    return [to_array(tensor).copy() for tensor in _tensors(value) if tensor.is_floating_point() and tensor.numel()]


def _record(entry: TorchCall, inputs: Tensors) -> list[_Call]:
    module, files, lineage = entry.fresh(), own_files(entry.module), _Lineage()
    calls: list[_Call] = []

    def hook(name: str) -> Callable[..., None]:
        def after(part: torch.nn.Module, args: Any, result: Any) -> None:
            place = calling_line(files)
            bits = lineage.of(result) | 1 << len(calls)
            with torch._C.DisableTorchFunction():
                where = Divergence(name, type(part).__name__, quote(*place) if place else None)
                calls.append(_Call(where, _arrays(args)[:1], _arrays(result), bits))
            lineage.bits.update(dict.fromkeys(_tensors(result), bits).items())

        return after

    for name, part in module.named_modules():
        if name and not isinstance(part, torch.jit.ScriptModule) and ".parametrizations." not in f".{name}":
            part.register_forward_hook(hook(name))
    with lineage:
        entry.run(module, inputs)
    return calls


def find_divergence(entry: TorchCall, inputs: Tensors, computed: Iterable[Array], tolerance: float) -> Divergence:
    """`computed` are the artifact's tensors for `inputs`. `tolerance` is the relative error that still matches."""
    by_size: dict[int, list[Array]] = defaultdict(list)
    for array in (*computed, *inputs.values()):
        by_size[array.size].append(array.ravel())

    def is_found(wanted: Array) -> bool:
        flat = np.nan_to_num(wanted.ravel()).astype(np.float64)
        allowed = tolerance * np.linalg.norm(flat)
        with np.errstate(all="ignore"):
            return any(np.linalg.norm(flat - other) <= allowed for other in by_size[wanted.size])

    calls = _record(entry, inputs)
    reproduced = 0
    for index, call in reversed(list(enumerate(calls))):
        if not reproduced >> index & 1 and any(np.ptp(array) > 0 and is_found(array) for array in call.outputs[:1]):
            reproduced |= call.upstream
    for index, call in enumerate(calls):
        if call.outputs and not reproduced >> index & 1 and not is_found(call.outputs[0]):
            where = call.divergence
            return Divergence(where.module, where.kind, where.place, before=not all(map(is_found, call.inputs)))
    return Divergence("", f"{type(entry.module).__name__}.{entry.method}", None)
