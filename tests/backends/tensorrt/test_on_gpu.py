"""Real runs on an NVIDIA GPU. Each test is skipped where its library or the GPU is missing."""

import json
import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import modelport
from modelport.build.core.table import Format, lacking_for_gpu, records
from modelport.runtime.system.gpu import this_gpu
from tests.backends.onnx.graphs import Graph, assert_close, noise

pytestmark = pytest.mark.skipif(not this_gpu().name, reason=f"needs {this_gpu().missing}")
needs_tensorrt = pytest.mark.skipif(bool(lacking_for_gpu(records(Format)["trt"])), reason="needs TensorRT")
needs_provider = pytest.mark.skipif(
    "CUDAExecutionProvider" not in onnxruntime.get_available_providers(), reason="needs onnxruntime-gpu"
)
TF_TRT_PYTHON = os.environ.get("MODELPORT_TEST_TF_TRT_PYTHON")

NETWORK = """(float[batch, 16, n] x) => (float[batch, 64, n] y) {
    c = Conv<pads = [1, 1]>(x, k)  r = Relu(c)  y = Conv(r, p) }"""
SAMPLES = [{"x": noise(2, 16, 20 + seed, seed=seed)} for seed in range(24)]


def network(folder):
    return Graph.parse(folder, NETWORK, k=noise(64, 16, 3), p=noise(64, 64, 1))


@pytest.fixture(scope="module")
def plans(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans é")
    graph, options = network(folder), {"precision": "fp32,tf32,fp16,int8", "max_batch_size": 4, "workspace": 1 << 28}
    return graph, folder / "out", modelport.export(graph.path, SAMPLES, folder / "out", to="trt", **options)


@needs_tensorrt
@pytest.mark.parametrize(("precision", "least_db"), [("fp32", 100), ("tf32", 50), ("fp16", 45), ("int8", 20)])
def test_a_plan_is_right_across_its_profile(plans, precision, least_db):
    graph, path, report = plans
    assert {each.name: each.status for each in report.candidates}[f"trt-{precision}"] == "verified"
    model = modelport.load(path, f"trt-{precision}")
    for shape in [(1, 16, 3), (4, 16, 43), (3, 16, 21)]:
        wanted = graph(x=noise(*shape))[0]
        error = model(x=noise(*shape))["y"] - wanted
        assert np.square(error).sum() <= np.square(wanted).sum() * 10 ** (-least_db / 10)


@needs_tensorrt
def test_a_plan_refuses_what_lies_outside_its_profile_and_the_report_says_so(plans):
    model = modelport.load(plans[1])
    for shape, said in [((5, 16, 20), "--max-batch-size"), ((1, 16, 44), "--dynamic x:2")]:
        with pytest.raises(modelport.InputError, match=f'input "x".*{said}'):
            model(x=noise(*shape))
    assert any("takes only batch 1..4" in warning for warning in plans[2].warnings)


@needs_tensorrt
def test_a_plan_serves_several_threads_and_does_not_reuse_its_outputs(plans):
    model = modelport.load(plans[1])
    with ThreadPoolExecutor(4) as pool:
        for inputs, got in zip(SAMPLES, list(pool.map(lambda inputs: model(**inputs), SAMPLES)), strict=True):
            assert_close(got["y"], plans[0](**inputs)[0])


@needs_tensorrt
def test_an_output_whose_size_depends_on_the_data_may_grow_or_be_empty(tmp_path):
    graph = Graph.parse(tmp_path, "(float[n] x) => (int64[1, m] y) { r = Relu(x)  y = NonZero(r) }")
    modelport.export(graph.path, [{"x": noise(size)} for size in (8, 64)], tmp_path / "out", to="trt")
    model = modelport.load(tmp_path / "out")
    for x in (noise(8), -np.ones(9, np.float32), np.ones(64, np.float32)):
        np.testing.assert_array_equal(model(x=x)["y"], np.nonzero(x > 0))


@needs_tensorrt
def test_an_input_whose_value_decides_a_shape_is_served_within_its_range(tmp_path):
    graph = Graph.parse(tmp_path, "(float[32] x, int64[1] end) => (float[m] y) { y = Slice(x, start, end) }", start=[0])
    modelport.export(graph.path, [{"x": noise(32), "end": np.array([n])} for n in (2, 9)], tmp_path / "out", to="trt")
    model = modelport.load(tmp_path / "out")
    np.testing.assert_array_equal(model(x=noise(32), end=[5])["y"], noise(32)[:5])
    with pytest.raises(modelport.InputError, match='input "end"'):
        model(x=noise(32), end=[2**40])


@needs_provider
def test_optimize_verifies_the_cuda_provider_at_the_exact_gate(tmp_path):
    report = modelport.optimize(network(tmp_path).path, SAMPLES, tmp_path / "out", to="onnx", exact=True, budget=60)
    candidate = next(each for each in report.candidates if each.name == "onnx-fp32-cuda")
    assert candidate.status == "verified" and candidate.snr_db > 100 and candidate.latency_ms


@pytest.mark.skipif(
    not TF_TRT_PYTHON, reason="set MODELPORT_TEST_TF_TRT_PYTHON to the Python of `modelport env tf-trt`"
)
def test_tf_trt_builds_engines_and_is_verified(tmp_path):
    source = """
        import numpy as np, tensorflow as tf
        def get_model():
            tf.keras.utils.set_random_seed(0)
            layers = [tf.keras.layers.Dense(64, activation="relu") for _ in range(3)]
            return tf.keras.Sequential([tf.keras.Input((32,)), *layers])
        def get_samples():
            return list(np.random.default_rng(0).standard_normal((40, 4, 32), np.float32))
    """
    (tmp_path / "model.py").write_text(textwrap.dedent(source))
    flags = ["--to", "tf-trt", "--precision", "fp32,fp16", "--max-batch-size", "8", "--python", TF_TRT_PYTHON, "--json"]
    command = [sys.executable, "-m", "modelport", "export", tmp_path / "model.py", "-o", tmp_path / "out", *flags]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    assert [each["status"] for each in report["candidates"]] == ["verified", "verified"]
    assert list((tmp_path / "out/tf-trt-fp32").rglob("trt-serialized-engine.*"))
