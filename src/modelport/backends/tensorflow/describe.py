"""What a SavedModel, a Keras file or a TensorFlow Lite file holds: its kind, its entries and its operators."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.core.contents import Contents
from modelport.build.sources.source import Context
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.nesting import flatten_outputs
from modelport.runtime.core.signature import Signature, TensorSpec

_PLUMBING = ("Const", "Identity", "NoOp", "Placeholder", "ReadVariableOp", "VarHandleOp")


def read_saved_model(path: Path) -> Contents:
    """Only the graph is read, not the variables."""
    import tensorflow as tf
    from tensorflow.python.saved_model.loader_impl import parse_saved_model

    def specs(ports: Mapping[str, Any]) -> tuple[TensorSpec, ...]:
        shapes = {name: tf.TensorShape(port.tensor_shape) for name, port in ports.items()}
        return tuple(
            _spec(name, tf.as_dtype(ports[name].dtype).name, None if shape.rank is None else shape.as_list())
            for name, shape in sorted(shapes.items())
        )

    try:
        graphs = list(parse_saved_model(str(path)).meta_graphs)
        graph = next((each for each in graphs if tf.saved_model.SERVING in each.meta_info_def.tags), graphs[0])
    except (OSError, IndexError):
        raise InputError(f"{path} is truncated or not a SavedModel. Save or copy it again.") from None
    signatures = {name: each for name, each in sorted(graph.signature_def.items()) if not name.startswith("__")}
    entries = {name: Signature(specs(each.inputs), specs(each.outputs)) for name, each in signatures.items()}
    outputs = [port.name for each in signatures.values() for port in each.outputs.values()]
    return Contents(
        f"SavedModel, TensorFlow {graph.meta_info_def.tensorflow_version}", entries, _count(graph.graph_def, outputs)
    )


def _count(graph: Any, outputs: list[str]) -> Counter[str]:
    """The operators behind these outputs. The rest of the graph saves and restores."""
    top = {node.name: node for node in graph.node}
    functions = {each.signature.name: each for each in graph.library.function}
    nodes, pending = [], list(outputs)
    while pending:
        if (node := top.pop(pending.pop().lstrip("^").partition(":")[0], None)) is not None:
            nodes.append(node)
            pending += node.input
    for node in nodes:  # It grows by the body of each function that is called.
        for called in (functions.pop(each.func.name, None) for each in node.attr.values()):
            nodes += called.node_def if called else []
    return Counter(node.op for node in nodes if node.op not in _PLUMBING and not node.op.endswith("PartitionedCall"))


def read_keras(path: Path) -> Contents:
    from modelport.backends.tensorflow.source.keras_file import open_keras

    entry: Any = open_keras(path, Context()).entries["forward"]
    layers = Counter(type(layer).__name__ for layer in entry.layers[1:] if type(layer).__name__ != "InputLayer")
    if entry.declared is None:
        inputs = tuple(_spec(name, "tensor", None) for name in entry.parameters())
        return Contents("Keras", {"forward": Signature(inputs)}, layers)
    results = flatten_outputs(entry.trace(entry.declared).structured_outputs)
    outputs = tuple(_spec(name, each.dtype.name, each.shape) for name, each in results.items())
    return Contents("Keras", {"forward": Signature(entry.declared.inputs, outputs, entry.declared.axes)}, layers)


def read_tflite(path: Path) -> Contents:
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    def specs(ports: Iterable[tuple[str, Any]]) -> tuple[TensorSpec, ...]:
        return tuple(_spec(name, np.dtype(each["dtype"]).name, each["shape_signature"]) for name, each in ports)

    try:
        model = Interpreter(str(path), experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES)
        runners = {name: model.get_signature_runner(name) for name in model.get_signature_list()}
    except (ValueError, RuntimeError) as error:
        raise InputError(f"LiteRT cannot read {path}: {first_line(error, 200)}. Convert it again.") from None
    entries = {
        name: Signature(specs(runner.get_input_details().items()), specs(runner.get_output_details().items()))
        for name, runner in runners.items()
    }
    unnamed = (
        specs((each["name"], each) for each in ports)
        for ports in (model.get_input_details(), model.get_output_details())
    )
    operators = Counter(each["op_name"] for each in model._get_ops_details())
    return Contents("TensorFlow Lite", entries or {"forward": Signature(next(unnamed), next(unnamed))}, operators)


def _spec(name: str, dtype: str, shape: Iterable[Any] | None) -> TensorSpec:
    if shape is None:
        return TensorSpec(name, dtype, ("...",))
    return TensorSpec(name, dtype, tuple("?" if size is None or size < 0 else int(size) for size in shape))
