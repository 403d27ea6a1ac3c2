"""Seeded random nodes of every operator, and the means to run them in ONNX Runtime or in `host.cpp`."""

import dataclasses
import io
import os
import subprocess
from unittest import mock

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, clean
from modelport.backends.onnx.kernels.functions.define import define_functions
from modelport.backends.onnx.kernels.fused import RowNorm, new_layer
from modelport.backends.onnx.kernels.operators import (
    NO_MASK,
    NO_TERM,
    Activation,
    Arithmetic,
    Epilogue,
    NormKind,
    SlidingWindow,
)
from modelport.backends.onnx.kernels.packing import constant_operands, operator_of, pack, pack_winograd
from modelport.backends.onnx.quantize.noise import Smoothing
from modelport.runtime.engines.onnx.kernels import DOMAIN
from modelport.runtime.engines.onnx.runner import open_session
from modelport.runtime.engines.runner import KERNELS, Settings

# Of an output's largest value. Two paths add in another order, which can tip the rounding of an input by one step.
TOLERANCES = {"Bf16": 4e-3, "WinogradInt16": 4e-3, "Int16": 1e-3, "Int8": 1e-2, "Int8Blocks": 1e-2}
TOLERANCES |= {"Groups": 1e-3, "Fp16": 1e-3}
TOLERANCES = {
    "DirectInt8": 3e-2,
    "DirectInt8Blocks": 3e-2,
} | TOLERANCES  # Their functions do not round a window's input.
IN_FP32 = 2e-5


@dataclasses.dataclass(frozen=True)
class Node:
    operator: str
    inputs: list
    attributes: dict

    @property
    def outputs(self):
        if self.operator.startswith("Lstm"):
            return 3
        return 2 if any(word in self.operator for word in ("AndNorm", "CacheWrite", "Gru", "Moments")) else 1

    @property
    def is_finite(self):
        return all(np.isfinite(array).all() for array in self.inputs[: self.varying])

    @property
    def varying(self):
        return 6 if "Cache" in self.operator else 3 if "Attention" in self.operator else 1

    def __str__(self):
        return f"{self.operator} {[np.shape(array) for array in self.inputs]} {self.attributes}"


def one_of(rng, *options):
    return options[rng.integers(len(options))]


def size(rng, most):
    """Mostly small and odd, and at times near the edge of a vector or a tile."""
    return int(
        min(
            most,
            one_of(rng, rng.integers(1, 20), rng.integers(1, most + 1), 16 * rng.integers(1, 5) + rng.integers(-1, 2)),
        )
    )


def batch_size(rng):
    return one_of(rng, 0, 1, 1, 1, 2, 3, 5)


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def activations(rng, *shape):
    """One in five has a row of zeros, a NaN or an infinity."""
    array = normal(rng, *shape) * np.float32(one_of(rng, 1, 1, 0.01, 30))
    if array.size and rng.random() < 0.2:
        place = tuple(rng.integers(shape))
        special = one_of(rng, 0, np.nan, np.inf, -np.inf)
        array[place if special else place[:-1]] = special
    return array


def mask_for(rng, batch, length):
    mask = (np.arange(length) < rng.integers(0, length + 1, (batch, 1))) & (rng.random((batch, length)) < 0.9)
    return one_of(rng, NO_MASK, mask.astype(np.int64))


def any_epilogue(rng):
    activation = one_of(
        rng, (Activation.NONE,), (Activation.GELU,), (Activation.SWISH, 1.0, 0.0), (Activation.SWISH, 1.6, 0.07)
    )
    low, high = one_of(rng, (-np.inf, np.inf), (-np.inf, np.inf), (0.0, np.inf), (0.0, 60.0))
    return Epilogue(*activation, low=low, high=high)


def layer_node(rng, layer, source, shape, mask=NO_MASK, gives_norm=False, is_winograd=False):
    arithmetic = one_of(rng, *(each for each in Arithmetic if not (layer.window and each.group_bits)))
    gains = Smoothing(np.exp(normal(rng, layer.inputs) / 2), normal(rng, layer.inputs) * np.float32(1e-3))
    layer = dataclasses.replace(layer, epilogue=any_epilogue(rng))
    packed = pack(layer, arithmetic, one_of(rng, None, gains))
    packed = pack_winograd(layer) if is_winograd else packed
    residual = one_of(rng, NO_TERM, normal(rng, *shape), normal(rng, 1, *shape[1:]) if shape[1:] else NO_TERM)
    constants = constant_operands(layer, packed)
    operator, attributes = operator_of(layer, packed, gives_norm)
    return Node(operator, [source, *constants[:3], residual, mask, *constants[3:]], attributes)


