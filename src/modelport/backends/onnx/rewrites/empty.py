"""Keep a graph right for empty tensors."""

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import attribute, is_op, operand, producer


def allow_empty_reshapes(model: ir.Model) -> None:
    """ONNX reads a size of 0 as "keep this axis", also one that was computed. In torch it is an empty axis."""
    for node in model.graph.all_nodes() if model.opset_imports[""] >= 14 else ():
        if (
            is_op(node, "Reshape")
            and producer(shape := operand(node, 1), "Concat", "Shape")
            and not _spells_zero(shape)
        ):
            node.attributes["allowzero"] = ir.AttrInt64("allowzero", 1)


def _spells_zero(value: ir.Value | None) -> bool:
    if written := producer(value, "Constant"):
        return bool((attribute(written, "value").numpy() == 0).any())
    joined = producer(value, "Concat")
    return joined is not None and any(map(_spells_zero, joined.inputs))
