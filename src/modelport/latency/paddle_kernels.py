"""Paddle-Lite's operators as kernels, so that PaddleSlim's tables and ONNX graphs speak of the same things."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from modelport.latency.kernel import Kernel
from modelport.latency.operators import BLOCKED, Node, Operand, describe

Shape: TypeAlias = Sequence[int]

PADDLE_LITE = "paddle-lite"
SAME_SHAPE = {
    "relu": "Relu", "relu6": "Clip", "clip": "Clip", "leaky_relu": "LeakyRelu", "prelu": "PRelu", "sigmoid": "Sigmoid",
    "tanh": "Tanh", "swish": "QuickGelu", "hard_swish": "HardSwish", "hard_sigmoid": "HardSigmoid", "gelu": "Gelu",
    "exp": "Exp", "sqrt": "Sqrt", "floor": "Floor", "scale": "Mul", "softmax": "Softmax", "calib": "QuantizeLinear",
    "batch_norm": "BatchNormalization", "layer_norm": "LayerNormalization", "dropout": "Dropout",
    **dict.fromkeys(("reshape2", "flatten_contiguous_range", "squeeze2", "unsqueeze2", "shape"), "Reshape"),
}  # fmt: skip
_ARITHMETIC = {"add": "Add", "sub": "Sub", "mul": "Mul", "div": "Div", "max": "Max", "min": "Min", "eltwise": "Add"}


def plain(kernel: Kernel) -> Kernel:
    """Without what a table of lone operators cannot know."""
    unknown = {name: 0 for name in ("footprint", "activation", "residual", "form") if name in kernel.sizes}
    return dataclasses.replace(kernel, sizes=kernel.sizes | unknown)


def node(
    op: str,
    inputs: Sequence[Shape | Operand],
    outputs: Sequence[Shape],
    item: int = 4,
    domain: str = "",
    **attributes: Any,
) -> Kernel:
    def operand(each: Shape | Operand) -> Operand:
        return each if isinstance(each, Operand) else Operand(tuple(each), item)

    return describe(Node(op, op, domain, attributes, list(map(operand, inputs)), list(map(operand, outputs))))


def conv2d(
    source: Shape, weight: Shape, result: Shape, padding: int, stride: int, dilation: int, int8: bool, block: int = 0
) -> Kernel:
    """With a channel `block`, it is the kernel that ONNX Runtime would choose."""
    settings: dict[str, Any] = {"group": source[1] // weight[1], "pads": [padding], "strides": [stride]}
    settings["dilations"] = [dilation]
    if int8:
        return node("QLinearConv", [source, (), (), weight], [result], 1, **settings)
    is_blocked = block and (source[1] % 4 == 0 or source[1] < 8)
    return node("Conv", [source, weight], [result], 4, BLOCKED if is_blocked else "", **settings)


def matmul(first: Shape, second: Shape, int8: bool) -> Kernel:
    weight = Operand(tuple(second), 1 if int8 else 4, is_constant=len(second) == 2)
    return node("MatMul", [first, weight], [(*first[:-1], second[-1])])


def pool2d(
    source: Shape, result: Shape, kernel: int, stride: int, is_global: bool, is_max: bool, block: int = 0
) -> Kernel:
    op, domain = "MaxPool" if is_max else "AveragePool", BLOCKED if block and source[1] % block == 0 else ""
    if is_global:
        return node(f"Global{op}", [source], [(*source[:2], 1, 1)], 4, domain)
    return node(op, [source], [result], 4, domain, kernel_shape=[kernel] * 2, strides=[stride])


def elementwise(name: str, first: Shape, second: Shape, axis: int = -1) -> Kernel | None:
    """Paddle aligns the second operand with the first at `axis`."""
    op = next((op for word, op in _ARITHMETIC.items() if word in name.split("_")), None)
    if axis >= 0:
        second = (*second, *[1] * (len(first) - axis - len(second)))
    return node(op, [first, second], [max(first, second, key=math.prod)]) if op else None


def concat(parts: Sequence[Shape], axis: int) -> Kernel:
    result = list(parts[0])
    result[axis] = sum(part[axis] for part in parts)
    return node("Concat", parts, [result])
