"""What the passes make of recurrent layers, of chains and of the layers around convolutions."""

import types

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from modelport.backends.onnx.kernels import mixed
from modelport.backends.onnx.rewrites import mends
from modelport.backends.onnx.sessions import open_call
from tests.backends.onnx.graphs import Graph, noise, snr_db
from tests.backends.onnx.kernels.random_networks import ACTIVATIONS, Apply
from tests.backends.onnx.kernels.test_patterns import exported, lowered


def with_kernels(result):
    call = open_call(result.path, 2, kernels=True)
    return lambda **inputs: call(inputs)


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize("cell", ["LSTM", "GRU", "GRU<linear_before_reset=1,"])
def test_a_recurrent_layer_keeps_its_lengths_and_states(tmp_path, cell, direction):
    is_lstm, count = cell == "LSTM", 1 + (direction == "bidirectional")
    width, state = 44 * (3 + is_lstm), f"float[{count},n,44]"
    operator = f'{cell}{"<" * ("<" not in cell)} hidden_size=44, direction="{direction}">'
    text = f"""(float[t,n,9] x, int32[n] l, {state} h) => (float[t,{count},n,44] y, {state} g{f", {state} c" * is_lstm})
        {{ y, g{", c" * is_lstm} = {operator}(x, w, r, b, l, h{", h" * is_lstm}) }}"""
    constants = {"w": noise(count, width, 9), "r": noise(count, width, 44, scale=0.1), "b": noise(count, 2 * width)}
    calls = [
        {"x": noise(6, len(lengths), 9), "l": np.int32(lengths), "h": noise(count, len(lengths), 44, seed=1)}
        for lengths in ([6], [6, 2, 0, 5], [3, 1] * 4)
    ]
    found, _ = lowered(Graph.parse(tmp_path, text, **constants), *calls)
    assert found["Lstm" if is_lstm else "Gru"] == found["Product"] == 1


@pytest.mark.parametrize("setting", ["clip=0.5", 'activations=["Sigmoid","Relu","Tanh"]', "input_forget=1"])
def test_an_unusual_lstm_is_left_to_the_runtime(tmp_path, setting):
    text = (
        f"(float[t,n,64] x) => (float[t,1,n,40] y) {{ p = MatMul(x, m) y = LSTM<hidden_size=40, {setting}>(p, w, r) }}"
    )
    constants = {"m": noise(64, 64) / 8, "w": noise(1, 160, 64) / 8, "r": noise(1, 160, 40) / 8}
    assert lowered(Graph.parse(tmp_path, text, **constants), {"x": noise(4, 2, 64)})[0]["LSTM"] == 1


def test_recurrent_layers_get_int8(tmp_path):
    torch.manual_seed(0)
    cells = Apply(lambda x, lstm, gru: gru(lstm(x)[0])[0], nn.LSTM(64, 64, bidirectional=True), nn.GRU(128, 96))
    graph, samples = (
        exported(tmp_path, cells, {"x": noise(9, 1, 64)}, (0,)),
        [{"x": noise(20, 1, 64, seed=n)} for n in range(8)],
    )
    result = graph.through(mixed, samples)
    assert "4 of 4 layers in int8" in result.built.note
    assert snr_db(graph, with_kernels(result), [{"x": noise(50, 1, 64, seed=99)}]) > 25


def test_a_layer_inside_a_loop_gets_int8(tmp_path):
    text = """(float[n,128] x) => (float[n,128] y) {
        y = Loop(turns, go, x) <body = step (int64 i, bool c, float[n,128] h) => (bool d, float[n,128] g) {
            d = Identity(c) p = MatMul(h, w) g = Tanh(p) }> }"""
    graph = Graph.parse(tmp_path, text, w=noise(128, 128) / 11, turns=np.int64(3), go=np.array(True))
    result = graph.through(mixed, [{"x": noise(30, 128, seed=seed)} for seed in range(8)])
    assert "1 of 1 layers in int8" in result.built.note
    assert snr_db(graph, with_kernels(result), [{"x": noise(90, 128, seed=99)}]) > 25


