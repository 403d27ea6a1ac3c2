"""Write a layer as integer matrix products (GEMMs), with SmoothQuant-style scaling and GPTQ-style rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import CONTRIB, Writer, discard, replace
from modelport.backends.onnx.quantize.layers import Layer
from modelport.backends.onnx.quantize.noise import Smoothing
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.build.quantize.rounding import round_weights
from modelport.runtime.core.tensors import Array


@dataclass(frozen=True)
class IntegerWeights:
    """`bias` includes what the shift took away, and cancels the mean error of the rounding."""

    smoothing: Smoothing
    values: Array
    scales: Array
    bias: Array
    outlier_weight: Array


def quantize(layer: Layer, smoothing: Smoothing, seen: Activations | None, saturates: bool) -> IntegerWeights:
    weight, bias, outliers = layer.weight(), layer.bias(), smoothing.outliers
    smoothed = smoothing.offset(weight)
    if smoothing.shift is not None:
        bias = bias + np.where(np.isin(np.arange(len(weight)), outliers), 0, smoothing.shift) @ weight
    if seen is None:
        values, scales = round_weights(smoothed, saturates)
    else:
        mean, weighted = seen.centred(smoothing.apply)
        values, scales = round_weights(smoothed, saturates, weighted)
        bias = bias + mean @ (smoothed - values * scales)
    return IntegerWeights(smoothing, values, scales, bias.astype(np.float32), weight[outliers])


def replace_layer(layer: Layer, results: Sequence[ir.Value]) -> None:
    for product, result in zip(layer.products, results, strict=True):
        last = product.result.producer()
        assert last is not None
        replace(product.result, result)
        discard(last)


def write_integer_layer(write: Writer, layer: Layer, weights: IntegerWeights, per_row: bool) -> list[ir.Value]:
    """One result for each of the layer's products."""
    smoothing, channels = weights.smoothing, layer.inputs // layer.taps
    rows = layer.rows
    if smoothing.shift is not None:
        rows = write("Add", rows, -smoothing.shift[:channels])
    if smoothing.gain is not None:
        rows = write("Mul", rows, smoothing.gain[:channels])
    reach = None
    if per_row:
        rows = _patches(write, layer, rows, layer.inputs)
        high, low = (write.along(op_type, rows, [-1], keepdims=1) for op_type in ("ReduceMax", "ReduceMin"))
        reach = write("Max", high, write("Neg", low), np.float32(1e-20))
        unit_rows = write("Mul", rows, write("Reciprocal", reach))
        integers, scale, zero = write.several(3, "DynamicQuantizeLinear", unit_rows)
    else:
        integers, scale, zero = write.several(3, "DynamicQuantizeLinear", rows)
        # Patches overlap, and bytes are a quarter of the copying.
        integers = _patches(write, layer, integers, layer.inputs)
    outliers = None
    if count := len(smoothing.outliers):
        picked = write("Gather", layer.rows, smoothing.outliers[: count // layer.taps], axis=-1)
        outliers = _patches(write, layer, picked, count)

    results, start = [], 0
    for product in layer.products:
        columns = slice(start, start := start + product.shape[1])
        bias = weights.bias[columns]
        operands = (integers, weights.values[:, columns], scale, weights.scales[columns], zero, None)
        result = write(f"{CONTRIB}.MatMulIntegerToFloat", *operands, bias if reach is None else None)
        if reach is not None:
            result = write("Add", write("Mul", result, reach), bias)
        if outliers is not None:
            result = write("Add", result, write("MatMul", outliers, weights.outlier_weight[:, columns]))
        results.append(result)
    return results


def _patches(write: Writer, layer: Layer, rows: ir.Value, width: int) -> ir.Value:
    if layer.patch_index is None:
        return rows
    return write("Reshape", write("Gather", rows, layer.patch_index, axis=1), [0, 0, width])


def write_float_layer(write: Writer, layer: Layer) -> list[ir.Value]:
    results = []
    for product in layer.products:
        result = write(product.node.op_type, *product.node.inputs[:2], **product.node.attributes)
        results.append(result if product.bias is None else write("Add", result, product.bias))
    return results
