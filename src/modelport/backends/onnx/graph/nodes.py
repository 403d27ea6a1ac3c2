"""The vocabulary of rewrite rules: read a node's neighbours, and write its replacement."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from modelport.runtime.core.tensors import Array

CONTRIB = "com.microsoft"
FLOAT = ir.DataType.FLOAT

Dim: TypeAlias = int | str
NodeInput: TypeAlias = ir.Value | Array | np.generic | Sequence[int] | None
# A rule gives the value that takes the place of the node's first output, or None where it does not apply.
Rule: TypeAlias = Callable[[ir.Node], ir.Value | None]

_serial = itertools.count()


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def operand(node: ir.Node, index: int) -> ir.Value:
    value = node.inputs[index]
    assert value is not None
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    if found is None:
        return default
    return list(found.value) if found.type == ir.AttributeType.INTS else found.value


def attribute_values(node: ir.Node) -> dict[str, Any]:
    """For a Writer, to give another node the same ones."""
    return {name: each.value for name, each in node.attributes.items()}


def producer(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def only_consumer(value: ir.Value, *op_types: str) -> ir.Node | None:
    """The one node that reads `value`, if nothing else does and it is one of `op_types`."""
    consumers = value.consumers()
    if len(consumers) != 1 or value.is_graph_output() or consumers[0].graph is not value.graph:
        return None
    return consumers[0] if is_op(consumers[0], *op_types) else None


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def constant(value: ir.Value | None) -> Array | None:
    if value is None or value.const_value is None or value.is_graph_input():
        return None
    return value.const_value.numpy()


def scalar(value: ir.Value | None) -> float | None:
    """The number in a constant of one element."""
    if value is None or value.const_value is None or value.const_value.size != 1:
        return None
    array = constant(value)
    return None if array is None or array.dtype.kind not in "biuf" else float(array.item())


def integers(node: ir.Node, index: int, name: str = "") -> list[int] | None:
    """Constant integers that are an input in later opsets and the attribute `name` in earlier ones."""
    if name in node.attributes:
        return list(attribute(node, name))
    array = constant(optional(node, index))
    return None if array is None else [int(item) for item in array.ravel()]


def split_constant(node: ir.Node) -> tuple[ir.Value, Array] | None:
    """The variable and the constant operand of a commutative operator."""
    for index in (1, 0):
        if (array := constant(node.inputs[index])) is not None:
            return operand(node, 1 - index), array
    return None


def dims(value: ir.Value | None) -> list[Dim] | None:
    """Sizes and axis names. Two axes have the same name only if they are always equal."""
    if value is None or value.shape is None:
        return None
    return [dim if isinstance(dim, int) else dim.value or f"?{next(_serial)}" for dim in value.shape]


def with_dims(value: ir.Value, sizes: Sequence[Dim]) -> ir.Value:
    """Note the sizes of a new value, for the rules that come before the next inference. It is a float unless typed."""
    value.dtype, value.shape = value.dtype or FLOAT, ir.Shape(sizes)
    return value


def forget_inner_axes(model: ir.Model) -> None:
    """tract takes two names for two sizes, and refuses a graph in which it finds that they are one."""
    named = {dim for value in model.graph.inputs for dim in value.shape or ()}
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if value.shape is not None and not (value.is_graph_output() and value.graph is model.graph):
                value.shape = ir.Shape([dim if isinstance(dim, int) or dim in named else None for dim in value.shape])


def keep_first_output(graph: ir.Graph) -> None:
    """Values that are deleted from the list, and not popped, go on taking themselves for outputs."""
    while len(graph.outputs) > 1:
        graph.outputs.pop()


def rank(value: ir.Value | None) -> int | None:
    return None if value is None or value.shape is None else len(value.shape)


def opset(node: ir.Node) -> int:
    """The standard opset in force. `rewrite` notes it on subgraphs, which have no imports of their own."""
    assert node.graph is not None
    return int(node.graph.opset_imports.get("") or node.graph.meta["opset"])


class Writer:
    """Adds nodes just before `anchor`. Operands that are not values become initializers."""

    def __init__(self, anchor: ir.Node) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self._anchor = anchor
        self._graph = anchor.graph

    def __call__(self, operator: str, *inputs: NodeInput, **attributes: Any) -> ir.Value:
        return self.several(1, operator, *inputs, **attributes)[0]

    def several(self, outputs: int, operator: str, /, *inputs: NodeInput, **attributes: Any) -> Sequence[ir.Value]:
        """An `operator` that is not standard is named with its domain, as in "com.microsoft.Gelu"."""
        domain, _, op_type = operator.rpartition(".")
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        results = [ir.Value(name=self._name()) for _ in range(outputs)]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=results, name=results[0].name)
        self._graph.insert_before(self._anchor, node)
        return node.outputs

    def along(self, op_type: str, source: ir.Value, axes: Sequence[int], **attributes: Any) -> ir.Value:
        """An operator whose axes were an attribute in earlier opsets."""
        since = 13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18
        if opset(self._anchor) < since:
            return self(op_type, source, axes=list(axes), **attributes)
        return self(op_type, source, axes, **attributes)

    def size(self, source: ir.Value, axis: int) -> ir.Value:
        """The size of one axis, as a tensor of one element."""
        return self("Gather", self("Shape", source), [axis])

    def constant(self, data: Array | np.generic | Sequence[int]) -> ir.Value:
        array = np.asarray(data) if isinstance(data, np.ndarray | np.generic) else np.array(data, np.int64)
        tensor = ir.tensor(array, name=self._name())
        value = ir.val(tensor.name, tensor.dtype, array.shape, const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def _name(self) -> str:
        # `clean` renumbers these, so that names do not depend on what the process did before.
        return f"~{next(_serial)}"


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make every reader of `old` read `new`. A graph's output keeps its name."""
    if new.type is None:
        new.type = old.type
    if new.shape is None:
        new.shape = old.shape
    if old.is_graph_output():
        node = old.producer()
        assert node is not None
        output = Writer(node)("Identity", new)
        output.type, output.shape = old.type, old.shape
        output.name, old.name = old.name, output.name
        old.replace_all_uses_with(output, replace_graph_outputs=True)
    else:
        old.replace_all_uses_with(new)