def test_the_layers_that_decide_a_size_stay_in_fp32(tmp_path):
    text = """(float[n,64] x) => (float[m,64] y) {
        d = MatMul(x, u) a = Abs(d) c = Ceil(a) s = ReduceSum<keepdims=0>(c) count = Cast<to=7>(s)
        r = Range(zero, count, one) i = Mod(r, two) g = Gather(x, i) y = MatMul(g, w) }"""
    numbers = {"zero": np.int64(0), "one": np.int64(1), "two": np.int64(2)}
    graph = Graph.parse(tmp_path, text, u=noise(64, 64) / 8, w=noise(64, 64, seed=1), **numbers)
    result = graph.through(mixed, [{"x": noise(4, 64, seed=seed)} for seed in range(8)])
    assert "1 of 1 layers in int8" in result.built.note and result.operators["DirectFp32"] == 1


def test_each_later_search_is_really_quieter(tmp_path):
    layers = " ".join(f"p{n} = MatMul(x{n}, w{n}) x{n + 1} = Relu(p{n})" for n in range(6))
    weights = {f"w{n}": noise(96, 96, seed=n) / 7 for n in range(6)}
    graph = Graph.parse(tmp_path, f"(float[n,96] x0) => (float[n,96] y) {{ {layers} y = Neg(p5) }}", **weights)
    samples, found = [{"x0": noise(200, 96, seed=seed)} for seed in range(9)], []
    for options in ({}, {"quieter_db": 5.0}, {"without_int8": True}):
        result = graph.through(mixed, samples[:8], options=options)
        found.append(snr_db(graph, with_kernels(result), samples[8:]))
    assert found[0] + 4 < found[1] < found[2] and "0 of 6 layers in int8" in result.built.note


@pytest.mark.parametrize("number", range(len(ACTIVATIONS)))
def test_an_activation_joins_the_convolution_before_it_however_it_is_spelt(tmp_path, number):
    network = nn.Sequential(nn.Conv2d(24, 24, 3), Apply(ACTIVATIONS[number]), nn.Conv2d(24, 24, 3, groups=24))
    network.append(Apply(ACTIVATIONS[number]))
    found, _ = lowered(
        exported(tmp_path, network, {"x": noise(1, 24, 9, 9)}, (2, 3)), {"x": noise(1, 24, 8, 11, scale=4)}
    )
    assert found == {"Transpose": 2, "Direct": 1, "ChainedDepthwise": 1}


class Decoder(nn.Module):
    """A group norm, squeeze-and-excite, resizing, splitting and concatenation."""

    def __init__(self):
        super().__init__()
        self.down, self.norm = nn.Conv2d(8, 64, 3, 2, 1), nn.GroupNorm(4, 64)
        self.gate, self.thin, self.last = nn.Conv2d(64, 64, 1), nn.Conv2d(64, 16, 1), nn.Conv2d(16, 8, 3, padding=1)

    def forward(self, x):
        y = functional.silu(self.norm(self.down(x)))
        y = self.thin(y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid())
        y = functional.interpolate(y, scale_factor=2.0, mode="bilinear")
        return self.last(torch.cat([y[:, 8:], x], 1))


@pytest.mark.parametrize("dynamo", [False, True])
def test_what_lies_between_convolutions_stays_channels_last(tmp_path, dynamo):
    graph = exported(tmp_path, Decoder(), {"x": noise(2, 8, 12, 16)}, (0,), dynamo)
    found, _ = lowered(graph, {"x": noise(3, 8, 12, 16, seed=1)})
    assert [found[name] for name in ("Direct", "Moments", "Means", "Resample", "Chain")] == [4, 1, 1, 1, 1], found
    assert found["Transpose"] <= 3 and not found["Sigmoid"] + found["InstanceNormalization"] + found["Slice"], found


