"""The graph that an entry's callers see, made from one with a KV cache so that the two can share their weights."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.finish import declare_inputs, output_names
from modelport.backends.onnx.graph.files import load_model, save_beside, save_model
from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    clean,
    dims,
    discard,
    keep_first_output,
    operand,
    producer,
    replace,
)
from modelport.backends.onnx.kernels.paged_form import save_paged_form
from modelport.runtime.core.errors import StepError
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.kv_cache_names import FILLED, KEPT, WRITTEN, cached_path
from modelport.runtime.generation.rules import IDS, IMAGE_EMBEDS, MASK, POSITIONS


def save_both(cached: ir.Model, target: Path, signature: Signature) -> None:
    """The cached and paged forms beside `target`, and there the entry, which runs on a KV cache of its own."""
    save_model(cached, target, is_shared=True)
    entry = load_model(target.replace(cached_path(target)))
    as_entry(entry, signature)
    save_beside(entry, target)
    save_paged_form(target)


def as_entry(cached: ir.Model, signature: Signature) -> None:
    """In place. A language model starts from empty KV caches, and a decoder from copies of those that it is given."""
    graph, write = cached.graph, Writer(next(iter(cached.graph)))
    inputs = {str(value.name): value for value in graph.inputs}
    caches = [inputs[str(value.name).removesuffix(WRITTEN)] for value in graph.outputs[1:]]
    if KEPT in inputs:
        sizes = write("Shape", inputs[IDS])
        for cache in caches:
            _, heads, _, size = dims(cache) or []
            shape = write("Add", write("Mul", write("Gather", sizes, [0, 0, 1, 0]), [1, 0, 1, 0]), [0, heads, 0, size])  # type: ignore[list-item]
            zero = ir.tensor(np.zeros(1, (cache.dtype or FLOAT).numpy()))
            _compute_input(cache, write("ConstantOfShape", shape, value=zero))
        _compute_input(inputs[FILLED], write.constant([0]))
        _as_forward(cached, signature)
        return
    _compute_input(inputs[FILLED], write.size(caches[0], 2))
    for number, cache in enumerate(caches, 1):
        uses, written = [use for use in cache.uses() if use.node.op_type != "Shape"], graph.outputs[number]
        longer = write("Cast", write("Pad", cache, [0, 0, 0, 0, 0, 0, 1, 0]), to=int(cache.dtype or FLOAT))
        for reader, index in uses:
            reader.replace_input_with(index, longer)
        cache.type, written.shape = ir.TensorType(FLOAT), None  # A new type, since values share theirs.
        graph.append(cast := ir.node("Cast", [written], {"to": int(FLOAT)}))
        graph.outputs[number] = cast.outputs[0]
    _declare(cached, signature)


def drop_cache(model: ir.Model, pairs: Mapping[str, str], signature: Signature) -> None:
    """In place, for a language model in standard operators, whose KV caches grow by concatenation."""
    graph, write = model.graph, Writer(next(iter(model.graph)))
    inputs, growths = {value.name: value for value in graph.inputs}, find_growths(graph, pairs)
    keep_first_output(graph)
    for growth in growths:
        past = operand(growth, 0)
        replace(growth.outputs[0], operand(growth, 1))
        discard(growth)
        _, heads, _, size = dims(past) or []
        shape = write("Concat", write.size(inputs[IDS], 0), np.array([heads, 0, size]), axis=0)
        _compute_input(past, write("ConstantOfShape", shape))
    _as_forward(model, signature)


def _as_forward(model: ir.Model, signature: Signature) -> None:
    """The graph's metadata says how the model numbers the positions when it is given none."""
    graph, write = model.graph, Writer(next(iter(model.graph)))
    inputs, given = {str(value.name): value for value in graph.inputs}, signature.input_names
    keep_first_output(graph)
    length = write("Gather", write("Shape", inputs[IDS]), np.int64(1))
    _compute_input(inputs[KEPT], write("Range", np.int64(0), length, np.int64(1)))
    ones = write("ConstantOfShape", write("Shape", inputs[IDS]), value=ir.tensor(np.ones(1, np.int64)))
    if POSITIONS not in given:
        counted = inputs[MASK] if model.metadata_props.get(POSITIONS) == MASK else ones
        _compute_input(
            inputs[POSITIONS], write("Sub", write("Mul", write("CumSum", counted, np.int64(1)), counted), [1])
        )
    if MASK not in given:
        _compute_input(inputs[MASK], ones)
    for spec in (spec for spec in signature.inputs if spec.dtype != "int64" and spec.name != IMAGE_EMBEDS):
        uses, wide = list(inputs[spec.name].uses()), write("Cast", inputs[spec.name], to=int(ir.DataType.INT64))
        for reader, index in uses:
            reader.replace_input_with(index, wide)
        inputs[spec.name].type = ir.TensorType(ir.DataType.from_numpy(np.dtype(spec.dtype)))
    _declare(model, signature)


def _compute_input(value: ir.Value, computed: ir.Value) -> None:
    assert isinstance(value.graph, ir.Graph)
    value.graph.inputs.remove(value)
    value.replace_all_uses_with(computed)


def _declare(model: ir.Model, signature: Signature) -> None:
    """What is noted of the inner shapes was for other inputs."""
    graph = model.graph
    graph.sort()
    for node in graph.all_nodes():
        for value in node.outputs:
            value.shape = None
    declare_inputs(model, signature)
    for value, name, spec in zip(graph.outputs, output_names(signature), signature.outputs, strict=True):
        value.name, value.dtype, value.shape = name, FLOAT, ir.Shape(spec.shape)
    clean(model)


def find_growths(graph: ir.Graph, pairs: Mapping[str, str]) -> list[ir.Node]:
    """For each KV cache, the node that appends to it. Raises StepError."""
    inputs, outputs = ({value.name: value for value in values} for values in (graph.inputs, graph.outputs))
    return [_growth_of(outputs[output], inputs[target]) for output, target in pairs.items()]


def _growth_of(present: ir.Value, past: ir.Value) -> ir.Node:
    while copy := producer(present, "Identity"):
        present = operand(copy, 0)
    node, shape = producer(present, "Concat"), dims(past) or []
    is_plain = len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int) and past.dtype == FLOAT
    if not (node and is_plain and node.inputs[:-1] == (past,) and attribute(node, "axis") in (2, -2)):
        raise StepError(f'the KV cache "{past.name}" is not a list of keys or values that only grows')
    return node
