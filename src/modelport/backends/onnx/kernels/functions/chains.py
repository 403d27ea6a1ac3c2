"""The operators with chains. Each chain gets a function of its own, as an overload of its operator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import FLOAT, Writer
from modelport.backends.onnx.kernels.chains import Chain, Operation, Step, read_chain
from modelport.backends.onnx.kernels.functions.body import END, FunctionBody, joined, reshaped, row_of
from modelport.backends.onnx.kernels.functions.epilogue import write_gelu, write_swish
from modelport.backends.onnx.kernels.functions.layers import Weights
from modelport.backends.onnx.kernels.functions.windows import as_image
from modelport.backends.onnx.kernels.operators import POINTWISE, TAPS_TO_POINTS, Arithmetic, SlidingWindow

_BINARY = {
    Operation.ADD: "Add", Operation.SUBTRACT: "Sub", Operation.MULTIPLY: "Mul", Operation.DIVIDE: "Div",
    Operation.MIN: "Min", Operation.MAX: "Max",
}  # fmt: skip
_ZERO, _ONE = np.float32(0), np.float32(1)


def write_chain(write: Writer, chain: Chain, tensors: Sequence[ir.Value]) -> ir.Value:
    parts, registers, x = [], dict[int, ir.Value](), tensors[0]
    for step in chain:
        if step.operation is Operation.END:
            parts.append(x)
        elif step.operation is Operation.SAVE:
            registers[step.operand] = x
        elif step.operation > Operation.SAVE:
            x = _unary(write, step, x)
        else:
            y = registers[step.operand] if step.operand < 0 else tensors[step.operand]
            y = write("Slice", y, [step.first], [step.first + step.count], [-1]) if step.count else y
            x = _binary(write, step.operation, x, y)
    return write("Concat", *parts, axis=-1) if parts[1:] else write("Identity", x)


def _binary(write: Writer, operation: Operation, x: ir.Value, y: ir.Value) -> ir.Value:
    match operation:
        case Operation.LOAD:
            return y
        case Operation.SUBTRACT_FROM:
            return write("Sub", y, x)
        case Operation.DIVIDE_INTO:
            return write("Div", y, x)
        case Operation.PRELU:
            return write("Where", write("Less", x, _ZERO), write("Mul", x, y), x)
        case Operation.GREATER | Operation.GREATER_OR_EQUAL:
            test = write("Greater" if operation is Operation.GREATER else "GreaterOrEqual", x, y)
            return write("Cast", test, to=int(FLOAT))
        case Operation.KEEP_IF:
            return write("Where", write("Equal", y, _ZERO), _ZERO, x)
        case Operation.KEEP_UNLESS:
            return write("Where", write("Equal", y, _ZERO), x, _ZERO)
    return write(_BINARY[operation], x, y)


def _unary(write: Writer, step: Step, x: ir.Value) -> ir.Value:
    first, second = map(np.float32, step.numbers)
    match step.operation:
        case Operation.AFFINE:
            return write("Add", write("Mul", x, first), second)
        case Operation.CLIP:
            return write("Clip", x, first, second)
        case Operation.HARD_SWISH:
            return write("Mul", x, write("Clip", write("Add", write("Mul", x, first), second), _ZERO, _ONE))
        case Operation.SWISH:
            return write_swish(write, x, first, second)
        case Operation.GELU:
            return write_gelu(write, x)
        case Operation.LEAKY_RELU:
            return write("LeakyRelu", x, alpha=float(first))
        case Operation.ELU:
            return write("Elu", x, alpha=float(first))
    return write(step.operation.name.capitalize(), x)


def _rest(body: FunctionBody, inputs: int) -> Sequence[ir.Value]:
    return body.inputs(*(f"tensor_{number}" for number in range(inputs - len(body.graph.inputs))))


def _window(attributes: Mapping[str, Any]) -> SlidingWindow:
    return SlidingWindow(*(list(attributes[name]) for name in ("taps", "strides", "dilations", "pads")))


def _convolved(write: Writer, image: ir.Value, taps: ir.Value, window: SlidingWindow, groups: int = 1) -> ir.Value:
    """`image` is padded already, and `taps` has the shape [down, across, channels of a group, outputs]."""
    image, weight = write("Transpose", image, perm=[0, 3, 1, 2]), write("Transpose", taps, perm=[3, 2, 0, 1])
    result = write("Conv", image, weight, strides=window.strides, dilations=window.dilations, group=groups)
    return write("Transpose", result, perm=[0, 2, 3, 1])


def _padded(write: Writer, source: ir.Value, window: SlidingWindow) -> ir.Value:
    return write("Pad", as_image(write, source), [0, *window.pads[:2], 0, 0, *window.pads[2:], 0])


def _like(write: Writer, image: ir.Value, source: ir.Value) -> ir.Value:
    """With as many axes as the source has."""
    first = write("Sub", [5], write("Shape", write("Shape", source)))
    return reshaped(write, image, write("Shape", source, end=1), write("Slice", write("Shape", image), first, [END]))


def chain(body: FunctionBody, attributes: Mapping[str, Any], inputs: int) -> list[ir.Value]:
    return [write_chain(body, read_chain("chain", attributes), _rest(body, inputs))]


def direct(body: FunctionBody, attributes: Mapping[str, Any], inputs: int, arithmetic: Arithmetic) -> list[ir.Value]:
    """A window's input is not rounded here, since its scales follow the kernel's tiles."""
    (first,), window, count = body.inputs("source"), _window(attributes), attributes["inputs"]
    taps, outputs = window.taps[0] * window.taps[1], attributes["outputs"]
    weights = Weights(body, arithmetic, body.constant([outputs]), taps).with_multipliers()
    rest = _rest(body, inputs)
    source = write_chain(body, read_chain("before", attributes), [first, *rest])
    weight = body("Slice", body("Reshape", weights.unpacked(), [*window.taps, -1, outputs]), [0], [count], [2])
    channels = body("Slice", weights.channels, [0], [count], [1])
    if (window.taps, window.strides, window.pads) == (POINTWISE.taps, POINTWISE.strides, POINTWISE.pads):
        rows = weights.rounded(body("Reshape", source, [1, -1, count]), channels)
        result = body("MatMul", rows, body("Reshape", weight, [count, outputs]))
        result = reshaped(body, result, body("Shape", source, end=-1), [outputs])
    else:
        result = _like(
            body, _convolved(body, weights.smoothed(_padded(body, source, window), channels), weight, window), source
        )
    result = body("Add", result, body("Reshape", weights.by_column(2), [outputs]))
    return [write_chain(body, read_chain("after", attributes), [result, *rest])]


def winograd(body: FunctionBody, attributes: Mapping[str, Any], inputs: int) -> list[ir.Value]:
    """The window's own weights are fitted to the points', and then it is a convolution like any other."""
    (first,), window, outputs = body.inputs("source"), _window(attributes), attributes["outputs"]
    weights, rest = Weights(body, Arithmetic.INT16, body.constant([outputs])), _rest(body, inputs)
    source = write_chain(body, read_chain("before", attributes), [first, *rest])
    taps = body("MatMul", np.linalg.pinv(TAPS_TO_POINTS), body("Reshape", weights.unpacked(), [0, -1]))
    result = _convolved(body, _padded(body, source, window), body("Reshape", taps, [3, 3, -1, outputs]), window)
    result = body("Add", _like(body, result, source), row_of(body, weights.by_column(2), 0))
    return [write_chain(body, read_chain("after", attributes), [result, *rest])]


def depthwise(body: FunctionBody, attributes: Mapping[str, Any], inputs: int) -> list[ir.Value]:
    source, weights, bias = body.inputs("source", "weights", "bias")
    window, rest = _window(attributes), _rest(body, inputs)
    taps = body("Reshape", weights, joined(body, [*window.taps, 1, -1]))
    result = _convolved(body, _padded(body, source, window), taps, window, attributes["outputs"])
    return [write_chain(body, read_chain("after", attributes), [body("Add", _like(body, result, source), bias), *rest])]
