"""Wrap an entry in a module that takes flat tensors by position, which is what exporters can handle."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from modelport.backends.torch.export.frozen import FrozenValues
from modelport.backends.torch.repairs.complex_tensor import Complex, lift
from modelport.backends.torch.source.entry import TorchEntry
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, read_case
from modelport.runtime.engines.torch.call import to_tensor

HALF_TYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}

Around = Callable[[Callable[[], Any]], Any]


def example_tensors(
    path: Path, signature: Signature, place: Callable[[str, Array], torch.Tensor] = lambda _, array: to_tensor(array)
) -> tuple[torch.Tensor, ...]:
    inputs = read_case(path).inputs
    return tuple(place(name, inputs[name]) for name in signature.input_names)


def flat_module(
    entry: TorchEntry,
    module: torch.nn.Module,
    signature: Signature,
    precision: str = "fp32",
    around: Around | None = None,
    as_tuple: bool = False,
    frozen: FrozenValues | None = None,
    in_pairs: bool = False,
) -> torch.nn.Module:
    """Its result is a tensor or a dict if the source's is, and otherwise a tuple. `around` makes the call itself.

    In half precision it still takes and gives float32. `frozen` watches the call, for an exporter that traces it.
    With `in_pairs`, it takes and gives a complex tensor as a real one with one more axis.
    """
    half = HALF_TYPES.get(precision)
    names = signature.input_names
    dtypes = {spec.name: getattr(torch, spec.dtype) for spec in signature.outputs}
    paired_inputs = [spec.name for spec in signature.inputs if in_pairs and spec.dtype.startswith("complex")]

    def run(model: torch.nn.Module, tensors: tuple[torch.Tensor, ...]) -> Any:
        cast = [tensor.to(half) if half and tensor.dtype == torch.float32 else tensor for tensor in tensors]
        named: dict[str, Any] = dict(zip(names, cast, strict=True))
        named |= {name: Complex(*named[name].unbind(-1)) for name in paired_inputs}
        call: Callable[[], Any] = functools.partial(entry.invoke, model, named)
        call = functools.partial(around, call) if around else call
        result = frozen.watching(call, cast) if frozen else call()
        outputs = {}
        for name, value in flatten_outputs(result).items():
            if in_pairs and dtypes[name].is_complex:
                outputs[name] = torch.stack((lift(value).real, lift(value).imag), -1).to(dtypes[name].to_real())
                continue
            tensor = value if isinstance(value, torch.Tensor) else torch.scalar_tensor(value, dtype=dtypes[name])
            outputs[name] = tensor if tensor.dtype == dtypes[name] else tensor.to(dtypes[name])
        if isinstance(result, Mapping) and not as_tuple:
            return outputs
        return outputs["output_0"] if isinstance(result, torch.Tensor) and not as_tuple else tuple(outputs.values())

    # Exporters name an artifact's inputs after forward's parameters, so those have to be real ones.
    parameters = ", ".join(_identifiers(names))
    scope: dict[str, Any] = {}
    exec(f"bind = lambda _run: lambda self, {parameters}: _run(self.model, ({parameters},))", scope)
    flat: torch.nn.Module = type("Exported", (torch.nn.Module,), {"forward": scope["bind"](run)})()
    flat.training = False
    flat.model = module.to(half) if half else module
    return flat


def _identifiers(names: Sequence[str]) -> list[str]:
    plain = [re.sub(r"[^A-Za-z0-9_]", "_", name) for name in names]
    usable = [name.isidentifier() and not keyword.iskeyword(name) and name not in ("self", "_run") for name in plain]
    return plain if all(usable) and len(set(plain)) == len(plain) else [f"input_{n}" for n in range(len(names))]
