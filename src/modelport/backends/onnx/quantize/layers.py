"""The products of activations with constant matrices: what the dynamic and block-wise quantizers work on."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    attribute,
    constant,
    dims,
    integers,
    is_constant,
    is_op,
    only_consumer,
    operand,
    optional,
    producer,
    rank,
    split_constant,
)
from modelport.runtime.core.tensors import Array

MIN_WEIGHTS = 4096  # Below this, quantizing the input costs more than the product gains.


@dataclass(frozen=True)
class Product:
    """One matrix product (GEMM) with constant weights. `result` is the value after the bias."""

    node: ir.Node
    result: ir.Value
    bias: Array | None

    @property
    def weight(self) -> Array:
        """[inputs, outputs]."""
        array = constant(self.node.inputs[1])
        assert array is not None
        return array.T if attribute(self.node, "transB") else array

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = map(int, dims(self.node.inputs[1]) or ())
        return (columns, rows) if attribute(self.node, "transB") else (rows, columns)


@dataclass(frozen=True)
class Layer:
    """The products that read one activation, and so can share its quantization.

    For a convolution, `source` holds patches that `patch_index` gathers from `rows`; otherwise it is `rows`.
    """

    source: ir.Value
    products: tuple[Product, ...]
    rows: ir.Value
    patch_index: ir.Value | None = None
    taps: int = 1

    @property
    def inputs(self) -> int:
        return self.products[0].shape[0]

    @property
    def outputs(self) -> int:
        return sum(product.shape[1] for product in self.products)

    def weight(self) -> Array:
        return np.concatenate([product.weight for product in self.products], 1)

    def bias(self) -> Array:
        return np.concatenate([np.zeros(p.shape[1], np.float32) if p.bias is None else p.bias for p in self.products])


def find_layers(graph: ir.Graph) -> list[Layer]:
    """The layers in the order of the graph, without those of its subgraphs."""
    groups: dict[ir.Value, list[Product]] = {}
    for node in graph:
        if (product := read_product(node)) is not None:
            groups.setdefault(operand(node, 0), []).append(product)
    return [_layer(source, tuple(products)) for source, products in groups.items()]


def read_product(node: ir.Node, least_weights: int = MIN_WEIGHTS) -> Product | None:
    if not is_op(node, "MatMul", "Gemm") or not is_constant(node.inputs[1]):
        return None
    weight = operand(node, 1).const_value
    if weight is None or weight.dtype != FLOAT or len(weight.shape) != 2 or weight.size < least_weights:
        return None
    if attribute(node, "transA") or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return None
    result = node.outputs[0]
    outputs = Product(node, result, None).shape[1]
    if optional(node, 2) is not None:
        bias = constant(node.inputs[2])
        return Product(node, result, bias) if bias is not None and bias.shape == (outputs,) else None
    add = only_consumer(result, "Add")
    if add and (split := split_constant(add)) and split[1].shape == (outputs,):
        return Product(node, add.outputs[0], split[1])
    return Product(node, result, None)


def _layer(source: ir.Value, products: tuple[Product, ...]) -> Layer:
    flatten = producer(source, "Reshape")
    gather = producer(flatten.inputs[0], "Gather") if flatten else None
    if flatten and gather and attribute(gather, "axis") == 1 and rank(gather.inputs[1]) == 2:
        shape, width = dims(gather.inputs[0]) or [], products[0].shape[0]
        if len(shape) == 3 and isinstance(shape[2], int) and integers(flatten, 1) == [0, 0, width]:
            return Layer(source, products, operand(gather, 0), gather.inputs[1], width // shape[2])
    return Layer(source, products, source)
