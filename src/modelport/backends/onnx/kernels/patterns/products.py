"""Matrix products (GEMMs) with constant weights."""

import re

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, attribute, constant, dims, is_op, operand, optional, with_dims
from modelport.backends.onnx.kernels.functions.body import reshaped
from modelport.backends.onnx.kernels.fused import new_layer, write_pending
from modelport.backends.onnx.kernels.operators import POINTWISE
from modelport.backends.onnx.kernels.patterns.convolutions import shape_of
from modelport.backends.onnx.quantize.layers import MIN_WEIGHTS, read_product

# Any leading axes, and then groups and inputs, times [groups, inputs, outputs].
_IN_GROUPS = re.compile(r"(\w*|\.\.\.)(\w)(\w),\2\3(\w)->\1\2\4")


def product_as_layer(node: ir.Node, least_weights: int = MIN_WEIGHTS) -> ir.Value | None:
    if (product := read_product(node, least_weights)) is None:
        return None
    own_bias = None if optional(node, 2) is None else product.bias  # One that follows is folded later.
    return write_pending(Writer(node), new_layer(product.weight, own_bias), operand(node, 0))


def grouped_product_as_layer(node: ir.Node) -> ir.Value | None:
    """An Einsum that gives each group of channels weights of its own is a pointwise convolution in groups."""
    equation = attribute(node, "equation", "").replace(" ", "") if is_op(node, "Einsum") else ""
    found = _IN_GROUPS.fullmatch(equation)
    weight, sizes = constant(optional(node, 1)) if found else None, dims(optional(node, 0))
    if found is None or weight is None or weight.dtype != np.float32 or weight.size < MIN_WEIGHTS or not sizes:
        return None
    letters = "".join(found.groups()).replace(".", "")
    groups, inputs, outputs = weight.shape
    if len(set(letters)) < len(letters) or sizes[-2:] != [groups, inputs]:
        return None
    write, source = Writer(node), operand(node, 0)
    rows = with_dims(write("Reshape", source, [-1, 1, groups * inputs]), [f"{source.name}.rows", 1, groups * inputs])
    layer = new_layer(weight.transpose(1, 0, 2).reshape(inputs, -1), None, POINTWISE, groups)
    return reshaped(
        write, write_pending(write, layer, rows), write("Slice", shape_of(write, source), [0], [-1]), [outputs]
    )
