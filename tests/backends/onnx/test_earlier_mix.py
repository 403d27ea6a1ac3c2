"""Every quantizer records its mix, repeats one, repairs from one, and decides alike on a machine of any speed."""

import itertools
import time

import numpy as np
import pytest

from modelport.backends.onnx.kernels import mixed
from modelport.backends.onnx.quantize import int8_dynamic, int8_static, int8_symmetric
from modelport.build.quantize.earlier import REPAIR, REPEAT, as_option, bits_of
from modelport.runtime.bundle.build_record import LayerRecord
from modelport.runtime.core.gate import Gate
from tests.backends.onnx.graphs import Graph, noise
from tests.backends.onnx.test_quantizers import convolutional, images, perceptron, tokens


def wide_convolutions(folder):
    text = """(float[b, 3, 12, 12] x) => (float[b, 64, 8, 8] y) {
        c = Conv(x, w1)  r = Relu(c)  d = Conv(r, w2)  t = Relu(d)  y = Conv(t, w3)
    }"""
    return Graph.parse(folder, text, w1=noise(64, 3, 3, 3), w2=noise(64, 64, 3, 3) / 24, w3=noise(64, 64, 1, 1))


CASES = {
    "kernels on products": (mixed, perceptron, tokens),
    "kernels on convolutions": (mixed, wide_convolutions, images),
    "dynamic": (int8_dynamic, perceptron, tokens),
    "static": (int8_static, convolutional, images),
    "symmetric": (int8_symmetric, convolutional, images),
}


@pytest.fixture(params=CASES)
def quantize(request, tmp_path):
    step, graph, samples = CASES[request.param]
    source = graph(tmp_path)
    return lambda **fields: source.through(step, samples(8), **fields)


def bits(result):
    return np.array([bits_of(layer.precision) for layer in result.built.layers])


def with_one_in_float(layers):
    return [LayerRecord(layers[0].name, "fp32"), *layers[1:]]


def test_a_mix_is_repeated_whatever_the_search_would_choose(quantize):
    earlier = with_one_in_float(quantize().built.layers)
    repeated = quantize(options={REPEAT: as_option(earlier)}, gate=Gate(min_snr=90))
    assert list(repeated.built.layers) == earlier and "as before" in repeated.built.note


def test_a_repair_only_widens_layers(quantize):
    first = quantize()
    earlier = with_one_in_float(first.built.layers)
    repaired = quantize(options={REPAIR: as_option(earlier), "quieter_db": 1.0})
    assert bits(repaired)[0] == 32 and (bits(repaired) >= bits(first)).all()


def test_a_mix_of_another_number_of_layers_is_searched_anew(quantize):
    first = quantize()
    other = quantize(options={REPEAT: as_option(with_one_in_float(first.built.layers) * 2)})
    assert other.built == first.built


def test_the_file_is_the_same_when_the_clock_races(quantize, monkeypatch):
    fields = {"gate": Gate(min_snr=42), "calls": 150}
    idle = quantize(**fields).path.read_bytes()
    for name in ("monotonic", "perf_counter"):
        monkeypatch.setattr(time, name, itertools.count(0, 1000).__next__)
    assert quantize(**fields).path.read_bytes() == idle
