"""What an ONNX graph is made of."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, weight_bytes
from modelport.backends.onnx.graph.nodes import is_constant, optional, rank
from modelport.runtime.core.digest import digest

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits")
_WEIGHTED = (*_PRODUCTS, "Conv", "ConvTranspose", "GRU", "LSTM", "RNN", "Gather", "Einsum")
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")
_WHOLE = (ir.AttributeType.INT, ir.AttributeType.INTS)


@dataclass(frozen=True)
class GraphSummary:
    """The four shares are of the weights that are multiplied with, so look-up tables do not count.

    `conv2d` includes convolutions in more dimensions. A convolution uses each weight at every position, so a
    small share of the weights can be a large share of the work.
    """

    operators: dict[str, int]
    weight_bytes: int
    conv2d: float
    conv1d: float
    matmul: float
    recurrent: float


def describe_graph(path: Path) -> GraphSummary:
    model = load_model(path)
    nodes = list(model.graph.all_nodes())
    weights: dict[str | None, int] = defaultdict(int)
    for node in nodes:
        tensors = [value.const_value for value in node.inputs[:3] if value is not None and is_constant(value)]
        weights[_kind(node)] += sum(tensor.size for tensor in tensors if tensor is not None)
    kinds = ("conv2d", "conv1d", "matmul", "recurrent")
    total = sum(weights[kind] for kind in kinds) or 1
    operators = dict(Counter(node.op_type for node in nodes).most_common())
    return GraphSummary(operators, weight_bytes(model), *(weights[kind] / total for kind in kinds))


def convolution_share(path: Path) -> float:
    return describe_graph(path).conv2d


def hash_graph(path: Path) -> str:
    """Its operators, their whole-number attributes and the shapes of their weights.

    What comes and goes with the weights' values is left out, such as a bias of zero, or a table that two layers share.
    """
    outline = []
    for node in load_model(path).graph.all_nodes():
        tensors = [value.const_value for value in node.inputs if value is not None and is_constant(value)]
        if node.op_type not in ("Identity", "Constant") and not (tensors and node.op_type in _ARITHMETIC):
            shapes = [tensor.shape.numpy() for tensor in tensors if tensor is not None and len(tensor.shape) > 1]
            numbers = sorted((name, each.value) for name, each in node.attributes.items() if each.type in _WHOLE)
            outline.append(repr((node.op_type, numbers, shapes if node.op_type in _WEIGHTED else ())))
    return digest(sorted(outline))


def _kind(node: ir.Node) -> str | None:
    if node.op_type in ("Conv", "ConvTranspose"):
        return "conv1d" if rank(optional(node, 1)) == 3 else "conv2d"
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return "recurrent"
    return "matmul" if node.op_type in _PRODUCTS else None
