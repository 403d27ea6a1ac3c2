"""Attention. The body is in floats even where the kernel is in int16, which is some 60 dB from it."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.kernels.functions.body import FunctionBody, reshaped
from modelport.backends.onnx.kernels.functions.padding import without_padding


def attention(body: FunctionBody) -> list[ir.Value]:
    queries, keys, values, bias, mask = body.inputs("queries", "keys", "values", "bias", "mask")
    heads, key_heads, size, value_size = map(body.size_in, ("heads", "key_heads", "size", "value_size"))
    offsets, scale = body.attribute("offsets", "value_ints"), body.attribute("scale", "value_float")

    def by_head(operand: ir.Value, number: int, group: ir.Value | list[int], width: ir.Value) -> ir.Value:
        """[batch, the keys' heads, the heads that share each, length, width]."""
        start = body("Gather", offsets, [number])
        own = body("Slice", operand, start, body("Add", start, body("Mul", body("Mul", key_heads, group), width)), [2])
        split = reshaped(body, own, body("Shape", operand, end=2), key_heads, group, width)
        return body("Transpose", split, perm=[0, 2, 3, 1, 4])

    turned = body("Transpose", by_head(keys, 1, [1], size), perm=[0, 1, 2, 4, 3])
    grouped = body("MatMul", by_head(queries, 0, body("Div", heads, key_heads), size), turned)
    scores = reshaped(body, grouped, body.size(queries, 0), heads, body("Shape", grouped, start=3))
    weights = body("Softmax", body("Add", body("Mul", scores, scale), bias), axis=3)
    is_guarded = body("Equal", body.attribute("guarded"), np.int64(1))
    guarded = body.when(
        is_guarded, lambda write: write("Where", write("IsNaN", weights), np.float32(0), weights), weights
    )
    mixed = body("MatMul", reshaped(body, guarded, body("Shape", grouped)), by_head(values, 2, [1], value_size))
    mixed = body("Transpose", mixed, perm=[0, 3, 1, 2, 4])
    result = reshaped(body, mixed, body("Shape", queries, end=2), body("Mul", heads, value_size))
    return [without_padding(body, result, mask)]