@pytest.mark.parametrize("padding", ["SAME_UPPER", "SAME_LOWER", "VALID"])
def test_automatic_padding_is_followed(tmp_path, padding):
    text = f"""(float[1,20,9,10] x) => (float[1,20,h,w] y) {{ y = Conv<auto_pad="{padding}", strides=[2,1]>(x, k) }}"""
    found, _ = lowered(Graph.parse(tmp_path, text, k=noise(20, 20, 4, 4)), {"x": noise(1, 20, 9, 10)})
    assert found["Direct"] == 1


def test_a_product_in_groups_and_attention_with_relative_positions_are_found(tmp_path):
    text = """(float[n,4,t,32] x) => (float[n,t,4,40] y) {
        k = Transpose<perm=[0,1,3,2]>(x) u = Add(x, one) a = MatMul(u, k) v = Neg(x) b = MatMul(v, k)
        s = Add(a, b) d = Div(s, six) p = Softmax(d) m = MatMul(p, x) g = Transpose<perm=[0,2,1,3]>(m)
        y = Einsum<equation="btgi,gih->btgh">(g, w) }"""
    graph = Graph.parse(tmp_path, text, w=noise(4, 32, 40), one=1.0, six=6.0)
    found, _ = lowered(graph, {"x": noise(2, 4, 5, 32)})
    assert found["Attention"] == found["Convolution"] == 1 and not found["Einsum"] + found["Softmax"]


@pytest.mark.parametrize("operator", ["MaxPool", "AveragePool"])
def test_a_pooling_over_less_than_its_window_answers_as_the_runtime_does(tmp_path, operator):
    text = f"""(float[1,64,h,w] x) => (float[1,64,i,j] y) {{
        c = Conv(x, k) y = {operator}<kernel_shape=[3,2], strides=[3,2]>(c) }}"""
    graph = Graph.parse(tmp_path, text, k=noise(64, 64, 1, 1))
    lowered(graph, *({"x": noise(1, 64, *sizes)} for sizes in ((1, 9), (2, 1), (7, 4))))


def test_a_norm_that_was_centred_to_keep_a_faint_signal_still_becomes_a_kernel(tmp_path):
    torch.manual_seed(0)
    network, faint = (
        nn.Sequential(nn.Conv2d(24, 24, 3), nn.InstanceNorm2d(24, eps=1e-12)),
        noise(1, 24, 130, 130, scale=1e-4),
    )
    network[0].bias.data += 3
    plain = exported(tmp_path, network, {"x": faint}, ())
    centred = plain.through(types.SimpleNamespace(run=mends.exact_values, __name__="centred"))
    assert centred.built.note == "centred norms"
    assert np.abs(centred(x=faint)[0].mean((2, 3))).max() < 1e-4 < np.abs(plain(x=faint)[0].mean((2, 3))).max()
    found, _ = lowered(centred, {"x": noise(1, 24, 130, 130)})
    assert found["Moments"] == 1 and not found["Slice"]


@pytest.mark.parametrize("sizes", ["1,32,11,9", "n,32,h,w"])
@pytest.mark.parametrize(
    "settings",
    [
        'mode="cubic"',
        'mode="cubic", antialias=1',
        'mode="cubic", exclude_outside=1, coordinate_transformation_mode="align_corners"',
        'mode="linear", antialias=1',
        'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"',
        'mode="nearest", coordinate_transformation_mode="tf_half_pixel_for_nn"',
    ],
)
def test_resizing_that_the_kernels_lack_stays_right_between_convolutions(tmp_path, settings, sizes):
    text = f"""(float[{sizes}] x) => (float[a,32,b,c] y)
        {{ p = Conv(x, w) q = Relu(p) r = Resize<{settings}>(q, , scales) y = Conv(r, w) }}"""
    graph = Graph.parse(tmp_path, text, w=noise(32, 32, 3, 3) / 16, scales=np.float32([1, 1, 0.7, 2.3]))
    assert lowered(graph, {"x": noise(1, 32, 11, 9)})[0]["Resize"] == 1