def weights(rng, inputs, columns):
    return normal(rng, inputs, columns) / np.float32(inputs**0.5), normal(rng, columns)


def product(rng):
    inputs, outputs, gated = size(rng, one_of(rng, 90, 90, 900)), size(rng, 150), rng.random() < 0.25
    leading = one_of(rng, (), (size(rng, 700),), *[(batch_size(rng), size(rng, 40))] * 3, (2, 1, 3))
    layer = dataclasses.replace(new_layer(*weights(rng, inputs, outputs * (1 + gated))), is_gated=gated)
    if kind := one_of(rng, *NormKind):
        layer = dataclasses.replace(layer, norm=RowNorm(kind, 1e-5, normal(rng, inputs), normal(rng, inputs)))
    mask = mask_for(rng, *leading) if len(leading) == 2 else NO_MASK
    source = activations(rng, *leading, inputs)
    return layer_node(rng, layer, source, (*leading, outputs), mask, bool(kind) and rng.random() < 0.5)


def sliding(rng, channels):
    """A window, an input for it, and the result's sizes but for its channels."""
    taps, strides, dilations = ([int(each) for each in rng.integers(1, most, 2)] for most in (5, 4, 3))
    pads, is_sequence = [int(each) for each in rng.integers(0, np.tile(taps, 2))], rng.random() < 0.4
    if is_sequence:
        taps[0], pads[0], pads[2] = 1, 0, 0
    reach = [dilation * (count - 1) + 1 for count, dilation in zip(taps, dilations, strict=True)]
    sizes = [max(1, reach[axis] - pads[axis] - pads[axis + 2] + int(rng.integers(0, 24))) for axis in (0, 1)]
    counts = [(sizes[axis] + pads[axis] + pads[axis + 2] - reach[axis]) // strides[axis] + 1 for axis in (0, 1)]
    source = activations(rng, batch_size(rng), *sizes[is_sequence:], channels)
    return SlidingWindow(taps, strides, dilations, pads), source, (len(source), *counts[is_sequence:])


def convolution(rng):
    groups, width, outputs = one_of(rng, 1, 1, 2, 3), size(rng, 24), size(rng, 70)
    window, source, leading = sliding(rng, groups * width)
    layer = new_layer(*weights(rng, int(np.prod(window.taps)) * width, groups * outputs), window, groups)
    return layer_node(rng, layer, source, (*leading, groups * outputs))


def winograd(rng):
    channels, outputs, pads = size(rng, 70), size(rng, 90), [int(each) for each in rng.integers(0, 3, 4)]
    source = activations(rng, batch_size(rng), 2 + size(rng, 36), 2 + size(rng, 36), channels)
    counts = [source.shape[1 + axis] + pads[axis] + pads[axis + 2] - 2 for axis in (0, 1)]
    layer = new_layer(*weights(rng, 9 * channels, outputs), SlidingWindow([3, 3], [1, 1], [1, 1], pads))
    return layer_node(rng, layer, source, (len(source), *counts, outputs), is_winograd=True)


def depthwise(rng):
    window, source, _ = sliding(rng, size(rng, 70))
    operands = [source, *weights(rng, int(np.prod(window.taps)), source.shape[-1])]
    return Node("Depthwise", operands, vars(window) | any_epilogue(rng).attributes)


def pooling(rng):
    window, source, _ = sliding(rng, size(rng, 70))
    return Node("Pooling", [source], vars(window))


def attention(rng):
    batch, key_heads, group = batch_size(rng), one_of(rng, 1, 2, 5), one_of(rng, 1, 1, 3)
    queries, keys, width, value_width = size(rng, 130), size(rng, one_of(rng, 60, 420)), size(rng, 70), size(rng, 70)
    offsets = [int(each) for each in rng.integers(0, 4, 3)]
    shapes = ((queries, key_heads * group * width), (keys, key_heads * width), (keys, key_heads * value_width))
    operands = [
        activations(rng, batch, rows, at + channels + 1) for at, (rows, channels) in zip(offsets, shapes, strict=True)
    ]
    hidden = np.float32(one_of(rng, -np.inf, np.finfo(np.float32).min))
    padding = np.where(np.arange(keys) < rng.integers(0, keys + 1, (batch, 1, 1, 1)), np.float32(0), hidden)
    causal = np.where(np.tri(queries, keys, int(rng.integers(-2, 3)), bool), np.float32(0), hidden)[None, None]
    by_position = normal(rng, 1, key_heads * group, queries, keys)
    bias = one_of(rng, NO_TERM, padding, causal, by_position, np.minimum(padding, causal) + by_position)
    spread = [
        float(np.median(np.abs(each))) + 1e-3 if np.isfinite(each).all() and each.size else 30 for each in operands
    ]
    attributes = {"heads": key_heads * group, "key_heads": key_heads, "size": width, "value_size": value_width}
    attributes |= {"offsets": offsets, "scale": width**-0.5 / spread[0] / spread[1], "guarded": int(rng.integers(2))}
    return Node(
        one_of(rng, "AttentionFp32", "AttentionInt16"), [*operands, bias, mask_for(rng, batch, queries)], attributes
    )


def cache_parts(rng, count):
    """The name's ending, the two caches, and cosines and sines for `count` positions."""
    batch, heads, width, capacity = (
        batch_size(rng),
        one_of(rng, 1, 2, 3),
        one_of(rng, 16, 64, size(rng, 70)),
        count + size(rng, one_of(rng, 60, 700)),
    )
    ending, dtype = one_of(rng, ("Fp32", np.float32), ("Fp16", np.float16))
    caches = [
        normal(rng, batch, heads, capacity, each).astype(dtype) for each in (width, one_of(rng, width, size(rng, 90)))
    ]
    turned = one_of(rng, 0, width // 2, width // 4) * 2
    angles = normal(rng, *((one_of(rng, 1, batch), count, turned) if turned else (1, 1, 0)))
    return ending, caches, [np.cos(angles), np.sin(angles)]


def cache_write(rng):
    count, offsets = size(rng, 40), [int(each) for each in rng.integers(0, 4, 2)]
    ending, caches, angles = cache_parts(rng, count)
    batch, heads, capacity, _ = caches[0].shape
    new = [
        activations(rng, batch, count, at + heads * cache.shape[3]) for at, cache in zip(offsets, caches, strict=True)
    ]
    return Node(
        f"CacheWrite{ending}", [*new, *angles, *caches, rng.integers(0, capacity - count + 1, 1)], {"offsets": offsets}
    )


def cache_attention(rng):
    count = one_of(rng, 1, 1, 3, size(rng, 60))
    ending, caches, angles = cache_parts(rng, count)
    batch, key_heads, capacity, width = caches[0].shape
    heads, keys = key_heads * one_of(rng, 1, 2, 3, 7), int(rng.integers(1, capacity + 1))
    hidden = np.float32(one_of(rng, -np.inf, np.finfo(np.float32).min))
    padding = np.where(np.arange(keys) >= rng.integers(0, keys + 1, (batch, 1, 1, 1)), np.float32(0), hidden)
    causal = np.where(np.tri(count, keys, keys - count, bool), np.float32(0), hidden)[None, None]
    bias = one_of(rng, NO_TERM, padding, causal, np.minimum(padding, causal) + normal(rng, 1, heads, count, keys))
    attributes = {"heads": heads, "offsets": [2], "scale": width**-0.5, "guarded": int(rng.integers(2))}
    operands = [normal(rng, batch, count, 3 + heads * width), *angles, *caches, np.array([keys]), bias]
    return Node(f"CacheAttention{ending}", operands, attributes)


def spectrum(rng):
    length = one_of(rng, 2, 3, 31, 49, 62, 64, 75, 77, 400, 480, 500, 510, 512, 6 * size(rng, 31))
    hop, bins = size(rng, 200), one_of(rng, length // 2 + 1, length, size(rng, length))
    signal = activations(rng, batch_size(rng), length + int(rng.integers(0, 40 * hop)))
    attributes = {"length": length, "hop": hop, "bins": bins, "power": int(rng.integers(2))}
    return Node("Spectrum", [signal, normal(rng, length)], attributes)


def clear_padding(rng):
    batch, length = batch_size(rng), size(rng, 40)
    mask = (np.arange(length) < rng.integers(0, length + 1, (batch, 1))).astype(np.int64)
    return Node("ClearPadding", [normal(rng, batch, length, *one_of(rng, (), (3,), (2, 70))), mask], {})


def in_runtime(node, path, static=False, opset=18, threads=2):
    """`path` is None for the operator's function. The floats that vary are the graph's inputs."""
    feeds = {
        f"x{n}": array
        for n, array in enumerate(node.inputs)
        if n == 0 or (n > 2 and "Int" not in node.operator and np.ndim(array) > 2)
    }
    inputs = {
        name: ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape if static else [None] * array.ndim)
        for name, array in feeds.items()
    }
    end = ir.node("Identity", [inputs["x0"]])
    graph = ir.Graph(list(inputs.values()), [], nodes=[end], opset_imports={"": opset}, name="node")
    operands = [inputs.get(f"x{number}", array) for number, array in enumerate(node.inputs)]
    graph.outputs.extend(Writer(end).several(node.outputs, f"{DOMAIN}.{node.operator}", *operands, **node.attributes))
    for output in graph.outputs:
        output.dtype = ir.DataType.FLOAT16 if node.operator == "CacheWriteFp16" else ir.DataType.FLOAT
    model = ir.Model(graph, ir_version=10)
    clean(model)
    define_functions(model)
    with mock.patch.dict(os.environ, MODELPORT_KERNELS=path or "off"):
        session = open_session(
            ir.to_proto(model).SerializeToString(),
            Settings(threads, options={KERNELS: bool(path)}),
            {"session.intra_op.allow_spinning": "0"},
        )
    return session.run(None, feeds)


def assert_agrees(node, outputs, expected):
    share = next((share for ending, share in TOLERANCES.items() if node.operator.endswith(ending)), IN_FP32)
    for got, want in zip(outputs, expected, strict=True):
        assert got.shape == want.shape, str(node)
        is_finite = np.isfinite(want)
        assert np.array_equal(np.isfinite(got), is_finite), str(node)
        allowed = share * np.abs(want[is_finite]).max(initial=0)
        np.testing.assert_allclose(got[is_finite], want[is_finite], rtol=0, atol=allowed, err_msg=str(node))


def in_host(command, nodes, path, callers=1, threads=2):
    """For each node, its outputs or why it was refused."""

    def sequence(data, item=1):
        return np.int64(len(data) // item).tobytes() + data

    def value(array):
        array = np.asarray(array, np.float32 if np.asarray(array).dtype == float else None)
        kind = np.int64(ir.DataType.from_numpy(array.dtype)).tobytes()
        return kind + sequence(np.array(array.shape, np.int64).tobytes(), 8) + sequence(array.tobytes())

    parts = [np.int64(len(nodes)).tobytes()]
    for node in nodes:
        parts += [sequence(node.operator.encode()), np.int64(len(node.attributes)).tobytes()]
        parts += [sequence(name.encode()) + value(setting) for name, setting in node.attributes.items()]
        parts += [np.int64(len(node.inputs)).tobytes(), *map(value, node.inputs)]
    # Fresh memory is all NaN, so a result that depends on it shows.
    env = {
        "MODELPORT_KERNELS": path,
        "ASAN_OPTIONS": "malloc_fill_byte=255:max_malloc_fill_size=99999999:detect_leaks=0",
    }
    done = subprocess.run(
        [*command, str(callers), str(threads)], input=b"".join(parts), capture_output=True, env=os.environ | env
    )
    assert done.returncode == 0, done.stderr.decode()[:4000]
    stream = io.BytesIO(done.stdout)

    def read(item=1):
        return stream.read(item * int.from_bytes(stream.read(8), "little"))

    def output(node):
        shape = np.frombuffer(read(8), np.int64)
        return np.frombuffer(read(), np.float16 if node.operator == "CacheWriteFp16" else np.float32).reshape(shape)

    return [read().decode() or [output(node) for _ in range(node.outputs)] for node in nodes]
