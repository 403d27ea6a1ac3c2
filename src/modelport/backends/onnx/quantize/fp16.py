"""Half precision inside the graph, single precision at its inputs and outputs."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    clean,
    constant,
    discard,
    is_constant,
    is_op,
    producer,
    replace,
)
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.build.core.job import Built, Job

_HALF = ir.DataType.FLOAT16
_LARGEST = float(np.finfo(np.float16).max)

_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm", "Gather", "GRU", "LSTM")
# These follow their inputs into half precision. Sums, powers, logarithms and the like need more range, and stay.
_FOLLOWING = (
    "Add", "Sub", "Mul", "Relu", "LeakyRelu", "Sigmoid", "Tanh", "Erf", "Gelu", "LayerNormalization",
    "MaxPool", "AveragePool", "GlobalAveragePool", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten",
    "Concat", "Split", "Slice",
)  # fmt: skip


def run(job: Job) -> Built:
    assert job.parent is not None
    model = load_model(job.parent)
    settle(model)
    halves: dict[ir.Value, ir.Value] = {}
    count = 0
    for node in list(model.graph):
        if _converts(node, halves):
            _convert(node, halves)
            count += 1
    if not count:
        return Built(declined="the graph has no convolution or matrix product")
    clean(model)
    save_model(model, job.target)
    return Built(note=f"{count} operators in fp16")


def _converts(node: ir.Node, halves: dict[ir.Value, ir.Value]) -> bool:
    floats = [value for value in node.inputs if value is not None and value.dtype == FLOAT]
    if not is_op(node, *_WEIGHTED, *_FOLLOWING) or any(
        output.name and output.dtype != FLOAT for output in node.outputs
    ):
        return False
    arrays = [array for value in floats if (array := constant(value)) is not None]
    if any(max(array.max(initial=0), -array.min(initial=0)) > _LARGEST for array in arrays):
        return False
    variables = [value for value in floats if not is_constant(value)]
    if is_op(node, *_WEIGHTED) and (node.op_type != "Gather" or arrays):
        return True
    # A square, such as a power spectrum's, soon leaves the range.
    is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
    return bool(variables) and not is_square and all(value in halves and producer(value, "Cast") for value in variables)


def _convert(node: ir.Node, halves: dict[ir.Value, ir.Value]) -> None:
    """`halves` holds the half-precision twin of each float value that has one."""
    write = Writer(node)
    for value in node.inputs:
        if value is not None and value.dtype == FLOAT and value not in halves:
            array = constant(value)
            halves[value] = (
                write("Cast", value, to=int(_HALF)) if array is None else write.constant(array.astype(np.float16))
            )
    inputs = [None if value is None else halves.get(value, value) for value in node.inputs]
    results = write.several(len(node.outputs), node.op_type, *inputs, **node.attributes)
    for output, result in zip(node.outputs, results, strict=True):
        result.dtype, result.shape = _HALF, output.shape
        single = write("Cast", result, to=int(FLOAT))
        replace(output, single)
        halves[single] = result
    discard(node)
