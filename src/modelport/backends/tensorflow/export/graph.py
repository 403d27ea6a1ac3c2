"""Trace a TensorFlow entry, and freeze it into a graph that holds its own weights."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import convert_to_constants

from modelport.backends.tensorflow.source.entry import TensorFlowEntry
from modelport.build.sources.own_code import quote, raising_line
from modelport.runtime.core.errors import StepError, first_line
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, as_array

_WRITES = ("AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp")


@dataclass(frozen=True)
class Frozen:
    """`inputs` and `outputs` name tensors of `graph`, in the signature's order. `weights` feed its other inputs.

    `tables` have the keys and values of the lookup tables that those of its inputs stand for.
    """

    graph: Any
    inputs: list[str]
    outputs: list[str]
    weights: dict[str, Array]
    tables: dict[str, tuple[Array, Array]]


def trace(entry: TensorFlowEntry, signature: Signature) -> Any:
    try:
        return entry.trace(signature)
    except Exception as error:
        # AutoGraph opens its message with the user's stack, and ends it with the cause.
        cause = str(error).strip().splitlines()[-1].strip() if "in user code" in str(error) else first_line(error)
        place = raising_line(error, ())
        lines = [f"TensorFlow cannot trace the model: {cause[:300]}", *([quote(*place)] if place else [])]
        fix = "Use tensor operations there, and tf.shape(x) for a size that varies; or fix the axis with --static."
        raise StepError("\n  ".join([*lines, fix])) from error


def freeze(function: Any, signature: Signature, apart_from: float = np.inf) -> Frozen:
    """Weights of `apart_from` bytes or more stay outside the graph, which is a protobuf and cannot pass 2 GB."""
    # The public function would build the graph at once, which leaves no moment to take the weights out.
    definition = _without_xla(function.graph.as_graph_def())
    function.graph.as_graph_def = lambda *_, **__: definition  # The converter takes no definition of its own.
    data = convert_to_constants._FunctionConverterDataInEager(function, False, aggressive_inlining=True)
    weights = {name: each.numpy for name, each in data.tensor_data.items() if each.numpy.nbytes >= apart_from}
    for name, array in weights.items():
        data.tensor_data[name] = data.tensor_data[name]._replace(numpy=np.zeros([0] * array.ndim, array.dtype))
    graph, _ = convert_to_constants._replace_variables_by_constants(data)
    _drop_writes(graph)
    for node in graph.node:
        node.device = ""
        if node.name in weights:
            node.op = "Placeholder"
            del node.attr["value"]
            node.attr["shape"].shape.CopyFrom(tf.TensorShape(weights[node.name].shape).as_proto())
    outputs = dict(zip(sorted(function.structured_outputs), function.outputs, strict=True))
    return Frozen(
        graph,
        [tensor.name for tensor in function.inputs[: len(signature.inputs)]],
        [outputs[name].name for name in signature.output_names],
        {f"{name}:0": array for name, array in weights.items()},
        _tables(function, graph),
    )


def _tables(function: Any, graph: Any) -> dict[str, tuple[Array, Array]]:
    """Each lookup is made to read its table's handle directly."""
    variables = {id(each.handle) for each in function.variables}
    nodes = {node.name: node for node in graph.node}
    found = {}
    captured = zip(function.captured_inputs, function.inputs[::-1][: len(function.captured_inputs)][::-1], strict=True)
    handles = {
        inner.op.name: outer for outer, inner in captured if outer.dtype == tf.resource and id(outer) not in variables
    }
    for node in (each for each in graph.node if each.op == "LookupTableFindV2"):
        while nodes[name := node.input[0].partition(":")[0]].op == "Identity":
            node.input[0] = nodes[name].input[0]
        if name in handles:
            types = {"Tkeys": node.attr["Tin"].type, "Tvalues": node.attr["Tout"].type}
            keys, values = (
                as_array(each.numpy()) for each in tf.raw_ops.LookupTableExportV2(table_handle=handles[name], **types)
            )
            found[f"{name}:0"] = keys[np.argsort(keys)], values[np.argsort(keys)]
    if handles and not found:
        raise StepError("the model reads a resource that only TensorFlow can hold\n  Use --to tf-savedmodel.")
    return found


def _without_xla(graph: Any) -> Any:
    """A function that is marked for XLA, as Keras's grouped convolution is, would not be inlined."""
    functions = graph.library.function
    for holder in (*graph.node, *functions, *(node for each in functions for node in each.node_def)):
        for mark in ("_XlaMustCompile", "_noinline"):
            holder.attr.pop(mark, None)
    return graph


def _drop_writes(graph: Any) -> None:
    """A recurrent layer with dropout advances its seed even at inference. No answer depends on such a write."""
    waits = {f"^{node.name}" for node in graph.node if node.op in _WRITES}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if node.op in _WRITES:
            del graph.node[index]
        else:
            node.input[:] = [name for name in node.input if name not in waits]
