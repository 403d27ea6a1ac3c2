"""Turn the markers that `control_flow` leaves in an exported graph into If and Loop nodes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from modelport.backends.torch.repairs.nodes import MARKERS


def build_subgraphs(model: ir.Model) -> None:
    if model.opset_imports.pop(MARKERS, None) is None:
        return
    graph = model.graph
    for marker in [node for node in graph if node.domain == MARKERS]:  # Inner ones come before those around them.
        if marker.op_type == "Select":
            _build_if(graph, marker)
        elif marker.op_type == "End":
            _build_loop(graph, marker)
        elif marker.op_type == "Join":
            marker.domain, marker.op_type = "", "ConcatFromSequence"
    graph.sort()
    common.NameFixPass()(model)


def _present(values: Sequence[ir.Value | None]) -> list[ir.Value]:
    return [value for value in values if value is not None]


def _within(node: ir.Node) -> Iterator[ir.Node]:
    yield node
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield from attribute.as_graph().all_nodes()


def _node(op: str, *inputs: ir.Value, outputs: int = 1, **attributes: Any) -> ir.Node:
    return ir.node(op, inputs, attributes, num_outputs=outputs)


def _subgraph(inputs: list[ir.Value], results: Sequence[ir.Value], nodes: list[ir.Node], name: str) -> ir.Graph:
    copies = [_node("Identity", value) for value in results]  # A subgraph's outputs have to be its own.
    for each, value in zip(copies, results, strict=True):
        each.outputs[0].type = value.type
    return ir.Graph(inputs, [each.outputs[0] for each in copies], nodes=[*nodes, *copies], name=name)


def _replace(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    for before, after in zip(old, new, strict=True):
        after.name, after.type = before.name, after.type or before.type
        before.replace_all_uses_with(after, replace_graph_outputs=True)


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _build_if(graph: ir.Graph, marker: ir.Node) -> None:
    condition, *values = _present(marker.inputs)
    count = len(marker.outputs)
    used = [index for index, value in enumerate(marker.outputs) if _is_used(value)]
    marker.resize_inputs(0)
    holders = [_node("Identity", condition)]
    sides = {"then_branch": [values[n] for n in used], "else_branch": [values[count + n] for n in used]}
    # Each side's results get a user of their own, which is where the walk back from that side starts.
    ends = {name: _node("Sum", *results) for name, results in sides.items()}
    _drop_unused(graph)
    branches = {}
    for name, results in sides.items():
        inside, nodes = {ends[name]}, []
        for node in reversed(graph):
            users = [use.node for value in node.outputs for use in value.uses()]
            leaves = any(value.is_graph_output() for value in node.outputs) or node.op_type in ("Begin", "Constant")
            if users and not leaves and inside.issuperset(users):
                inside.update(_within(node))
                nodes.append(node)
        graph.remove(nodes)
        branches[name] = _subgraph([], results, nodes[::-1], name)
    for holder in (*holders, *ends.values()):
        holder.resize_inputs(0)
    if used:
        branch = _node("If", condition, outputs=len(used), **branches)
        graph.insert_before(marker, branch)
        _replace([marker.outputs[n] for n in used], branch.outputs)
    graph.remove(marker, safe=True)


def _drop_unused(graph: ir.Graph) -> None:
    """What only fed a variable that is never read again must not run: it may be valid on one side alone."""
    for node in reversed(graph):
        if node.domain != MARKERS and not any(map(_is_used, node.outputs)):
            graph.remove(node, safe=True)


def _build_loop(graph: ir.Graph, end: ir.Node) -> None:
    index, again, *values = _present(end.inputs)
    begin = index.producer()
    assert begin is not None
    limit, condition, *initial = _present(begin.inputs)
    carried, fresh, *sizes = end.attributes["counts"].as_ints()
    inside, nodes = {begin}, []
    for node in graph:
        if node is end:
            break
        if any(value.producer() in inside for part in _within(node) for value in _present(part.inputs)):
            inside.add(node)
            nodes.append(node)
    graph.remove(nodes)
    setup: list[ir.Node] = []

    def before(op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        setup.append(_node(op, *inputs, **attributes))
        return setup[-1].outputs[0]

    starts, inner, results, finals = [], [], [], []
    for n in range(carried + fresh):
        dtype = end.outputs[n].dtype or values[n].dtype
        assert dtype is not None
        if n < carried or _is_used(end.outputs[n]):
            # A total that starts as the integer 0 may come out of the first round as a float tensor.
            start = initial[n] if n < carried else before("Constant", value=ir.tensor(np.zeros((), np.float32)))
            starts.append(before("Cast", start, to=int(dtype)))
            inner.append(ir.Value(type=ir.TensorType(dtype)))
            results.append(values[n])
            finals.append(end.outputs[n])
    members = iter(values[carried + fresh :])
    for final, known, added in zip(end.outputs[carried + fresh :], sizes[::2], sizes[1::2], strict=False):
        first, new = [next(members) for _ in range(known)], [next(members) for _ in range(added)]
        dtype = new[0].dtype or final.dtype or ir.DataType.FLOAT
        starts.append(before("SequenceConstruct", *first) if first else before("SequenceEmpty", dtype=int(dtype)))
        sequence = ir.Value(type=ir.SequenceType(ir.TensorType(dtype)))
        inner.append(sequence)
        for member in new:
            nodes.append(_node("SequenceInsert", sequence, member))
            sequence = nodes[-1].outputs[0]
        sequence.type = final.type = inner[-1].type
        results.append(sequence)
        finals.append(final)
    counter, going = ir.val("round", ir.DataType.INT64, []), ir.val("going", ir.DataType.BOOL, [])
    body = _subgraph([counter, going, *inner], [again, *results], nodes, "body")
    end.resize_inputs(0)
    for old, replacement in zip(begin.outputs, [counter, *inner], strict=False):
        old.replace_all_uses_with(replacement)
    # ONNX Runtime takes a negative count for no limit at all.
    rounds = before("Max", limit, before("Constant", value=ir.tensor(np.zeros((), np.int64))))
    loop = _node("Loop", rounds, condition, *starts, outputs=len(finals), body=body)
    graph.insert_before(end, [*setup, loop])
    _replace(finals, loop.outputs)
    graph.remove([begin, end], safe=True)
