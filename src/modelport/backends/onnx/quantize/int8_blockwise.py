"""Int8 weights with a scale for each short run of inputs: faithful without calibration, and a quarter of the size."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    FLOAT,
    Writer,
    attribute,
    clean,
    constant,
    is_constant,
    is_op,
    operand,
    rewrite,
)
from modelport.backends.onnx.quantize.int8_products import replace_layer
from modelport.backends.onnx.quantize.layers import MIN_WEIGHTS, Product, find_layers
from modelport.build.core.job import Built, Job
from modelport.runtime.core.tensors import Array

_INT8_ARITHMETIC = 4  # MatMulNBits' accuracy level at which activations are quantized too, block by block.
_ZERO = 128
_BLOCK = 128


def run(job: Job) -> Built:
    """`options["embeddings"]` shrinks look-up tables too."""
    assert job.parent is not None
    model = load_model(job.parent)
    layers = find_layers(model.graph)
    for layer in reversed(layers):
        replace_layer(layer, [_write_product(product) for product in layer.products])
    tables = rewrite(model, _shrink_table) if job.options.get("embeddings") else 0
    if not layers and not tables:
        return Built(declined="no matrix is large enough to gain from int8")
    clean(model)
    save_model(model, job.target)
    return Built(note=f"{len(layers)} layers in blocks of {_BLOCK}" + (f", {tables} tables" if tables else ""))


def _round_rows(rows: Array) -> tuple[Array, Array]:
    scales = np.maximum(rows.max(-1, keepdims=True), -rows.min(-1, keepdims=True)) / 127
    scales[scales == 0] = 1
    scaled = rows / scales
    return np.rint(scaled, out=scaled).astype(np.int8), scales


def _write_product(product: Product) -> ir.Value:
    inputs, outputs = product.shape
    values, scales = _round_rows(np.pad(product.weight.T, ((0, 0), (0, -inputs % _BLOCK))).reshape(outputs, -1, _BLOCK))
    operands = [product.node.inputs[0], values.view(np.uint8) ^ np.uint8(_ZERO), scales[..., 0]]
    if product.bias is not None:
        operands += [None, None, product.bias]
    sizes = {"K": inputs, "N": outputs, "bits": 8, "block_size": _BLOCK}
    return Writer(product.node)(f"{CONTRIB}.MatMulNBits", *operands, accuracy_level=_INT8_ARITHMETIC, **sizes)


def _shrink_table(node: ir.Node) -> ir.Value | None:
    if not is_op(node, "Gather") or attribute(node, "axis", 0) != 0 or not is_constant(node.inputs[0]):
        return None
    table = constant(node.inputs[0])
    if table is None or table.dtype != np.float32 or table.ndim != 2 or table.size < MIN_WEIGHTS:
        return None
    if len(operand(node, 0).uses()) > 1 or not np.isfinite(table).all():
        return None
    write, (values, scales) = Writer(node), _round_rows(table)
    rows = write("Cast", write("Gather", values, node.inputs[1]), to=int(FLOAT))
    return write("Mul", rows, write("Gather", scales, node.inputs[1]))
