"""Put an exported program on a device, as a function from flat tensors to flat tensors."""

import operator
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.export.passes import move_to_device_pass
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols
from torch.utils._pytree import tree_leaves

from modelport.runtime.engines.torch.indices import any_of, call_clamped, takes_indices
from modelport.runtime.engines.torch.pt2_file import load_program

_ATEN: Any = torch.ops.aten
# They read a tensor's values on the host.
_SYNCHRONISING = ("cond", "while_loop", "item", "_local_scalar_dense", "is_nonzero", "equal", "istft")


def all_nodes(module: torch.nn.Module) -> Iterator[Node]:
    """With those of its branches and loops."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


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
    graph, flags = module.graph, []
    for node in [each for each in graph.nodes if takes_indices(each.target)]:
        with graph.inserting_before(node):
            both = graph.call_function(call_clamped, (node.target, *node.args), node.kwargs)
            flags.append(graph.call_function(operator.getitem, (both, 1)))
        node.target, node.args, node.kwargs = operator.getitem, (both, 0), {}
    output = graph.output_node()
    with graph.inserting_before(output):
        flag = graph.call_function(any_of, (flags, graph.find_nodes(op="placeholder")[0]))
    output.args = ((*tree_leaves(output.args), flag),)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return module


def can_capture(module: GraphModule) -> bool:
    """A graph replays the same kernels with the same sizes, so neither may depend on a tensor's values."""
    for node in all_nodes(module):
        name = getattr(node.target, "__name__", "").partition(".")[0]
        values = [each for each in tree_leaves(node.meta.get("val")) if isinstance(each, torch.Tensor | torch.SymInt)]
        if name in _SYNCHRONISING or any(map(has_free_unbacked_symbols, values)):
            return False
    return True
