"""TorchScript files, traced or scripted."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import AfterFork, Runner, Settings
from modelport.runtime.engines.torch.call import positional_runner

# The entries of one file share its weights.
_OPEN: weakref.WeakValueDictionary[tuple[Path, int, int], Any] = weakref.WeakValueDictionary()
_NUMBERS = {"int": int, "float": float, "Optional[int]": int, "Optional[float]": float}


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    status = path.stat()
    key = path, status.st_ino, status.st_mtime_ns
    if (module := _OPEN.get(key)) is None:
        module = _OPEN[key] = torch.jit.load(path, map_location="cpu")
    name = settings.method or "forward"
    kinds = [_NUMBERS.get(each.type.annotation_str) for each in module._c._get_method(name).schema.arguments[1:]]

    def call(*tensors: torch.Tensor) -> Any:
        return getattr(module, name)(*[kind(t) if kind else t for kind, t in zip(kinds, tensors, strict=False)])

    return positional_runner(call, signature, settings)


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
