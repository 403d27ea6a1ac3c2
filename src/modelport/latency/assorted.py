"""A random network of the operators that have no weights, on tensors of every rank and size."""

import math

import numpy as np
import onnx

from modelport.latency.builder import Builder, Tensor
from modelport.latency.layers import concat, cut, layer_norm, pad, reshape, resized, split, transpose

_UNARY = (
    "Relu", "Sigmoid", "Tanh", "Erf", "Neg", "Abs", "Floor", "Round", "Sin", "Cos", "Softplus", "Softsign", "Elu",
    "Selu", "LeakyRelu", "HardSigmoid", "Atan", "com.microsoft.FastGelu", "com.microsoft.QuickGelu",
)  # fmt: skip


def assorted(net: Builder) -> None:
    rank, count = net.pick(2, 3, 3, 4, 4, 4, 5, 6), net.size(200, min(6e6, net.work / 400))
    shape = [net.pick(net.size(2, 1024), net.size(16, 512, 16))]
    for left in range(rank - 1, 0, -1):
        room = max(1.0, count / math.prod(shape))
        shape.insert(0, round(room) if left == 1 else net.size(1, room ** min(1, 2 / left)))
    x = net.input(*([1, *shape] if rank < 6 and net.chance(0.5) else shape))
    for _ in range(14):
        y = net.pick(*_STEPS)(net, x, net.pick(len(x.shape) - 1, net.random.randrange(len(x.shape))))
        if count / 2 <= y.count <= count * 2 or y.shape == x.shape:
            x = y
        else:  # Reading one element lets the runtime use the memory again, as it would in a real network.
            cut(net, reshape(net, y, y.count), 0, 0, 1)


def _unary(net: Builder, x: Tensor, axis: int) -> Tensor:
    return net(net.pick(*_UNARY), x)


def _positive(net: Builder, x: Tensor, axis: int) -> Tensor:
    x, op = net("Clip", x, 0.1, 4.0), net.pick("Sqrt", "Log", "Exp", "Reciprocal", "Pow", "Pow")
    return net(op, x, *[net.pick(2.0, 3.0, 0.3)] * (op == "Pow"))


def _other(net: Builder, x: Tensor) -> Tensor:
    """What `x` can be combined with."""
    whole = net.pick(0, 0.5, 0.5, 1)
    shape = [size if net.chance(whole) else 1 for size in x.shape]
    return net("Abs", net.input(*shape)) if net.chance(0.5) else net.weight(*shape)


def _binary(net: Builder, x: Tensor, axis: int) -> Tensor:
    return net(net.pick("Add", "Sub", "Mul", "Mul", "Div", "Div", "Max", "Min", "Sum"), x, _other(net, x))


def _select(net: Builder, x: Tensor, axis: int) -> Tensor:
    other = net.pick(x, _other(net, x))
    mask = net("IsNaN", other) if net.chance(0.3) else net(net.pick("Greater", "Equal"), other, 0.0)
    if net.chance(0.3):
        return net("Mul", x, net("Cast", net("Not", mask), to=onnx.TensorProto.FLOAT))
    return net("Where", mask, *net.pick((x, 0.5), (0.5, x), (x, net("Neg", x))), shape=x.shape)


def _transpose(net: Builder, x: Tensor, axis: int) -> Tensor:
    order = list(range(len(x.shape) - net.chance(0.5)))
    if net.chance(0.6):
        order.insert(net.random.randrange(len(order)), order.pop(net.random.randrange(len(order))))
    else:
        net.random.shuffle(order)
    moved = transpose(net, x, *order, *range(len(order), len(x.shape)))
    return reshape(net, moved, *x.shape)  # Or the runtime would merge it with the next one.


def _normalise(net: Builder, x: Tensor, axis: int) -> Tensor:
    return layer_norm(net, x) if net.chance(0.4) else net(net.pick("Softmax", "LogSoftmax"), x, axis=axis)


def _reduce(net: Builder, x: Tensor, axis: int) -> Tensor:
    axes = list(range(axis, min(len(x.shape), axis + net.pick(1, 1, 2))))
    shape = [1 if index in axes else size for index, size in enumerate(x.shape)]
    op = net.pick("ReduceMean", "ReduceMean", "ReduceSum", "ReduceMax", "ReduceL2", "ArgMax", "CumSum", "TopK")
    if op == "CumSum":
        return net("Tanh", net(op, x, axis))
    if op == "TopK":
        count = net.size(1, x.shape[axis] ** 0.5)
        return net.several(op, (x, [count]), [resized(x, axis, count)] * 2, axis=axis)[0]
    if op == "ArgMax":
        return net("Cast", net(op, x, shape=resized(x, axis, 1), axis=axis), to=onnx.TensorProto.FLOAT)
    reduced = net(op, x, axes, shape=shape)
    if net.chance(0.3):
        return net("Tanh", net("Expand", reduced, list(x.shape), shape=x.shape))
    return net("Sub", x, reduced) if op == "ReduceMean" else reduced


def _copy(net: Builder, x: Tensor, axis: int) -> Tensor:
    size, form = x.shape[axis], net.random.randrange(8)
    if size < 4 or form == 0:
        return net("Tile", x, resized(Tensor("", (1,) * len(x.shape)), axis, 2), shape=resized(x, axis, 2 * size))
    if form < 3:
        middle = net.size(1, size - 1)
        return concat(net, [cut(net, x, axis, middle, size), cut(net, x, axis, 0, middle)], axis)
    if form == 3:
        return cut(net, x, axis, 0, size, 2)
    if form == 4:
        return concat(net, split(net, x, axis, net.pick(2, 3, 4))[::-1], axis)
    if form == 5:
        return pad(net, x, range(axis, min(axis + 2, len(x.shape))), 1, 2, net.pick("constant", "constant", "reflect"))
    if form == 6 and x.count < 1 << 19:
        return net("GatherElements", x, np.zeros(x.shape, np.int64), axis=axis)
    indices = np.arange(net.pick(1, size))[::-1].copy()
    return net("Gather", x, indices, shape=resized(x, axis, len(indices)), axis=axis)


_STEPS = (
    _unary,
    _unary,
    _positive,
    _binary,
    _binary,
    _select,
    _transpose,
    _transpose,
    _normalise,
    _reduce,
    _copy,
    _copy,
)
