"""Describe the nodes of modelport's own operators as kernels."""

import dataclasses
import math
import re

from modelport.backends.onnx.kernels.chains import Operation, read_chain
from modelport.backends.onnx.kernels.operators import SQUARE, Arithmetic
from modelport.latency.kernel import Kernel, traffic
from modelport.latency.operators import Described, Node

PREFIX = "Own"  # Of their kinds.

_NAME = re.compile(f"(.*?)({'|'.join(each.value for each in Arithmetic)})?")
_SLOW = range(Operation.SWISH, Operation.END)
_SLOW_COST = 6  # In steps such as an addition.
_ARITHMETIC_KIND = re.compile(rf"({PREFIX}(?:Direct|Pointwise|Product|Lstm|Gru))\.(Int8|Int8Blocks|Int16)")


def describe_own(node: Node) -> Described:
    """The kind ends in the arithmetic, if the operator has a choice of them."""
    match = _NAME.fullmatch(node.op)
    assert match is not None
    operator = match[1].removeprefix("Chained").removesuffix("AndNorm")
    if operator in ("Product", "Direct", "Convolution", "Winograd", "Depthwise"):
        operator, sizes = _layer(operator, node)
    elif operator in ("Lstm", "Gru"):
        sizes = _recurrent(node)
    elif operator == "Attention":
        sizes = _attention(node)
    else:
        sizes = _sweep(operator, node)
    return ".".join(filter(None, (PREFIX + operator, match[2]))), sizes


def in_arithmetic(kernel: Kernel, arithmetic: Arithmetic) -> Kernel:
    """The kernel of the same layer in that arithmetic. One whose precision no search decides stays as it is."""
    if not (match := _ARITHMETIC_KIND.fullmatch(kernel.kind)):
        return kernel
    weights = kernel.sizes["weights"] // Arithmetic(match[2]).item_bytes * arithmetic.item_bytes
    return dataclasses.replace(kernel, kind=f"{match[1]}.{arithmetic.value}", sizes=kernel.sizes | {"weights": weights})


def _chain_cost(node: Node, name: str) -> int:
    """For each value. The parts of a chain lie side by side, so each value passes through one."""
    if f"{name}_steps" not in node.attributes:
        return 0
    operations = [step.operation for step in read_chain(name, node.attributes)]
    costs = [_SLOW_COST if each in _SLOW else 1 for each in operations if each is not Operation.END]
    return round(sum(costs) / operations.count(Operation.END))


def _read(node: Node) -> int:
    return sum(each.bytes for each in node.inputs if not each.is_constant)


def _layer(operator: str, node: Node) -> Described:
    attributes, result, weights = node.attributes, node.outputs[0], node.input(1)
    columns, taps = result.shape[-1], math.prod(attributes.get("taps", [1]))
    rows = result.count // columns
    positions = result.shape[1:-1] if "taps" in attributes else (rows,)
    if operator == "Winograd":
        work = result.shape[0] * math.prod(-(-size // SQUARE) for size in positions) * weights.count
    else:
        work = rows * weights.count
    channels = attributes.get("inputs", node.input(0).shape[-1])
    stride = math.prod(attributes.get("strides", [1]))
    before = _chain_cost(node, "before") + _SLOW_COST * bool(attributes.get("norm"))
    after = _chain_cost(node, "after") + _SLOW_COST * bool(attributes.get("activation"))
    moves = result.count * (1 + after) + rows * stride * channels * (1 + before)
    sizes = traffic(
        work, _read(node), result.bytes * len(node.outputs), weights.bytes, moves, rows=rows, inputs=channels,
        depth=channels * taps, columns=columns, taps=taps, stride=stride, width=(1, *positions)[-1],
        dilation=max(attributes.get("dilations", [1])), before=before, after=after,
        groups=attributes.get("groups", 1 + attributes.get("gated", 0)),
    )  # fmt: skip
    return "Pointwise" if operator == "Direct" and taps == 1 else operator, sizes


def _recurrent(node: Node) -> dict[str, int]:
    (steps, batch, _), weights = node.input(0).shape, node.input(1)
    gates = 4 if "Lstm" in node.op else 3
    return traffic(
        steps * batch * weights.count, node.input(0).bytes, node.outputs[0].bytes, weights.bytes, steps * weights.bytes,
        steps=steps, batch=batch, hidden=node.attributes["outputs"], directions=weights.shape[0] // gates,
        mode=node.attributes.get("linear_before_reset", 0),
    )  # fmt: skip


def _attention(node: Node) -> dict[str, int]:
    (batch, length, _), keys = node.input(0).shape, node.input(1).shape[1]
    heads, size = node.attributes["heads"], node.attributes["size"] + node.attributes["value_size"]
    scores, result = batch * heads * length * keys, node.outputs[0]
    return traffic(
        scores * size, 3 * result.bytes, result.bytes, 0, scores, heads=batch * heads, length=length, keys=keys,
        head=size // 2, bias=node.input(3).count,
    )  # fmt: skip


def _sweep(operator: str, node: Node) -> dict[str, int]:
    source, result = node.input(0), node.outputs[0]
    if operator == "Spectrum":
        length = node.attributes["length"]
        return node.sweep(result.shape[0] * result.shape[-1] * length * length.bit_length(), run=length)
    each = max(_chain_cost(node, "chain"), math.prod(node.attributes.get("taps", [1])))
    count = source.count if operator in ("Means", "Moments") else result.count
    return node.sweep(count * each, run=(1, *source.shape)[-1], span=each, parts=len(node.inputs))