def discard(node: ir.Node) -> None:
    """Remove a node that nothing reads, and whatever only it read: rules count readers, and weights hold memory."""
    pending = [node]
    while pending:
        node = pending.pop()
        if node.graph is None or any(output.uses() or output.is_graph_output() for output in node.outputs):
            continue
        inputs = [value for value in node.inputs if value is not None]
        for graph in subgraphs(node):
            for inner in graph.all_nodes():
                for index in range(len(inner.inputs)):
                    inner.replace_input_with(index, None)
        node.graph.remove(node, safe=True)
        for value in inputs:
            if (source := value.producer()) is not None:
                pending.append(source)
            elif value.is_initializer() and is_constant(value) and not value.uses() and not value.is_graph_output():
                assert isinstance(value.graph, ir.Graph) and value.name is not None
                del value.graph.initializers[value.name]


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    return [found.as_graph() for found in node.attributes.values() if found.type == ir.AttributeType.GRAPH]


def rewrite(model: ir.Model, *rules: Rule) -> int:
    """Offer each node to the rules, once, in order. Returns how many nodes were replaced."""
    count = 0
    for graph in list(model.graphs()):
        graph.meta["opset"] = model.opset_imports.get("", 1)
        for node in list(graph):
            for rule in rules:
                if node.graph is not None and (new := rule(node)) is not None:
                    replace(node.outputs[0], new)
                    discard(node)
                    count += 1
    return count


def clean(model: ir.Model) -> None:
    """Drop what nothing reads, import the domains in use, and give new values short, repeatable names."""
    common.IdentityEliminationPass()(model)
    common.RemoveUnusedNodesPass()(model)
    nodes = list(model.graph.all_nodes())
    if any(node.domain == CONTRIB for node in nodes):
        model.opset_imports.setdefault(CONTRIB, 1)
    values = [value for graph in model.graphs() for value in (*graph.inputs, *graph.initializers.values())]
    values += [value for node in nodes for value in node.outputs]
    taken = {value.name for value in values} | {node.name for node in nodes}
    names = (name for number in itertools.count() if (name := f"t{number}") not in taken)
    for value in values:
        if value.name and value.name.startswith("~"):
            value.name = next(names)
    for node in nodes:
        if not node.name or node.name.startswith("~"):
            node.name = f"{node.op_type}_{next(names)}"
    common.NameFixPass()(model)
