"""Clamp each index in a program's graph, and carry a flag for those that moved out of its branches and loops."""

import copy
import operator
from collections.abc import Iterator
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node
from torch.utils._pytree import tree_leaves

from modelport.runtime.engines.torch.indices import any_of, call_clamped, takes_indices


def all_nodes(module: torch.nn.Module) -> Iterator[Node]:
    """With those of its branches and loops."""
    for part in module.modules():
        if isinstance(part, GraphModule):
            yield from part.graph.nodes


def add_flag(module: GraphModule, device: torch.device, earlier: Node | None = None) -> int:
    """Give it one more output, and return its place: whether an index had to be clamped, or `earlier` is set."""
    graph, flags = module.graph, [earlier] if earlier else []
    for node in list(graph.nodes):
        parts = _subgraphs(module, node)
        if takes_indices(node.target):
            flags.append(_clamp(node))
        elif any(takes_indices(inner.target) for part in parts for inner in all_nodes(part)):
            is_loop = node.target is torch.ops.higher_order.while_loop
            flags += _through_loop(module, node, device) if is_loop else [_through(node, parts, device)]
    output = graph.output_node()
    with graph.inserting_before(output):
        outputs = *tree_leaves(output.args), graph.call_function(any_of, (flags, device))
    output.args = (outputs,)
    graph.set_codegen(torch.fx.graph.CodeGen())
    module.recompile()
    return len(outputs) - 1


def _subgraphs(module: GraphModule, node: Node) -> list[GraphModule]:
    held = (operator.attrgetter(str(each.target))(module) for each in node.all_input_nodes if each.op == "get_attr")
    return [each for each in held if isinstance(each, GraphModule)]


def _clamp(node: Node) -> Node:
    target: Any = node.target
    with node.graph.inserting_before(node):
        both = node.graph.call_function(call_clamped, (target, *node.args), node.kwargs)
    node.target, node.args, node.kwargs = operator.getitem, (both, 0), {}
    return _item(both, 1)


def _item(node: Node, place: int) -> Node:
    with node.graph.inserting_after(node):
        return node.graph.call_function(operator.getitem, (node, place))


def _through(node: Node, parts: list[GraphModule], device: torch.device) -> Node:
    """For an operator that gives what its subgraphs give: a branch, a map, or a region without gradients."""
    places = [add_flag(part, device) for part in parts]
    return _item(node, places[0])


def _through_loop(module: GraphModule, node: Node, device: torch.device) -> list[Node]:
    """The body carries its flag. A bad index in the condition ends the loop, after which that is looked at again."""
    (condition, body), graph = _subgraphs(module, node), module.graph
    carried, others = cast(tuple[Any, Any], node.args[2:])
    _add_input(condition, len(carried))
    add_flag(body, device, _add_input(body, len(carried)))
    add_flag(condition, device)
    module.add_submodule(name := f"{node.name}_condition", copy.deepcopy(condition))
    output = condition.graph.output_node()
    with condition.graph.inserting_before(output):
        output.args = (condition.graph.call_function(_goes_on, tuple(tree_leaves(output.args))),)
    condition.recompile()

    with graph.inserting_before(node):
        node.args = *node.args[:2], (*carried, graph.call_function(any_of, ([], device))), tuple(others)
    with graph.inserting_before(graph.output_node()):
        last = [graph.call_function(operator.getitem, (node, place)) for place in range(len(carried) + 1)]
        again = graph.call_module(name, (*last, *others))
    return [last[-1], _item(again, 1)]


def _add_input(module: GraphModule, place: int) -> Node:
    with module.graph.inserting_after(module.graph.find_nodes(op="placeholder")[place - 1]):
        return module.graph.placeholder("was_clamped")


def _goes_on(condition: torch.Tensor, was_clamped: torch.Tensor) -> torch.Tensor:
    return condition & ~was_clamped
