"""Matrix products (GEMMs) with constant weights."""

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, operand, optional
from modelport.backends.onnx.kernels.fused import new_layer, write_pending
from modelport.backends.onnx.quantize.layers import read_product


def product_as_layer(node: ir.Node) -> ir.Value | None:
    if (product := read_product(node)) is None:
        return None
    own_bias = None if optional(node, 2) is None else product.bias  # One that follows is folded later.
    return write_pending(Writer(node), new_layer(product.weight, own_bias), operand(node, 0))
