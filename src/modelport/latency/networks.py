"""Random networks for calibration. A kernel is timed inside one, so that it meets the caches as it will in use."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable

import onnx

from modelport.latency import int8
from modelport.latency.assorted import assorted
from modelport.latency.builder import Builder, Tensor, TooLarge
from modelport.latency.layers import (
    ACTIVATIONS,
    activate,
    channel_norm,
    concat,
    conv,
    conv_transpose,
    cut,
    global_pool,
    layer_norm,
    linear,
    pad,
    pool,
    reshape,
    resized,
    split,
    transpose,
)

_BALLAST_SHARE = 0.4


def _batch(net: Builder) -> int:
    return net.pick(1, 1, 1, 1, 1, 1, 2, net.size(3, 16))


def _images(net: Builder) -> None:
    step, activation = net.pick(2, 4, 8, 8, 8, 16, 16, 32, 64), net.pick(*ACTIVATIONS)
    # Starting part-way down reaches the wide, small layers without paying for all before them.
    depth = net.pick(0, 0, 0, 1, 2, 3, 4)
    height = max(2, net.pick(224, net.size(32, 400, 32), net.size(28, 400)) >> depth)
    width = height if net.chance(0.8) else net.size(height / 4 + 2, height * 4)
    channels = net.size(8 << depth, 96 << depth, step)
    x = net.input(_batch(net), channels if depth else net.pick(3, 3, 1), height, width)
    if not depth:
        kernel, stride = net.pick((3, 1), (3, 2), (3, 2), (5, 2), (7, 2), (4, 4), (net.pick(8, 16, 32),) * 2)
        outputs = channels * max(1, stride // 2)
        x = conv(net, x, outputs, kernel, stride, padded=kernel != stride, activation=activation * (stride < 4))
    for _ in range(net.pick(2, 3, 4, 5)):
        stride = 2 if min(x.shape[2:]) > 6 and net.chance(0.75) else 1
        outputs = min(2048, net.size(x.shape[1], x.shape[1] * (0.5 + stride), step))
        if stride == 2 and net.chance(0.3):
            x, stride = pool(net, x, net.pick("MaxPool", "MaxPool", "AveragePool"), net.pick(2, 3), 2), 1
        for _ in range(net.pick(1, 2, 2)):
            x, stride = net.pick(*_IMAGE_BLOCKS)(net, x, outputs, stride, activation), 1
    features = reshape(net, global_pool(net, x), *x.shape[:2])
    linear(net, features, net.pick(10, 1000, net.size(2, 4000)))


def _plain(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    if net.chance(0.15):
        x = activate(net, channel_norm(net, x), activation)
    kernel = net.pick((3, 3), (3, 3), (3, 3), (3, 3), (1, 1), (5, 5), (1, 7), (3, 1))
    return conv(net, x, outputs, kernel, stride, dilation=net.pick(*[1] * 9, 2, 4), activation=activation)


def _shortcut(net: Builder, x: Tensor, y: Tensor, stride: int, activation: str) -> Tensor:
    return activate(net, net("Add", y, x if x.shape == y.shape else conv(net, x, y.shape[1], 1, stride)), activation)


def _excite(net: Builder, x: Tensor) -> Tensor:
    squeezed = conv(net, global_pool(net, x), net.size(4, x.shape[1] / 4), activation=net.pick("Relu", "Swish"))
    return net("Mul", x, conv(net, squeezed, x.shape[1], activation=net.pick("Sigmoid", "HardSigmoid")))


def _residual(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    y = conv(net, conv(net, x, outputs, 3, stride, activation=activation), outputs, 3)
    return _shortcut(net, x, y, stride, activation)


def _bottleneck(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    group = net.pick(0, 0, 0, 4, 8, 16, 16, 24, 32, 48, 64)
    groups = max(1, outputs // net.pick(1, 1, 2) // group) if group else 1
    inner = groups * group or max(4, outputs // 4)
    y = conv(net, conv(net, x, inner, activation=activation), inner, 3, stride, groups, activation=activation)
    return _shortcut(net, x, conv(net, _excite(net, y) if net.chance(0.25) else y, outputs), stride, activation)


def _depthwise(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    factor, kernel = net.pick(1, 1, 2, 3, 4, 6), net.pick(3, 3, 3, 5, 7)
    y = conv(net, x, x.shape[1] * factor, activation=activation) if factor > 1 else x
    if is_padded_apart := stride == 2 and net.chance(0.2):
        y = pad(net, y, (2, 3), kernel // 2 - 1, kernel // 2)
    y = conv(net, y, y.shape[1], kernel, stride, y.shape[1], padded=not is_padded_apart, activation=activation)
    y = conv(net, _excite(net, y) if net.chance(0.3) else y, outputs, activation=activation * (factor == 1))
    return net("Add", y, x) if x.shape == y.shape and factor > 1 else y


def _branches(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    if stride == 1 and x.shape[1] % 2 == 0 and net.chance(0.4):
        kept, changed = split(net, x, 1, 2)
        joined = concat(net, [kept, _depthwise(net, changed, changed.shape[1], 1, activation)], 1)
        shuffled = transpose(net, reshape(net, joined, x.shape[0], 2, *kept.shape[1:]), 0, 2, 1, 3, 4)
        return reshape(net, shuffled, *x.shape)
    sources = [x, x, pool(net, x, net.pick("MaxPool", "AveragePool"), 3, 1)][: net.pick(2, 3)]
    parts = [conv(net, each, max(4, outputs // 2), net.pick(1, 3), stride, activation=activation) for each in sources]
    return concat(net, parts, 1)


def _enlarge(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    outputs = max(4, x.shape[1] // 2)
    shape = (*x.shape[:2], *(2 * size for size in x.shape[2:]))
    if len(shape) == 4 and net.chance(0.2):
        y = conv(net, x, 4 * outputs)
        y = net("DepthToSpace", y, shape=resized(Tensor("", shape), 1, outputs), blocksize=2, mode="CRD")
    elif net.chance(0.6):
        y = conv_transpose(net, x, outputs, net.pick(2, 2, 4), 2)
    else:
        y = net("Resize", x, None, None, list(shape), shape=shape, mode=net.pick("nearest", "linear"))
    return conv(net, concat(net, [y, net("Relu", y)], 1), outputs, 3, activation=activation)


def _mixer(net: Builder, x: Tensor, outputs: int, stride: int, activation: str) -> Tensor:
    x = x if stride == 1 else conv(net, x, outputs, 2, 2, padded=False)
    y = layer_norm(net, transpose(net, conv(net, x, x.shape[1], net.pick(3, 7), groups=x.shape[1]), 0, 2, 3, 1))
    y = linear(net, linear(net, y, x.shape[1] * net.pick(2, 4), activation="Gelu"), x.shape[1])
    return net("Add", x, transpose(net, net("Mul", y, net.weight(x.shape[1])), 0, 3, 1, 2))


_IMAGE_BLOCKS = (*[_plain, _bottleneck] * 2, *[_depthwise] * 4, _residual, _branches, _enlarge, _mixer)


def _sequences(net: Builder) -> None:
    head = net.pick(64, 64, 64, 32, 32, net.size(16, 128, 8))
    width = net.size(64, 1280, head)
    batch = _batch(net) if net.chance(0.85) else net.size(4, 64)
    length = net.pick(1, net.size(2, 32), *[net.size(16, 1200 / batch, net.pick(1, 8, 32))] * 6)
    length = max(1, min(length, int(net.work / (5 * batch * width**2))))
    if net.chance(0.5):
        ids = net.input(batch, length, dtype=onnx.TensorProto.INT64)
        x = net("Gather", net.weight(net.size(100, 3000), width), ids, shape=(batch, length, width))
        x = net("Add", x, net.weight(1, length, width))
    else:
        x = net.input(batch, length, width)
    centred, bias = net.chance(0.75), net.chance(0.7)
    for _ in range(net.pick(2, 3, 4, 6)):
        block = net.pick(_attention, _attention, _attention, _feed_forward, _feed_forward, _temporal)
        if net.chance(0.5):
            x = layer_norm(net, net("Add", block(net, x, head, bias), x), centred)
        else:
            x = net("Add", block(net, layer_norm(net, x, centred), head, bias), x)
    if net.chance(0.3):
        net(net.pick("Softmax", "LogSoftmax"), linear(net, x, net.size(2, 16000)))


def _attention(net: Builder, x: Tensor, head: int, bias: bool) -> Tensor:
    batch, length, width = x.shape
    heads, work = width // head, x.count * length
    if net.chance(0.08):
        weights = net.weight(width, 3 * width), net.weight(3 * width)
        y = net("com.microsoft.Attention", x, *weights, work=2 * work + 3 * x.count * width, num_heads=heads)
        return linear(net, y, width, bias)
    if net.chance(0.25):
        parts = split(net, linear(net, x, 3 * width, bias), 2, 3)
    else:
        parts = [linear(net, x, width, bias) for _ in "qkv"]
    if net.chance(0.1):
        return linear(net, net("com.microsoft.MultiHeadAttention", *parts, work=2 * work, num_heads=heads), width, bias)
    query, key, value = (reshape(net, part, batch, length, heads, head) for part in parts)
    if net.chance(0.08):
        scores = net("Einsum", query, key, shape=(batch, heads, length, length), work=work, equation="bihd,bjhd->bhij")
        mixed = net("Einsum", net("Softmax", scores), value, shape=value.shape, work=work, equation="bhij,bjhd->bihd")
        return linear(net, reshape(net, mixed, *x.shape), width, bias)
    query, value = (transpose(net, each, 0, 2, 1, 3) for each in (query, value))
    if net.chance(0.25):
        query, key = (_rotate(net, each) for each in (query, transpose(net, key, 0, 2, 1, 3)))
        key = transpose(net, key, 0, 1, 3, 2)
    else:
        key = transpose(net, key, 0, 2, 3, 1)
    scores = net("Mul", net("MatMul", query, key, shape=(batch, heads, length, length), work=work), head**-0.5)
    if net.chance(0.6):
        scores = net("Add", scores, net.weight(1, net.pick(1, heads), net.pick(1, length), length))
    mixed = net("MatMul", net("Softmax", scores), value, shape=value.shape, work=work)
    return linear(net, reshape(net, transpose(net, mixed, 0, 2, 1, 3), *x.shape), width, bias)


def _rotate(net: Builder, x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    turned = concat(net, [net("Neg", cut(net, x, 3, half, 2 * half)), cut(net, x, 3, 0, half)], 3)
    return net("Add", *(net("Mul", each, net.weight(*x.shape[2:])) for each in (x, turned)))


def _feed_forward(net: Builder, x: Tensor, head: int, bias: bool) -> Tensor:
    inner = x.shape[-1] * net.pick(8, 11, 16, 16, 16) // 4
    y = linear(net, x, inner, bias, net.pick("Gelu", "Gelu", "Relu", "Swish", "TanhGelu"))
    return linear(net, net("Mul", y, linear(net, x, inner, bias)) if net.chance(0.2) else y, x.shape[-1], bias)


def _temporal(net: Builder, x: Tensor, head: int, bias: bool) -> Tensor:
    y, width = transpose(net, x, 0, 2, 1), x.shape[-1]
    if net.chance(0.35):
        return transpose(
            net, conv(net, y, width, net.size(3, 128) | 1, groups=math.gcd(width, net.pick(4, 16))), 0, 2, 1
        )
    values, gates = split(net, conv(net, y, 2 * width), 1, 2)
    y = conv(
        net, net("Mul", values, net("Sigmoid", gates)), width, net.size(3, 33) | 1, groups=width, activation="Swish"
    )
    return transpose(net, conv(net, y, width), 0, 2, 1)


def _spectrum(net: Builder) -> Tensor:
    length, frames = net.pick(256, 512, 1024, 2048, 400, net.size(100, 1000, 16)), net.size(4, 300)
    hop, shape = length // 4, (1, frames, length // 2 + 1, 2)
    x = net.input(1, length + hop * (frames - 1), 1)
    x = net("STFT", x, hop, net.weight(length), length, shape=shape, work=5000 * frames * length)
    return transpose(net, net("ReduceL2", x, [3], shape=shape[:3], keepdims=0), 0, 2, 1)


def _signals(net: Builder) -> None:
    step, activation = net.pick(8, 16, 32, 64), net.pick("Relu", "Gelu", "Gelu", "PRelu", "LeakyRelu", "Tanh", "Elu")
    if net.chance(0.12):
        x = _spectrum(net)
    elif net.chance(0.5):
        stride = net.size(2, 24) if net.chance(0.85) else net.size(64, 320)
        x = net.input(net.pick(1, 1, 1, 2), 1, net.size(4000, 80000))
        x = conv(net, x, net.size(16, 512, step), stride * net.pick(2, 2, 3, 8), stride, padded=False)
    else:
        x = net.input(_batch(net), net.pick(40, 80, net.size(16, 640, step)), net.size(16, 3000))
    for _ in range(net.pick(3, 5, 8)):
        channels, form = x.shape[1], net.random.random()
        outputs = channels if net.chance(0.5) else net.size(max(16, channels / 2), min(1024, channels * 4), step)
        if form < 0.45:
            kernel, stride = net.pick((2, 2), (3, 2), (3, 2), (3, 1), (3, 1), (5, 1), (7, 1), (8, 4))
            dilation = 1 if stride > 1 else net.pick(1, 1, 2, 8)
            x = conv(net, x, outputs, kernel, stride, dilation=dilation, padded=stride == 1 or net.chance(0.4))
        elif form < 0.8:
            y = conv(net, x, outputs, activation=activation)
            taps = net.pick(3, 3, net.size(5, 75) | 1)
            y = conv(net, y, outputs, taps, groups=outputs, dilation=net.pick(1, 1, net.size(2, 128)))
            x = net("Add", x, conv(net, y, channels))
        elif form < 0.9:
            stride = net.pick(2, 4, 8, 16)
            x = conv_transpose(net, x, net.pick(1, max(8, channels // stride)), 2 * stride, stride)
        else:
            x = pool(net, x, net.pick("MaxPool", "AveragePool"), *[net.pick(2, 4)] * 2)
        x = activate(net, channel_norm(net, x) if net.chance(0.3) else x, activation)


def _recurrent(net: Builder) -> None:
    op, batch = net.pick("LSTM", "LSTM", "LSTM", "GRU", "GRU", "GRU", "RNN"), _batch(net)
    gates, directions = {"LSTM": 4, "GRU": 3, "RNN": 1}[op], net.pick(1, 2)
    hidden = net.pick(64, 128, 256, 512, *[net.size(24, 1100, net.pick(2, 16, 32))] * 4)
    width = net.pick(hidden, net.size(16, 1024, 8))
    each_step = (batch + 5) * gates * directions * hidden * (hidden + width)
    steps = 1 if net.chance(0.1) else net.size(8, min(500, 1.5 * net.work / each_step))
    x = transpose(net, net.input(batch, steps, width), 1, 0, 2)
    settings = {"linear_before_reset": int(net.chance(0.85))} if op == "GRU" else {}
    for _ in range(net.pick(1, 2, 3)):
        weights = [net.weight(directions, gates * hidden, size) for size in (x.shape[-1], hidden)]
        y = net(
            op, x, *weights, net.weight(directions, 2 * gates * hidden), shape=(steps, directions, batch, hidden),
            work=steps * (batch * weights[0].count + (batch + 3) * weights[1].count), hidden_size=hidden,
            direction=("forward", "bidirectional")[directions - 1], **settings,
        )  # fmt: skip
        x = reshape(net, transpose(net, y, 0, 2, 1, 3), steps, batch, directions * hidden)
    net("LogSoftmax", linear(net, transpose(net, x, 1, 0, 2), net.size(8, 8000)))


def _dense(net: Builder) -> None:
    x = net.input(net.pick(1, net.size(2, 16), net.size(8, 4000)), net.size(8, 4096, net.pick(1, 8, 64)))
    for _ in range(net.pick(2, 4, 6)):
        x = linear(net, x, net.size(8, 4096, net.pick(1, 8, 64)), net.chance(0.8), net.pick("Relu", "Tanh", "Gelu", ""))


def _stock(net: Builder, model: onnx.ModelProto) -> None:
    """As ONNX Runtime's own quantizers would leave it, since users bring such files too."""
    if net.chance(0.5):
        int8.as_dynamic(model, ("Conv", "LSTM"))
    else:
        int8.as_static(model, ("MatMul", "Gemm", "GlobalAveragePool", "Softmax", "Reshape", "Transpose"))


