"""Slower forms of operators, for a graph that missed a probe because ONNX Runtime's own cut a corner."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.files import load_model, save_model, save_sharing
from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Rule,
    Writer,
    attribute_values,
    clean,
    integers,
    is_op,
    operand,
    opset,
    producer,
    rank,
    rewrite,
)
from modelport.build.core.job import Built, Job
from modelport.runtime.engines.kv_cache_names import cached_path

_OVER_MANY = {
    "ReduceMax": "ReduceMax",
    "ReduceMin": "ReduceMax",
    "MaxPool": "MaxPool",
    "GlobalMaxPool": "GlobalMaxPool",
}
_OVER_ONE = ("Relu", "Clip", "HardSigmoid", "Sign")


def keep_nans(job: Job) -> Built:
    return _mended(job, {"NaNs kept through minima and maxima": _keeping_nans})


def exact_values(job: Job) -> Built:
    return _mended(job, {"sigmoids that do not round to zero early": _with_exact_tail, "centred norms": _centred})


def _mended(job: Job, rules: dict[str, Rule]) -> Built:
    assert job.parent is not None
    model = load_model(job.parent)
    if not (notes := [note for note, rule in rules.items() if rewrite(model, rule)]):
        return Built(declined="it has no operator of that kind")
    clean(model)
    if cached_path(job.parent).exists():
        cached = load_model(cached_path(job.parent))
        for rule in rules.values():
            rewrite(cached, rule)
        clean(cached)
        save_sharing({job.target: model, cached_path(job.target): cached})
    else:
        save_model(model, job.target)
    return Built(", ".join(notes))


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


def _centred(node: ir.Node) -> ir.Value | None:
    """The runtime sums a norm's mean in floats, which loses a faint signal on a bias. No shift changes the result."""
    count = (rank(node.inputs[0]) or 0) - 2 if is_op(node, "InstanceNormalization") else 0
    if count < 1 or opset(node) < 11:
        return None
    write, source = Writer(node), operand(node, 0)
    centred = write("Sub", source, write("Slice", source, [0] * count, [1] * count, range(2, 2 + count)))
    return write(node.op_type, centred, *node.inputs[1:], **attribute_values(node))


def without_centring(node: ir.Node) -> ir.Value | None:
    """Undoes that, for kernels that sum exactly enough."""
    centre = producer(node.inputs[0], "Sub") if is_op(node, "InstanceNormalization") else None
    first = producer(centre.inputs[1], "Slice") if centre else None
    if centre is None or first is None or first.inputs[0] is not centre.inputs[0]:
        return None
    count = (rank(centre.inputs[0]) or 0) - 2
    if [integers(first, at) for at in range(1, len(first.inputs))] != [
        [0] * count,
        [1] * count,
        [*range(2, 2 + count)],
    ]:
        return None
    return Writer(node)(node.op_type, centre.inputs[0], *node.inputs[1:], **attribute_values(node))
