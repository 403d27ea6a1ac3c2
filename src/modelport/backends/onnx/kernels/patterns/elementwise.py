"""Read elementwise operators as the terms of a chain, and shorten those."""

import functools
import math
from collections.abc import Callable

import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    FLOAT,
    attribute,
    dims,
    integers,
    operand,
    optional,
    producer,
    rank,
    scalar,
)
from modelport.backends.onnx.kernels.chains import MOST_AXES, Apply, Leaf, Operation, Term
from modelport.backends.onnx.kernels.operators import TANH_GELU, Activation, Epilogue

_UNARY = {
    "Abs": Operation.ABS, "Cos": Operation.COS, "Erf": Operation.ERF, "Exp": Operation.EXP, "Log": Operation.LOG,
    "Sigmoid": Operation.SIGMOID, "Sin": Operation.SIN, "Softplus": Operation.SOFTPLUS, "Sqrt": Operation.SQRT,
    "Tanh": Operation.TANH,
}  # fmt: skip
_BINARY = {
    "Add": Operation.ADD, "Sum": Operation.ADD, "Sub": Operation.SUBTRACT, "Mul": Operation.MULTIPLY,
    "Div": Operation.DIVIDE, "Min": Operation.MIN, "Max": Operation.MAX, "PRelu": Operation.PRELU,
}  # fmt: skip
COMPARISONS = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_LARGEST_NUMBER = 1e18  # Two that are merged still make a float.


def leaf_of(value: ir.Value) -> Leaf:
    """Channels that were cut out of a wider tensor are read where they lie."""
    node, sizes = producer(value, "Slice", "Split"), dims(value)
    if node is None or not sizes or not isinstance(count := sizes[-1], int) or not count:
        return Leaf(value)
    whole, last, first = operand(node, 0), (-1, len(sizes) - 1), -1
    if node.op_type == "Split" and attribute(node, "axis", 0) in last:
        widths = [(dims(each) or [""])[-1] for each in node.outputs[: node.outputs.index(value)]]
        first = sum(map(int, widths)) if all(isinstance(width, int) for width in widths) else -1
    elif node.op_type == "Slice" and (axes := integers(node, 3)) and len(axes) == 1 and axes[0] in last:
        is_run = optional(node, 4) is None or integers(node, 4) == [1]
        first = (integers(node, 1) or [-1])[0] if is_run else -1
    if first < 0:
        return Leaf(value)
    outer = leaf_of(whole)
    return Leaf(outer.value, outer.first + first, count)


def read_node(node: ir.Node, term_of: Callable[[ir.Value], Term]) -> Term | None:
    """None if the kernels cannot compute it. A comparison counts only as the condition of a Where."""
    is_known = node.domain == "" or (node.domain, node.op_type) == (CONTRIB, "Gelu")
    if not is_known or len(node.outputs) != 1 or optional(node, 0) is None or (rank(node.outputs[0]) or 0) > MOST_AXES:
        return None
    if node.op_type == "Where":
        return _choice(node, term_of)
    if FLOAT not in (node.outputs[0].dtype, operand(node, 0).dtype) or node.outputs[0].dtype not in (FLOAT, None):
        return None
    if node.op_type in _BINARY:
        return _binary_node(node, term_of)
    x = term_of(operand(node, 0))
    return Apply(_UNARY[node.op_type], (x,)) if node.op_type in _UNARY else _with_settings(node, x)


def _with_settings(node: ir.Node, x: Term) -> Term | None:
    match node.op_type:
        case "Relu":
            return clip(x, 0, math.inf)
        case "Clip":
            low = -math.inf if optional(node, 1) is None else scalar(node.inputs[1])
            high = math.inf if optional(node, 2) is None else scalar(node.inputs[2])
            return None if low is None or high is None else clip(x, low, high)
        case "Neg":
            return affine(x, -1, -0.0)
        case "LeakyRelu":
            return Apply(Operation.LEAKY_RELU, (x,), (attribute(node, "alpha", 0.01), 0))
        case "HardSigmoid":
            return clip(affine(x, attribute(node, "alpha", 0.2), attribute(node, "beta", 0.5)), 0, 1)
        case "HardSwish":
            return Apply(Operation.HARD_SWISH, (x,), (1 / 6, 0.5))
        case "Elu":
            return Apply(Operation.ELU, (x,), (attribute(node, "alpha", 1.0), 0))
        case "Selu":
            inner = Apply(Operation.ELU, (x,), (attribute(node, "alpha", 1.6732632), 0))
            return affine(inner, attribute(node, "gamma", 1.050701), -0.0)
        case "Swish":
            return Apply(Operation.SWISH, (x,), (attribute(node, "alpha", 1.0), 0))
        case "Mish":
            return Apply(Operation.MULTIPLY, (x, Apply(Operation.TANH, (Apply(Operation.SOFTPLUS, (x,)),))))
        case "Softsign":
            return Apply(Operation.DIVIDE, (x, affine(Apply(Operation.ABS, (x,)), 1, 1)))
        case "Gelu":
            return activated(x, TANH_GELU if attribute(node, "approximate") == "tanh" else Epilogue(Activation.GELU))
        case "Pow" if (power := _number(node, 1)) in (0.5, 2, 3):
            square = Apply(Operation.MULTIPLY, (x, x))
            return {0.5: Apply(Operation.SQRT, (x,)), 2: square, 3: Apply(Operation.MULTIPLY, (square, x))}[power]
    return None


