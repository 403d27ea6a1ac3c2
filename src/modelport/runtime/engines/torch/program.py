"""Put an exported program on a device, as a function from flat tensors to flat tensors."""

from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from modelport.runtime.engines.torch.clamping import add_flag, all_nodes
from modelport.runtime.engines.torch.pt2_file import load_program

_ATEN: Any = torch.ops.aten
# They read a tensor's values on the host.
_SYNCHRONISING = ("cond", "while_loop", "item", "_local_scalar_dense", "is_nonzero", "equal", "istft")


def moved(program: torch.export.ExportedProgram, device: str) -> torch.export.ExportedProgram:
    """It changes the program. Another device's kernels give other strides, which a view may not be able to take."""
    for node in all_nodes(program.graph_module):
        if node.target is _ATEN.view.default:
            node.target = _ATEN.reshape.default
    program = move_to_device_pass(program, device)
    for part in program.graph_module.modules():
        if isinstance(part, GraphModule):
            part.recompile()
    return program


def open_program(path: Path, device: str) -> GraphModule:
    return as_function(moved(load_program(path), device))


def as_function(program: torch.export.ExportedProgram) -> GraphModule:
    """Its last output is a flag: whether an index had to be clamped, which makes the others wrong."""
    module = program.module(check_guards=False)
    values = (node.meta.get("val") for node in module.graph.nodes)
    add_flag(module, next(each.device for each in values if isinstance(each, torch.Tensor)))
    return module


def can_capture(module: GraphModule) -> bool:
    """A graph replays the same kernels with the same sizes, so neither may depend on a tensor's values."""
    for node in all_nodes(module):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        values = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor | torch.SymInt)]
        if name in _SYNCHRONISING or any(map(has_free_unbacked_symbols, values)):
            return False
    return True
