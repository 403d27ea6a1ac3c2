"""The layers whose results decide a tensor's size, as the durations in speech synthesis do."""

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import is_op, subgraphs

# For each operator, the first of its inputs that give a size.
_SIZE_INPUTS = {"ConstantOfShape": 0, "Range": 0, "Expand": 1, "Pad": 1, "Reshape": 1, "Slice": 1, "Tile": 1, "TopK": 1}


def deciding_sizes(graph: ir.Graph) -> set[ir.Node]:
    """The least noise in one of them now and then gives a result of another shape, which no gate accepts."""
    pending: list[ir.Value | None] = []
    for node in graph.all_nodes():
        if is_op(node, *_SIZE_INPUTS):
            pending += node.inputs[_SIZE_INPUTS[node.op_type] : 2 if node.op_type == "Pad" else None]
    found: set[ir.Node] = set()
    while pending:
        value = pending.pop()
        maker = None if value is None else value.producer()
        if maker is not None and maker not in found and not is_op(maker, "Shape", "Size"):
            found.add(maker)
            pending += [*maker.inputs, *(output for inner in subgraphs(maker) for output in inner.outputs)]
    return found
