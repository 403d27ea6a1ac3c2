"""Make the cached form of a graph whose KV caches grow by concatenation.

The writing is always in place. So is the reading, wherever attention has a form that is known; any other reader gets a
copy of the filled part.
"""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Dim,
    Writer,
    dims,
    discard,
    is_op,
    keep_first_output,
    operand,
    replace,
    rewrite,
    with_dims,
)
from modelport.backends.onnx.kernels.functions.define import LEAST_OPSET, define_functions
from modelport.backends.onnx.kernels.kv_cache_form import find_growths
from modelport.backends.onnx.kernels.operators import NO_TERM
from modelport.backends.onnx.kernels.patterns import attention
from modelport.backends.onnx.kv_cache.rotary import Rotation, find_rotation
from modelport.backends.onnx.rewrites.attention import match_attention
from modelport.backends.onnx.rewrites.measuring import detach_shape, size_from
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.kv_cache_names import FILLED, WRITTEN
from modelport.runtime.engines.onnx.kernels import DOMAIN


def derive_cached(model: ir.Model, pairs: Mapping[str, str]) -> None:
    """In place. `pairs` lead from outputs to inputs, each layer's key and then its value. Raises StepError."""
    if model.opset_imports[""] < LEAST_OPSET:
        raise StepError(f"a KV cache that is written in place needs opset {LEAST_OPSET}")
    settle(model)
    _Derivation(model, pairs).run()
    settle(model)
    define_functions(model)


class _Derivation:
    def __init__(self, model: ir.Model, pairs: Mapping[str, str]) -> None:
        self._model, graph = model, model.graph
        self._growths = find_growths(graph, pairs)
        self._pasts = [operand(node, 0) for node in self._growths]
        self._filled = ir.val(FILLED, ir.DataType.INT64, [1])
        write = self._at_start()
        self._total = write("Add", self._filled, self._size_of(self._length_of_new()))
        self._held: dict[ir.Value, ir.Value] = {}  # For a KV cache's filled part, the cache.

    def _at_start(self) -> Writer:
        """The first node may be one that measures a KV cache, and those are removed."""
        return Writer(next(iter(self._model.graph)))

    def _length_of_new(self) -> Dim:
        """By the ids, which are the first input."""
        return (dims(self._model.graph.inputs[0]) or [])[1]

    def _size_of(self, dim: Dim) -> ir.Value | None:
        return size_from((each for each in self._model.graph.inputs if each not in self._pasts), self._at_start(), dim)

    def run(self) -> None:
        graph = self._model.graph
        graph.inputs.append(self._filled)
        keep_first_output(graph)
        self._detach_shapes()
        for key, value in zip(self._growths[::2], self._growths[1::2], strict=True):
            self._write_in_place(key, value)
        graph.sort()
        rewrite(self._model, self._attend_in_place)

    def _detach_shapes(self) -> None:
        """A KV cache's own shape will be its capacity, and no other tensor should be made only to be measured."""
        lengths = {(dims(node.outputs[0]) or [])[2]: self._total for node in self._growths}
        lengths |= {(dims(past) or [])[2]: self._filled for past in self._pasts}
        for node in list(self._model.graph):
            if is_op(node, "Shape") and (node.inputs[0] in self._pasts or not operand(node, 0).is_graph_input()):
                detach_shape(node, lambda dim: lengths.get(dim) or self._size_of(dim))

    def _write_in_place(self, key: ir.Node, value: ir.Node) -> None:
        write, rotation = Writer(key), find_rotation(operand(key, 1))
        pasts = operand(key, 0), operand(value, 0)
        new = [_by_position(write, each) for each in (rotation.source, operand(value, 1))]
        others = [(past, [use for use in past.uses() if use.node not in (key, value)]) for past in pasts]
        operands = *new, *rotation.angles(write), *pasts, self._filled
        results = write.several(2, f"{DOMAIN}.CacheWriteFp32", *operands, offsets=[0, 0])
        for growth, written, (past, uses) in zip((key, value), results, others, strict=True):
            for reader, index in uses:
                reader.replace_input_with(index, write("Slice", written, [0], self._filled, [2]))
            self._held[part := write("Slice", written, [0], self._total, [2])] = written
            replace(growth.outputs[0], part)
            shape = dims(past) or []
            past.shape = ir.Shape([*shape[:2], "capacity", shape[3]])
            written.name, written.type, written.shape = f"{past.name}{WRITTEN}", past.type, past.shape
            self._model.graph.outputs.append(written)
        discard(key)
        discard(value)

    def _attend_in_place(self, node: ir.Node) -> ir.Value | None:
        found = match_attention(node) if is_op(node, "MatMul") and node.outputs[0].dtype == FLOAT else None
        query = dims(found.query) if found else None
        if found is None or query is None or len(query) != 4 or not isinstance(heads := query[1], int):
            return None
        keys = self._cache_under(found.key, attention.KEYS_BY_POSITION)
        values = self._cache_under(found.value, attention.BY_POSITION)
        if keys is None or values is None or (keys in self._held) != (values in self._held):
            return None
        key, value = dims(keys) or [], dims(values) or []
        scores = [*query[:3], key[2]]
        if key[1] != value[1] or not all(attention.only_repeats(dims(each), scores) for each in found.biases):
            return None
        write = Writer(node)
        length = self._total if keys in self._held else write.size(keys, 2)
        bias = attention.write_bias(write, found.biases, scores, lambda: length) if found.biases else NO_TERM
        rotation = find_rotation(found.query) if isinstance(query[3], int) else Rotation(found.query)
        caches = self._held.get(keys, keys), self._held.get(values, values)
        operands = _by_position(write, rotation.source), *rotation.angles(write), *caches, length, bias
        settings = {"heads": heads, "offsets": [0], "scale": float(found.scale), "guarded": int(found.guarded)}
        result = write(f"{DOMAIN}.CacheAttentionFp32", *operands, **settings)
        split = write("Reshape", result, np.array([0, 0, heads, value[3]]))
        return write("Transpose", with_dims(split, [query[0], query[2], heads, value[3]]), perm=attention.BY_POSITION)

    def _cache_under(self, value: ir.Value, order: list[int]) -> ir.Value | None:
        """A KV cache's filled part, or an input that is laid out like one, as the keys of cross-attention are."""
        value, order = attention.as_made(value, order)
        if repeated := attention.before_repeating(value, order):
            value = repeated[0]
        shape = dims(value) or []
        is_input = value.is_graph_input() and len(shape) == 4 and all(isinstance(size, int) for size in shape[1::2])
        return value if order == attention.BY_POSITION and (value in self._held or is_input) else None


def _by_position(write: Writer, heads: ir.Value) -> ir.Value:
    """From [batch, heads, length, size] to [batch, length, heads × size]."""
    shape = dims(heads)
    if not (shape and len(shape) == 4 and isinstance(shape[1], int) and isinstance(shape[3], int)):
        raise StepError("the number or the size of the heads is not fixed")
    return attention.flatten_heads(write, *attention.as_made(heads, attention.BY_POSITION), shape[1] * shape[3])
