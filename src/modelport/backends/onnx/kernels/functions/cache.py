"""The KV cache's operators, CacheWrite and CacheAttention.

Neither body copies a cache in fp32. ScatterND writes in place if its output is bound to its input's memory, and
attention reads the whole capacity, with the part that is not filled hidden.
"""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT
from modelport.backends.onnx.kernels.functions.body import END, FunctionBody, joined, reshaped


def _by_head(body: FunctionBody, operand: ir.Value, number: int, heads: ir.Value, size: ir.Value) -> ir.Value:
    """[batch, heads, length, size]."""
    start = body("Gather", body.attribute("offsets", "value_ints"), [number])
    own = body("Slice", operand, start, body("Add", start, body("Mul", heads, size)), [2])
    return body("Transpose", reshaped(body, own, body("Shape", operand, end=2), heads, size), perm=[0, 2, 1, 3])


def _rotated(body: FunctionBody, heads: ir.Value, cosines: ir.Value, sines: ir.Value) -> ir.Value:
    count = body.size(cosines, 2)
    half = body("Div", count, [2])
    first, second = body("Slice", heads, [0], half, [3]), body("Slice", heads, half, count, [3])
    crossed = body("Mul", body("Concat", body("Neg", second), first, axis=3), body("Unsqueeze", sines, [1]))
    straight = body("Mul", body("Slice", heads, [0], count, [3]), body("Unsqueeze", cosines, [1]))
    return body("Concat", body("Add", straight, crossed), body("Slice", heads, count, [END], [3]), axis=3)


def _counting(body: FunctionBody, size: ir.Value) -> ir.Value:
    return body("Range", np.int64(0), body("Squeeze", size), np.int64(1))


def cache_write(body: FunctionBody, held: ir.DataType) -> list[ir.Value]:
    keys, values, cosines, sines = body.inputs("keys", "values", "cosines", "sines")
    key_cache, value_cache, filled = body.inputs("key_cache", "value_cache", "filled")
    heads = body.size(key_cache, 1)
    rows = body("Add", _counting(body, body.size(keys, 1)), filled)
    places = body("Mul", body("Unsqueeze", rows, [1]), [0, 0, 1])
    places = body("Add", places, body("Mul", body("Unsqueeze", _counting(body, heads), [1, 2]), [0, 1, 0]))
    sequences = body("Unsqueeze", _counting(body, body.size(keys, 0)), [1, 2, 3])
    places = body("Add", places, body("Mul", sequences, [1, 0, 0]))
    new_keys = _rotated(body, _by_head(body, keys, 0, heads, body.size(key_cache, 3)), cosines, sines)
    new_values = _by_head(body, values, 1, heads, body.size(value_cache, 3))
    pairs = (key_cache, new_keys), (value_cache, new_values)
    return [body("ScatterND", cache, places, body("Cast", new, to=int(held))) for cache, new in pairs]


def cache_attention(body: FunctionBody) -> list[ir.Value]:
    queries, cosines, sines = body.inputs("queries", "cosines", "sines")
    keys, values, length, bias = body.inputs("key_cache", "value_cache", "length", "bias")
    heads, count, capacity = body.size_in("heads"), body.size(queries, 1), body.size(keys, 2)
    turned = _rotated(body, _by_head(body, queries, 0, heads, body.size(keys, 3)), cosines, sines)
    groups = joined(body, body("Shape", keys, end=2), body("Mul", body("Div", heads, body.size(keys, 1)), count))
    scaled = body("Mul", reshaped(body, turned, groups, body.size(keys, 3)), body.attribute("scale", "value_float"))
    scores = body("MatMul", scaled, body("Transpose", body("Cast", keys, to=int(FLOAT)), perm=[0, 1, 3, 2]))
    leading = joined(body, body.size(queries, 0), heads, count)
    scores = body("Slice", reshaped(body, scores, leading, capacity), [0], length, [3])
    weights = body("Softmax", body("Add", scores, bias), axis=3)
    is_guarded = body("Equal", body.attribute("guarded"), np.int64(1))
    weights = body("Where", body("And", body("IsNaN", weights), is_guarded), np.float32(0), weights)
    weights = body("Pad", weights, joined(body, [0] * 7, body("Sub", capacity, length)))
    mixed = body("MatMul", reshaped(body, weights, groups, capacity), body("Cast", values, to=int(FLOAT)))
    mixed = body("Transpose", reshaped(body, mixed, leading, body.size(values, 3)), perm=[0, 2, 1, 3])
    return [reshaped(body, mixed, body("Shape", queries, end=2), body("Mul", heads, body.size(values, 3)))]