def _number(node: ir.Node, index: int) -> float | None:
    """An operand that is one finite constant, and adds no axes to the result."""
    number, axes = scalar(node.inputs[index]), rank(node.inputs[index])
    others = [rank(value) or 0 for at, value in enumerate(node.inputs) if at != index]
    is_plain = number is not None and abs(number) < _LARGEST_NUMBER and (axes or 0) <= max(others, default=0)
    return number if is_plain else None


def _binary_node(node: ir.Node, term_of: Callable[[ir.Value], Term]) -> Term:
    operation, terms = _BINARY[node.op_type], [term_of(operand(node, at)) for at in range(len(node.inputs))]
    for index in (1, 0) if len(terms) == 2 else ():
        number = _number(node, index)
        if number is not None and (found := _with_number(operation, terms[1 - index], number, is_second=index == 1)):
            return found
    return functools.reduce(lambda one, other: _joined(operation, one, other), terms)


def _with_number(operation: Operation, x: Term, number: float, is_second: bool) -> Term | None:
    match operation:
        case Operation.ADD:
            return affine(x, 1, number)
        case Operation.MULTIPLY:
            return affine(x, number, -0.0)
        case Operation.SUBTRACT:
            return affine(x, 1, -number) if is_second else affine(x, -1, number)
        case Operation.DIVIDE if is_second and abs(number) > 1 / _LARGEST_NUMBER:
            return affine(x, 1 / number, -0.0)
        case Operation.MIN:
            return clip(x, -math.inf, number)
        case Operation.MAX:
            return clip(x, number, math.inf)
        case Operation.PRELU if is_second:
            return Apply(Operation.LEAKY_RELU, (x,), (number, 0))
    return None


def _choice(node: ir.Node, term_of: Callable[[ir.Value], Term]) -> Term | None:
    test = producer(node.inputs[0], *COMPARISONS)
    if test is None or any(value is None or value.dtype != FLOAT for value in (*test.inputs, *node.inputs[1:])):
        return None
    sides = term_of(operand(test, 0)), term_of(operand(test, 1))
    operation = Operation.GREATER_OR_EQUAL if test.op_type.endswith("Equal") else Operation.GREATER
    holds = Apply(operation, sides[::-1] if test.op_type.startswith("Less") else sides)
    one = Apply(Operation.KEEP_IF, (term_of(operand(node, 1)), holds))
    return Apply(Operation.ADD, (one, Apply(Operation.KEEP_UNLESS, (term_of(operand(node, 2)), holds))))


def _inside(term: Term, operation: Operation, default: tuple[float, float]) -> tuple[Term, tuple[float, float]]:
    """The term under this operation and its numbers, or else the term itself."""
    return (term.terms[0], term.numbers) if isinstance(term, Apply) and term.operation is operation else (term, default)


def affine(x: Term, gain: float, offset: float) -> Term:
    """A gain joins the step after it. An offset does not, since what it cancels would come back as rounding."""
    inner, (first_gain, first_offset) = _inside(x, Operation.AFFINE, (1, -0.0))
    if first_offset == 0 and 1 / _LARGEST_NUMBER < abs(first_gain) < _LARGEST_NUMBER:
        x, gain = inner, first_gain * gain
    return Apply(Operation.AFFINE, (x,), (gain, offset))


def clip(x: Term, low: float, high: float) -> Term:
    return x if (low, high) == (-math.inf, math.inf) else Apply(Operation.CLIP, (x,), (low, high))


def activated(x: Term, epilogue: Epilogue) -> Term:
    if epilogue.activation is Activation.GELU:
        return Apply(Operation.GELU, (x,))
    return Apply(Operation.SWISH, (x,), (epilogue.slope, epilogue.cubic)) if epilogue.activation else x


def _joined(operation: Operation, one: Term, other: Term) -> Term:
    is_product = operation is Operation.MULTIPLY
    gated = is_product and (_self_gated(one, other) or _self_gated(other, one))
    return gated or Apply(operation, (one, other))


def _self_gated(x: Term, gate: Term) -> Term | None:
    """x times a sigmoid of x, soft or hard, is one step."""
    gate, (height, lift) = _inside(gate, Operation.AFFINE, (1, 0))
    if lift or not isinstance(gate, Apply):
        return None
    inner, (slope, offset) = (x, (1, 0)) if gate.terms[0] == x else _inside(gate.terms[0], Operation.AFFINE, (1, 0))
    if inner != x:
        return None
    if gate.operation is Operation.SIGMOID and not offset:
        result = Apply(Operation.SWISH, (x,), (slope, 0))
    elif gate.operation is Operation.CLIP and gate.numbers[0] == 0 and 0 < (top := gate.numbers[1]) < math.inf:
        result, height = Apply(Operation.HARD_SWISH, (x,), (slope / top, offset / top)), height * top
    else:
        return None
    return result if height == 1 else affine(result, height, -0.0)
