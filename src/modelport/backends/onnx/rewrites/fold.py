"""Compute now what does not depend on the inputs' values."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    Writer,
    attribute,
    constant,
    discard,
    is_constant,
    is_op,
    replace,
    subgraphs,
)
from modelport.backends.onnx.graph.shapes import ShapeInference, sizes
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.runner import AS_WRITTEN, open_session

_FREE_BYTES = 1 << 20  # A result may outgrow its operands by this much.
_NEVER_FOLDED = (
    "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Multinomial", "Bernoulli", "Dropout",
    "QuantizeLinear", "DequantizeLinear", "Constant",
)  # fmt: skip


def fold_constants(model: ir.Model) -> int:
    """Fold, and leave every value annotated with what is known of its shape. Returns the number of nodes folded."""
    return _fold_graph(model.graph, model, ShapeInference(model))


def _fold_graph(graph: ir.Graph, model: ir.Model, shapes: ShapeInference) -> int:
    count = 0
    for node in graph:
        if is_op(node, "If") and is_constant(node.inputs[0]):
            _inline_branch(node, graph)
            count += 1
            continue
        count += sum(_fold_graph(inner, model, shapes) for inner in subgraphs(node))
        shapes.annotate(node)
        if is_op(node, "Identity") and node.outputs[0].is_graph_output():
            continue
        results = _from_sizes(node) or _evaluate(node, model)
        if results:
            for output, array in zip(node.outputs, results, strict=True):
                replace(output, Writer(node).constant(array))
            discard(node)
            count += 1
    return count


def _inline_branch(node: ir.Node, graph: ir.Graph) -> None:
    """The branch's nodes go after the If, where the walk meets them next."""
    branch = attribute(node, "then_branch" if np.all(constant(node.inputs[0])) else "else_branch")
    nodes, results = list(branch), list(branch.outputs)
    branch.outputs.clear()
    for name in list(branch.initializers):
        value = branch.initializers.pop(name)
        value.replace_all_uses_with(moved := Writer(node).constant(value.const_value.numpy()))
        results = [moved if result is value else result for result in results]
    branch.remove(nodes)
    copies = [ir.node("Identity", [result]) for result in results]
    graph.insert_after(node, nodes + copies)
    for output, copy in zip(node.outputs, copies, strict=True):
        new = copy.outputs[0]
        new.type, new.shape, new.name = output.type, output.shape, output.name
        output.replace_all_uses_with(new, replace_graph_outputs=True)
    discard(node)


def _from_sizes(node: ir.Node) -> list[Array] | None:
    output = node.outputs[0]
    contents = sizes(output)
    if contents is None or output.dtype is None or any(isinstance(item, str) for item in contents.flat):
        return None
    return [contents.astype(output.dtype.numpy())]


def _evaluate(node: ir.Node, model: ir.Model) -> list[Array] | None:
    inputs = list(dict.fromkeys(value for value in node.inputs if value is not None))
    if node.domain != "" or node.op_type in _NEVER_FOLDED or subgraphs(node) or not all(map(is_constant, inputs)):
        return None
    if not all(isinstance(output.type, ir.TensorType) and output.name for output in node.outputs):
        return None
    # An operand that others read stays in the file, so it pays for nothing.
    allowed = _FREE_BYTES + sum(_bytes(value) for value in inputs if len(value.consumers()) == 1)
    if sum(map(_bytes, node.outputs)) > allowed:
        return None
    feeds = {value.name: constant(value) for value in inputs}
    if node.op_type == "Transpose":
        return [np.transpose(np.asarray(feeds[inputs[0].name]), attribute(node, "perm"))]
    results = _run_alone(node, inputs, model)
    return results if results and sum(array.nbytes for array in results) <= allowed else None


def _bytes(value: ir.Value) -> float:
    if value.shape is None or value.dtype is None or value.dtype.is_string() or not value.shape.is_static():
        return 0
    return math.prod(value.shape.numpy()) * value.dtype.itemsize


def _run_alone(node: ir.Node, inputs: list[ir.Value], model: ir.Model) -> list[Array] | None:
    copies = {value: ir.val(value.name, value.dtype, value.shape) for value in inputs}
    outputs = [ir.val(output.name, output.dtype) for output in node.outputs]
    operands = [None if value is None else copies[value] for value in node.inputs]
    alone = ir.Node("", node.op_type, operands, node.attributes.values(), outputs=outputs)
    graph = ir.Graph(list(copies.values()), outputs, nodes=[alone], opset_imports={"": model.opset_imports[""]})
    try:
        proto = ir.to_proto(ir.Model(graph, ir_version=max(model.ir_version, 4)))
        session = open_session(proto.SerializeToString(), AS_WRITTEN, enable_cpu_mem_arena=False)
        results: list[Array] = session.run(None, {value.name: constant(value) for value in inputs})
    except Exception:  # ONNX Runtime's errors share no base class. A node that it cannot run stays as it is.
        return None
    same_types = all(out.dtype and out.dtype.numpy() == got.dtype for out, got in zip(outputs, results, strict=True))
    return results if same_types else None
