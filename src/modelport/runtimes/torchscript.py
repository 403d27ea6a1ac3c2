"""TorchScript files, traced or scripted."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import torch

from modelport.core.signature import Signature
from modelport.core.tensors import Array, Tensors
from modelport.runtimes.open import Runner, Settings
from modelport.runtimes.torch_call import positional_runner


def open_artifact(path: Path, signature: Signature, settings: Settings) -> Runner:
    return positional_runner(torch.jit.load(path, map_location="cpu"), signature, settings)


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
