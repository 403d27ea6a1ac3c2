"""The layers that random networks are made of, written as exporters write them, so that they fuse alike."""

import math
from collections.abc import Sequence

import numpy as np

from modelport.latency.builder import Builder, Tensor, TooLarge

ACTIVATIONS = ("Relu", "Relu", "Relu", "Relu6", "HardSwish", "Swish", "Gelu", "LeakyRelu", "PRelu")


def activate(net: Builder, x: Tensor, name: str) -> Tensor:
    if name == "Relu6":
        return net("Clip", x, 0.0, 6.0)
    if name == "Swish":
        return net("Mul", x, net("Sigmoid", x))
    if name == "Gelu":
        return net("Mul", net("Mul", x, net("Add", net("Erf", net("Div", x, math.sqrt(2))), 1.0)), 0.5)
    if name == "TanhGelu":
        inner = net("Mul", net("Add", x, net("Mul", net("Pow", x, 3.0), 0.044715)), math.sqrt(2 / math.pi))
        return net("Mul", net("Mul", x, 0.5), net("Add", net("Tanh", inner), 1.0))
    if name == "PRelu":  # It branches on each sign, and these networks' own are too easy to guess.
        x = net("Add", x, net.input(*x.shape))
        return net("PRelu", x, net.weight(net.pick(1, x.shape[1]), *[1] * (len(x.shape) - 2)))
    return net(name, x) if name else x


def conv(
    net: Builder, x: Tensor, outputs: int, kernel: int | Sequence[int] = 1, stride: int = 1, groups: int = 1,
    dilation: int = 1, padded: bool = True, activation: str = "",
) -> Tensor:  # fmt: skip
    taps = [kernel] * (len(x.shape) - 2) if isinstance(kernel, int) else list(kernel)
    pads = [padded * dilation * (each - 1) // 2 for each in taps]
    sizes = [
        (n + 2 * p - dilation * (k - 1) - 1) // stride + 1 for n, p, k in zip(x.shape[2:], pads, taps, strict=True)
    ]
    weight = net.weight(outputs, x.shape[1] // groups, *taps)
    # Depthwise and narrow layers do far fewer multiplications in a second.
    work = x.shape[0] * math.prod(sizes) * weight.count * (1 if weight.shape[1] >= 8 else 6)
    result = net(
        "Conv", x, weight, net.weight(outputs), shape=(x.shape[0], outputs, *sizes), work=work, kernel_shape=taps,
        pads=pads * 2, strides=[stride] * len(taps), dilations=[dilation] * len(taps), group=groups,
    )  # fmt: skip
    return activate(net, result, activation)


def conv_transpose(net: Builder, x: Tensor, outputs: int, kernel: int, stride: int) -> Tensor:
    rank, pad = len(x.shape) - 2, (kernel - stride) // 2
    weight = net.weight(x.shape[1], outputs, *[kernel] * rank)
    sizes = [(size - 1) * stride + kernel - 2 * pad for size in x.shape[2:]]
    return net(
        "ConvTranspose", x, weight, net.weight(outputs), shape=(x.shape[0], outputs, *sizes),
        work=2 * x.count * weight.count // x.shape[1], strides=[stride] * rank, pads=[pad] * 2 * rank,
    )  # fmt: skip


def pool(net: Builder, x: Tensor, op: str, kernel: int, stride: int) -> Tensor:
    rank, pad = len(x.shape) - 2, (kernel - 1) // 2 * (stride == 1 or net.chance(0.6))
    if min(x.shape[2:]) < kernel:
        raise TooLarge
    shape = (*x.shape[:2], *((size + 2 * pad - kernel) // stride + 1 for size in x.shape[2:]))
    return net(op, x, shape=shape, kernel_shape=[kernel] * rank, strides=[stride] * rank, pads=[pad] * 2 * rank)


def global_pool(net: Builder, x: Tensor) -> Tensor:
    shape, axes = (*x.shape[:2], *[1] * (len(x.shape) - 2)), list(range(2, len(x.shape)))
    return net("GlobalAveragePool", x, shape=shape) if net.chance(0.7) else net("ReduceMean", x, axes, shape=shape)


def linear(net: Builder, x: Tensor, outputs: int, bias: bool = True, activation: str = "") -> Tensor:
    shape, work = (*x.shape[:-1], outputs), (x.count + 8 * x.shape[-1]) * outputs
    result = net("MatMul", x, net.weight(x.shape[-1], outputs), shape=shape, work=work)
    return activate(net, net("Add", result, net.weight(outputs)) if bias else result, activation)


def reshape(net: Builder, x: Tensor, *shape: int) -> Tensor:
    return net("Reshape", x, list(shape), shape=shape)


def transpose(net: Builder, x: Tensor, *order: int) -> Tensor:
    return net("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)


def concat(net: Builder, parts: Sequence[Tensor], axis: int) -> Tensor:
    return net("Concat", *parts, shape=resized(parts[0], axis, sum(part.shape[axis] for part in parts)), axis=axis)


def cut(net: Builder, x: Tensor, axis: int, start: int, end: int, step: int = 1) -> Tensor:
    return net("Slice", x, [start], [end], [axis], [step], shape=resized(x, axis, len(range(start, end, step))))


def split(net: Builder, x: Tensor, axis: int, parts: int) -> list[Tensor]:
    sizes = [x.shape[axis] // parts] * (parts - 1)
    sizes.append(x.shape[axis] - sum(sizes))
    return net.several("Split", (x, sizes), [resized(x, axis, size) for size in sizes], axis=axis)


def pad(net: Builder, x: Tensor, axes: Sequence[int], before: int, after: int, mode: str = "constant") -> Tensor:
    pads = [amount * (axis in axes) for amount in (before, after) for axis in range(len(x.shape))]
    shape = [size + (before + after) * (axis in axes) for axis, size in enumerate(x.shape)]
    return net("Pad", x, pads, shape=shape, mode=mode)


def resized(x: Tensor, axis: int, size: int) -> list[int]:
    shape = list(x.shape)
    shape[axis] = size
    return shape


def _gain(net: Builder, *shape: int) -> Tensor:
    return net.constant(1 + np.linspace(0, 0.1, math.prod(shape), dtype=np.float32).reshape(shape))


def layer_norm(net: Builder, x: Tensor, centred: bool = True) -> Tensor:
    if centred:
        return net("LayerNormalization", x, _gain(net, x.shape[-1]), net.weight(x.shape[-1]))
    power = net("ReduceMean", net("Pow", x, 2.0), [-1], shape=resized(x, -1, 1))
    size = net("Sqrt", net("Add", power, 1e-6))
    unit = net("Div", x, size) if net.chance(0.4) else net("Mul", x, net("Reciprocal", size))
    return net("Mul", unit, _gain(net, x.shape[-1]))


def channel_norm(net: Builder, x: Tensor) -> Tensor:
    """A batch norm that no convolution absorbs, or a group norm."""
    batch, channels, *rest = x.shape
    if net.chance(0.4):
        return net(
            "BatchNormalization", x, _gain(net, channels), *(net.weight(channels) for _ in "bm"), _gain(net, channels)
        )
    groups = math.gcd(channels, net.pick(1, 8, 32, channels))
    grouped = reshape(net, x, batch, groups, x.count // batch // groups)
    unit = reshape(net, net("InstanceNormalization", grouped, _gain(net, groups), net.weight(groups)), *x.shape)
    return net("Add", net("Mul", unit, _gain(net, channels, *[1] * len(rest))), net.weight(channels, *[1] * len(rest)))