_Write = Callable[[Builder], None]
_Quantize = Callable[[Builder, onnx.ModelProto], None]
# Each theme's first share of the time, what writes it, and what quantizes it.
THEMES: dict[str, tuple[float, tuple[_Write, ...], _Quantize | None]] = {
    "images": (0.27, (_images,), None),
    "sequences": (0.2, (_sequences,), None),
    "signals": (0.1, (_signals,), None),
    "recurrent": (0.1, (_recurrent,), None),
    "dense": (0.03, (_dense,), None),
    "assorted": (0.08, (assorted,), None),
    "images in int8": (0.1, (_images,), lambda _, model: int8.as_static(model)),
    "sequences in int8": (0.07, (_sequences, _sequences, _dense), lambda _, model: int8.as_dynamic(model)),
    "stock int8": (0.05, (_images, _sequences, _signals, _recurrent), _stock),
}
# The themes whose networks are also timed in modelport's kernels, by the name that they then have.
OWN_THEMES = {f"{name} in the kernels": name for name in ("images", "sequences", "signals", "recurrent", "dense")}


def random_network(theme: str, seed: int, work: float, noise_bytes: int) -> onnx.ModelProto:
    _, writers, quantize = THEMES[theme]
    for attempt in itertools.count():
        net = Builder(1000 * seed + attempt, work, noise_bytes)
        with contextlib.suppress(TooLarge):
            net.pick(*writers)(net)
        if net.model().graph.node:
            break
    if net.chance(_BALLAST_SHARE) and net.spare_weights > 1 << 20:
        # One pass over large weights empties the caches, as the rest of a large model would.
        depth, net.work = net.size(256, 4096, 8), math.inf
        with contextlib.suppress(TooLarge):
            linear(net, net.input(1, depth), net.size(1 << 20, 0.9 * net.spare_weights) // depth)
    model = net.model()
    if quantize:
        quantize(net, model)
    return model
