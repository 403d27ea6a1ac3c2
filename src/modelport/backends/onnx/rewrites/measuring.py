"""Take a tensor's shape from the graph's inputs, so that nothing is computed only to be measured."""

import functools
from collections.abc import Callable, Iterable

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Dim, Writer, attribute, dims, discard, is_op, operand, replace


def size_from(inputs: Iterable[ir.Value], write: Writer, dim: Dim) -> ir.Value | None:
    if isinstance(dim, int):
        return write.constant([dim])
    found = ((value, shape) for value in inputs if dim in (shape := dims(value) or []))
    return next((write.size(value, shape.index(dim)) for value, shape in found), None)


def detach_shape(node: ir.Node, size_of: Callable[[Dim], ir.Value | None]) -> bool:
    """Whether all the sizes that this Shape reads were known."""
    wanted = (dims(node.inputs[0]) or [])[attribute(node, "start") : attribute(node, "end")]
    sizes = list(map(size_of, wanted))
    if not sizes or not all(sizes):
        return False
    replace(node.outputs[0], Writer(node)("Concat", *sizes, axis=0))
    discard(node)
    return True


def drop_only_measured(graph: ir.Graph) -> int:
    """From the end, since each that goes may leave an earlier one with no other reader."""
    count = 0
    for node in reversed(list(graph)):
        source = operand(node, 0) if node.graph is graph and is_op(node, "Shape") else None
        if (
            source
            and source.producer()
            and not source.is_graph_output()
            and all(is_op(each, "Shape") for each in source.consumers())
        ):
            count += detach_shape(node, functools.partial(size_from, graph.inputs, Writer(node)))
    return count
