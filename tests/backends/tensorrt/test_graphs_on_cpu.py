"""The graphs that a GPU is given, run on the CPU."""

import dataclasses
import re

from modelport.backends.onnx.quantize import int8_symmetric
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.onnx.runner import open_artifact
from modelport.runtime.engines.runner import Settings
from tests.backends.onnx.graphs import Graph, noise, snr_db

TEXT = """(float[n, 3, 8, 8] x) => (float[n, 16] y) {
    c = Conv(x, k)  r = Relu(c)  f = Flatten(r)  m = MatMul(f, w)  y = Gemm<transB = 1>(m, g) }"""
SAMPLES = [{"x": noise(4, 3, 8, 8, seed=seed)} for seed in range(20)]


def quantized(folder, gate):
    graph = Graph.parse(folder, TEXT, k=noise(8, 3, 3, 3), w=noise(288, 32), g=noise(16, 32))
    result = graph.through(int8_symmetric, SAMPLES[:16], gate=gate)
    run = open_artifact(result.path, Signature(()), Settings(1, options={"literal": True}))
    searched = float(re.search(r"([\d.]+) dB in the search", result.built.note)[1])
    return result.operators["QuantizeLinear"], searched, snr_db(graph, lambda **inputs: run(inputs), SAMPLES[16:])


def test_symmetric_int8_passes_the_gate_and_backs_off_under_a_stricter_one(tmp_path):
    pairs, searched, snr = quantized(tmp_path, Gate())
    assert pairs == 6 and 25 < snr < 60
    (tmp_path / "strict").mkdir()
    fewer, _, better = quantized(tmp_path / "strict", dataclasses.replace(Gate(), min_snr=searched + 3))
    assert 0 < fewer < pairs and better > snr + 3
