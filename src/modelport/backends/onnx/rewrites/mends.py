"""Slower forms of operators, for a graph that missed a probe because ONNX Runtime's own cut a corner."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import FLOAT, Rule, Writer, attribute_values, clean, is_op, operand, rewrite
from modelport.build.core.job import Built, Job

_OVER_MANY = {
    "ReduceMax": "ReduceMax",
    "ReduceMin": "ReduceMax",
    "MaxPool": "MaxPool",
    "GlobalMaxPool": "GlobalMaxPool",
}
_OVER_ONE = ("Relu", "Clip", "HardSigmoid", "Sign")


def keep_nans(job: Job) -> Built:
    return _mended(job, _keeping_nans, "NaNs kept through minima and maxima")


def exact_tails(job: Job) -> Built:
    return _mended(job, _with_exact_tail, "sigmoids that do not round to zero early")


def _mended(job: Job, rule: Rule, note: str) -> Built:
    assert job.parent is not None
    model = load_model(job.parent)
    if not rewrite(model, rule):
        return Built(declined="it has no operator of that kind")
    clean(model)
    save_model(model, job.target)
    return Built(note)


def _keeping_nans(node: ir.Node) -> ir.Value | None:
    if not is_op(node, *_OVER_MANY, *_OVER_ONE, "ArgMax", "ArgMin") or any(each.uses() for each in node.outputs[1:]):
        return None
    write, source = Writer(node), operand(node, 0)
    if source.dtype not in (FLOAT, ir.DataType.DOUBLE):
        return None
    number, is_nan = source.dtype.numpy().type, write("Not", write("Equal", source, source))
    attributes = attribute_values(node)
    if node.op_type.startswith("Arg"):
        winning = number(np.inf if node.op_type == "ArgMax" else -np.inf)
        return write(node.op_type, write("Where", is_nan, winning, source), **attributes)
    if node.op_type in _OVER_MANY:
        spoiled = write(_OVER_MANY[node.op_type], write("Cast", is_nan, to=int(FLOAT)), *node.inputs[1:], **attributes)
        is_nan = write("Greater", spoiled, np.float32(0))
    return write("Where", is_nan, number(np.nan), write(node.op_type, *node.inputs, **attributes))


def _with_exact_tail(node: ir.Node) -> ir.Value | None:
    """The runtime's sigmoid is right to about 1e-7, which is no digit at all of a result below that."""
    if not is_op(node, "Sigmoid") or operand(node, 0).dtype != FLOAT:
        return None
    source = operand(node, 0)
    if all(is_op(each, "Mul") and source in each.inputs for each in node.outputs[0].consumers()):
        return None  # A SiLU, whose tail is lost in any sum.
    write = Writer(node)
    growth = write("Exp", write("Neg", write("Cast", source, to=int(ir.DataType.DOUBLE))))
    return write("Reciprocal", write("Add", write("Cast", growth, to=int(FLOAT)), np.float32(1)))
