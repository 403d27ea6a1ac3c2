"""Run an ONNX source with other rounding, and with its ties in another order."""

import functools
import itertools
import re
from collections.abc import Callable

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Rule,
    Writer,
    attribute,
    attribute_values,
    is_op,
    operand,
    replace,
    rewrite,
)
from modelport.build.sources.disturbances import DRAWS, ULPS, Disturbance, nudging_inputs
from modelport.runtime.core.tensors import Tensors

Call = Callable[[Tensors], Tensors]

_ROUNDS = re.compile(
    "MatMul$|Gemm|Einsum|Conv(Transpose)?$|Normalization|Softmax|AveragePool|Reduce(Sum|Mean|L)|CumSum|DFT|LSTM|GRU|RNN"
    "|Attention|^QuantizeLinear|^DynamicQuantizeLinear|Sigmoid|Tanh|Erf|Gelu|Exp$|Sin$|Cos$"
)
_NUDGE = ULPS * float(np.finfo(np.float32).eps)


def disturbances(
    graph: Callable[[], ir.Model], open_graph: Callable[[ir.Model], Call], plain: Call
) -> Callable[[bool], list[Disturbance]]:
    """`graph` gives a fresh copy of the source's. Each changed graph is opened once, when it is first called."""

    def changed(change: Callable[[ir.Model], int]) -> Call:
        @functools.cache
        def opened() -> Call | None:
            model = graph()
            return open_graph(model) if change(model) else None

        return lambda inputs: call(inputs) if (call := opened()) else {}

    is_quantized = any("QuantizeLinear" in node.op_type for node in graph().graph.all_nodes())
    rounding = Disturbance(changed(_nudge_operands), tips_steps=is_quantized)
    ties = Disturbance(changed(lambda model: rewrite(model, _reordering_ties())), reorders_ties=True)

    def choose(thorough: bool) -> list[Disturbance]:
        return [ties, *[rounding] * (DRAWS if thorough else 1), *nudging_inputs(plain, False) * thorough]

    return choose


def _nudge_operands(model: ir.Model) -> int:
    """Each call of the session draws other nudges."""
    common.ShapeInferencePass(check_type=False, strict_mode=False, data_prop=False)(model)
    nodes = [node for node in model.graph.all_nodes() if _ROUNDS.search(node.op_type) and node.inputs]
    nodes = [node for node in nodes if operand(node, 0).dtype == FLOAT]
    for seed, node in enumerate(nodes):
        write, value = Writer(node), operand(node, 0)
        is_whole = write("Equal", write("Floor", value), value)
        node.replace_input_with(0, write("Where", is_whole, value, _nudged(write, value, seed)))
    return len(nodes)


def _nudged(write: Writer, value: ir.Value, seed: int) -> ir.Value:
    return write("Mul", value, write("RandomUniformLike", value, low=1 - _NUDGE, high=1 + _NUDGE, seed=float(seed)))


def _reordering_ties() -> Rule:
    """ONNX gives a tie to the lower index, but other runtimes do not, and the model was written for neither."""
    seeds = itertools.count()

    def rule(node: ir.Node) -> ir.Value | None:
        write = Writer(node)
        if is_op(node, "NonMaxSuppression"):
            attributes = {"center_point_box": attribute(node, "center_point_box", 0)}
            scores = _nudged(write, operand(node, 1), next(seeds))
            return write(node.op_type, node.inputs[0], scores, *node.inputs[2:], **attributes)
        if not is_op(node, "TopK") or len(node.inputs) < 2:
            return None
        source, axis = operand(node, 0), attribute(node, "axis", -1)
        backwards = write("Slice", source, [-1], [-(2**62)], [axis], [-1])
        values, places = write.several(2, "TopK", backwards, node.inputs[1], **attribute_values(node))
        last = write("Sub", write.size(source, axis), [1])
        indices = write("Sub", last, places)
        if len(node.outputs) > 1:
            replace(node.outputs[1], indices)
        return values

    return rule
