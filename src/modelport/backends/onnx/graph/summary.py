"""What an ONNX graph is made of, and where its time goes."""

from __future__ import annotations

import json
import tempfile
from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.files import load_model, weight_bytes
from modelport.backends.onnx.graph.nodes import is_constant, optional, rank
from modelport.core.tensors import read_case

_RUNS = 5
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


def time_operators(path: Path, case: Path, threads: int) -> dict[str, float]:
    """Milliseconds in each type of operator, slowest first, after ONNX Runtime's own fusions."""
    inputs = read_case(case).inputs
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "profile")
        session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        feeds = {value.name: inputs[value.name] for value in session.get_inputs()}
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    runs: list[dict[str, float]] = [defaultdict(float)]
    for event in events:
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in ("If", "Loop", "Scan"):
            runs[-1][event["args"]["op_name"]] += event["dur"] / 1000
    fastest = min(runs[:_RUNS], key=lambda run: sum(run.values()))
    return dict(sorted(fastest.items(), key=lambda item: -item[1]))


def _kind(node: ir.Node) -> str | None:
    if node.op_type in ("Conv", "ConvTranspose"):
        return "conv1d" if rank(optional(node, 1)) == 3 else "conv2d"
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return "recurrent"
    return "matmul" if node.op_type in _PRODUCTS else None
