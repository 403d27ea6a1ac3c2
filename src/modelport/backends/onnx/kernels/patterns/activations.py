"""Recognise an activation by what it computes, however an exporter has spelt it."""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import CONTRIB, attribute, rank, scalar
from modelport.backends.onnx.kernels.operators import TANH_GELU, Activation, Epilogue
from modelport.runtime.core.tensors import Array

_MOST_NODES = 12
_FAR = 1e30
_REACH = np.concatenate([[1, 2], np.linspace(0.01, 12, 400), np.geomspace(12, _FAR, 200)])
_POINTS = np.concatenate([_REACH, -_REACH])

_erf = np.vectorize(math.erf)


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _computed(epilogue: Epilogue, x: Array) -> Array:
    if epilogue.activation is Activation.GELU:
        x = x * (1 + _erf(x / math.sqrt(2))) / 2
    elif epilogue.activation is Activation.SWISH:
        x = x * _sigmoid(x * (epilogue.slope + epilogue.cubic * x * x))
    return np.asarray(np.clip(x, epilogue.low, epilogue.high))


def _function_of(node: ir.Node) -> Callable[..., Array] | None:
    gelu = TANH_GELU if attribute(node, "approximate") == "tanh" else Epilogue(Activation.GELU)
    known: dict[str, Callable[..., Array]] = {
        "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Pow": np.power, "Neg": np.negative,
        "Max": lambda *terms: np.max(np.broadcast_arrays(*terms), 0),
        "Min": lambda *terms: np.min(np.broadcast_arrays(*terms), 0),
        "Tanh": np.tanh, "Sigmoid": _sigmoid, "Erf": _erf, "Relu": lambda x: np.maximum(x, 0),
        "Clip": lambda x, low=None, high=None: np.clip(x, low, high),
        "Gelu": lambda x: _computed(gelu, x),
        "Swish": lambda x: x * _sigmoid(attribute(node, "alpha", 1.0) * x),
    }  # fmt: skip
    return known.get(node.op_type) if node.domain in ("", CONTRIB) else None


def find_activation(source: ir.Value) -> tuple[ir.Value, Epilogue] | None:
    """The furthest value that is an activation or a clipping of `source`, and that alone reads the values between."""
    evaluated: dict[ir.Value, Array] = {source: _POINTS}
    with np.errstate(all="ignore"):
        while len(evaluated) <= _MOST_NODES and _extend(evaluated):
            pass
        for end in reversed(list(evaluated)[1:]):
            if _is_only_exit(source, end, evaluated) and (epilogue := _recognise(evaluated[end])):
                return end, epilogue
    return None


def _extend(evaluated: dict[ir.Value, Array]) -> bool:
    """Evaluate one more node that depends on the source alone."""
    for node in (node for value in evaluated for node in value.consumers()):
        function = _function_of(node)
        if function is None or node.outputs[0] in evaluated or node.graph is not next(iter(evaluated)).graph:
            continue
        given = filter(None, node.inputs)
        terms = {value: evaluated.get(value, scalar(value) if rank(value) in (0, 1) else None) for value in given}
        if all(term is not None for term in terms.values()):
            evaluated[node.outputs[0]] = function(*(terms[value] if value else None for value in node.inputs))
            return True
    return False


def _is_only_exit(source: ir.Value, end: ir.Value, evaluated: dict[ir.Value, Array]) -> bool:
    needed = {end}
    for value in reversed(evaluated):
        if value in needed and value is not source and (node := value.producer()):
            needed.update(each for each in node.inputs if each in evaluated)
    inner = needed - {end}
    return not any(
        value.is_graph_output() or any(n.outputs[0] not in needed for n in value.consumers()) for value in inner
    )


def _recognise(values: Array) -> Epilogue | None:
    low, high = float(values.min()), float(values.max())
    clipping = Epilogue(low=low if low > -_FAR else -math.inf, high=high if high < _FAR else math.inf)
    # A swish's two numbers follow from its values at -1 and -2.
    at_one, at_two = (np.log(-x / values[len(_REACH) + x - 1] - 1) / x for x in (1, 2))
    cubic = float(at_two - at_one) / 3
    cubic = cubic if abs(cubic) > 1e-9 else 0.0
    for epilogue in (clipping, Epilogue(Activation.GELU), Epilogue(Activation.SWISH, float(at_one) - cubic, cubic)):
        if epilogue != Epilogue() and np.allclose(values, _computed(epilogue, _POINTS), rtol=1e-6, atol=1e-6):
            return epilogue
    return None
