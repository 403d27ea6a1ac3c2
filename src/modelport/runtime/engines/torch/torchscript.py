"""TorchScript files, traced or scripted."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.engines.torch.call import positional_runner, to_array, to_tensor
from modelport.runtime.engines.torch.cuda import gpu_library
from modelport.runtime.engines.torch.device import open_device
from modelport.runtime.engines.torch.device_runner import DeviceRunner

__all__ = ["after_fork", "gpu_library", "intermediates", "open_artifact"]

# The entries of one file share its weights.
_OPEN: weakref.WeakValueDictionary[tuple[Path, int, int, str], Any] = weakref.WeakValueDictionary()
_NUMBERS = {"int": int, "float": float, "Optional[int]": int, "Optional[float]": float}


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    status, device = path.stat(), open_device(settings.options.get("device", "cpu"))
    key = path, status.st_ino, status.st_mtime_ns, device.name
    if (module := _OPEN.get(key)) is None:
        module = _OPEN[key] = torch.jit.load(path, map_location=device.name)
    name = settings.method or "forward"
    kinds = [_NUMBERS.get(each.type.annotation_str) for each in module._c._get_method(name).schema.arguments[1:]]

    def call(*tensors: torch.Tensor) -> Any:
        return getattr(module, name)(*[kind(t) if kind else t for kind, t in zip(kinds, tensors, strict=False)])

    def flat(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = flatten_outputs(call(*tensors)).values()
        return [each if isinstance(each, torch.Tensor) else to_tensor(to_array(each)) for each in results]

    if device.name == "cpu":
        return positional_runner(call, signature, settings)
    return DeviceRunner(flat, device, signature, settings)


def after_fork(settings: Settings) -> AfterFork:
    return "works"


def intermediates(path: Path, signature: Signature, inputs: Tensors) -> Iterable[Array]:
    module = torch.jit.load(path, map_location="cpu")
    graph = module.inlined_graph.copy()
    values = [value for node in graph.nodes() for value in node.outputs() if value.type().kind() == "TensorType"]
    graph.eraseOutput(0)
    for value in values:
        graph.registerOutput(value)
    graph.makeMultiOutputIntoTuple()
    function = torch._C._create_function_from_graph("exposed", graph)
    return positional_runner(lambda *args: function(module._c, *args), signature, Settings(threads=1))(inputs)
