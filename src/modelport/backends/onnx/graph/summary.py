"""What an ONNX graph is made of."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, weight_bytes
from modelport.backends.onnx.graph.nodes import is_constant, optional, rank

_PRODUCTS = ("MatMul", "Gemm", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul", "MatMulNBits")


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


def _kind(node: ir.Node) -> str | None:
    if node.op_type in ("Conv", "ConvTranspose"):
        return "conv1d" if rank(optional(node, 1)) == 3 else "conv2d"
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return "recurrent"
    return "matmul" if node.op_type in _PRODUCTS else None
