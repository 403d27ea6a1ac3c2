"""Pick a row before the work that is done row by row, not after it.

A classifier that reads one token needs its last feed-forward block for that token alone.
"""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, attribute, constant, dims, is_constant, is_op, operand, rank

_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Pow", "Erf", "Tanh", "Sigmoid", "Relu", "Gelu", "Sqrt", "Neg")


def select_early(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "Gather") or rank(node.inputs[1]) != 0 or (index := constant(node.inputs[1])) is None:
        return None
    source = operand(node, 0)
    if (shape := dims(source)) is None or not shape:
        return None
    # Counted from the end, as broadcasting counts.
    axis = attribute(node, "axis", 0) % len(shape) - len(shape)
    region = _rowwise_region(node, axis) if axis < -1 and shape[axis] != 1 else []
    if not any(is_op(member, "MatMul") for member in region):
        return None
    write = Writer(node)
    narrowed: dict[ir.Value | None, ir.Value] = {}
    for member in region:
        for value in _row_operands(member, axis) or ():
            if value not in narrowed:
                narrowed[value] = write("Gather", value, index.reshape(1), axis=len(dims(value) or ()) + axis)
        inputs = [narrowed.get(value, value) for value in member.inputs]
        narrowed[member.outputs[0]] = write(member.op_type, *inputs, **member.attributes)
    return write("Gather", narrowed[source], np.int64(0), axis=len(shape) + axis)


def _rowwise_region(selection: ir.Node, axis: int) -> list[ir.Node]:
    """In order, the nodes whose rows are read by the selection alone."""
    pending, members = [operand(selection, 0)], {selection: None}
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or node in members or node.graph is not selection.graph or len(node.outputs) > 1:
            continue
        is_private = not value.is_graph_output() and all(reader in members for reader in value.consumers())
        if is_private and (operands := _row_operands(node, axis)) is not None:
            pending += operands
            members[node] = None
    return list(members)[:0:-1]


def _row_operands(node: ir.Node, axis: int) -> list[ir.Value] | None:
    """The operands that have the axis, or None if the node mixes its rows."""
    if is_op(node, "MatMul"):
        return [operand(node, 0)] if is_constant(node.inputs[1]) and rank(node.inputs[1]) == 2 else None
    result = dims(node.outputs[0])
    if result is None:
        return None
    is_row_norm = is_op(node, "LayerNormalization") and attribute(node, "axis", -1) in (-1, len(result) - 1)
    if not is_row_norm and not is_op(node, *_ELEMENTWISE):
        return None
    operands = []
    for value in filter(None, node.inputs):
        if (shape := dims(value)) is None:
            return None
        if len(shape) >= -axis and shape[axis] != 1:
            if shape[axis] != result[axis]:
                return None
            operands.append(value)
    return operands
