import numpy as np
import pytest
from onnxruntime import InferenceSession
from onnxruntime.quantization import QuantType, quantize_dynamic

from modelport.backends.onnx.quantize import fp16, int8_blockwise, int8_dynamic, int8_static, int8_stock
from modelport.backends.onnx.rewrites import fuse
from modelport.build.core.fidelity import Meaning
from modelport.build.quantize.cases import Quota
from modelport.build.quantize.forecast import predict
from modelport.build.quantize.mix import Choice, cheapest_mix
from modelport.build.quantize.rounding import round_weights
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.system.cpu import this_cpu
from tests.backends.onnx.graphs import Graph, noise, snr_db

WIDTH = 256


def perceptron(folder):
    text = f"""(float[b, t, {WIDTH}] x) => (float[b, t, {WIDTH}] y) {{
        a = MatMul(x, w1)  g = MatMul(x, w2)  s = Add(a, bias)  h = Add(s, g)  t = Tanh(h)  y = MatMul(t, w3)
    }}"""
    weights = {f"w{number}": noise(WIDTH, WIDTH, seed=number, scale=0.03) for number in (1, 2, 3)}
    weights["w1"][:3] /= 300
    weights["w2"][:3] /= 300
    return Graph.parse(folder, text, bias=noise(WIDTH, scale=0.1), **weights)


def tokens(count, loudness=1.0, seed=0):
    """The first three channels are `loudness` times the others."""
    gain = np.where(np.arange(WIDTH) < 3, loudness, 1).astype(np.float32)
    return [{"x": noise(1, 200, WIDTH, seed=seed + number) * gain} for number in range(count)]


def convolutional(folder):
    text = """(float[b, 3, 12, 12] x) => (float[b, 16, 12, 12] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w1, bias)  r = Relu(c)  d = Conv<pads=[1, 1, 1, 1]>(r, w2, bias)  s = Add(d, r)
        t = Relu(s)  y = Conv(t, w3, bias)
    }"""
    weights = {"w1": noise(16, 3, 3, 3), "w2": noise(16, 16, 3, 3, scale=0.05), "w3": noise(16, 16, 1, 1)}
    weights["w1"][:, 0] /= 100
    return Graph.parse(folder, text, bias=noise(16, scale=0.1), **weights)


def images(count, loudness=1.0, seed=0):
    gain = np.array([loudness, 1, 1], np.float32)[:, None, None]
    return [{"x": noise(1, 3, 12, 12, seed=seed + number) * gain} for number in range(count)]


@pytest.mark.parametrize("compensated", [False, True])
def test_no_pair_of_weights_can_overflow_sixteen_bits(compensated):
    sample = noise(500, 8) @ noise(8, 130) if compensated else None
    values, _ = round_weights(np.abs(noise(130, 40)), saturates=True, sample=sample)
    assert np.abs(values[::2].astype(int) + values[1::2]).max() * 255 <= 2**15 - 1
    assert values.max() > 64


def test_largest_inputs_do_not_saturate_the_runtimes_kernel(tmp_path):
    text = "(float[t, 130] x) => (float[t, 64] y) { y = MatMul(x, w) }"
    source = Graph.parse(tmp_path, text, w=np.abs(noise(130, 64)))
    samples = [{"x": np.ones((rows, 130), np.float32)} for rows in (1, 2, 9)]
    assert snr_db(source, source.through(int8_dynamic), samples) > 50


def test_compensation_lowers_the_error_on_correlated_inputs():
    weight, mixing = noise(128, 32), noise(16, 128)
    sample, unseen = (noise(1000, 16, seed=seed) @ mixing for seed in (1, 2))
    plain, compensated = (np.multiply(*round_weights(weight, False, rows)) - weight for rows in (None, sample))
    assert np.square(unseen @ compensated).mean() < 0.5 * np.square(unseen @ plain).mean()


def test_without_samples_every_large_product_is_quantized(tmp_path):
    source = perceptron(tmp_path)
    result = source.through(int8_dynamic)
    assert result.operators["MatMulIntegerToFloat"] == 3
    assert snr_db(source, result, tokens(2)) > 30


@pytest.mark.parametrize("fields", [{}, {"search": ()}])
def test_smoothing_rescues_a_layer_with_outlier_channels(tmp_path, fields):
    source, unseen = perceptron(tmp_path), tokens(2, 300, seed=50)
    assert snr_db(source, source.through(int8_dynamic), unseen) < 15
    result = source.through(int8_dynamic, tokens(8, 300), **fields)
    assert result.operators["MatMulIntegerToFloat"] == 3
    assert snr_db(source, result, unseen) > 25


def test_stricter_gate_is_met_by_a_slower_mix(tmp_path):
    source, unseen = perceptron(tmp_path), tokens(2, seed=50)
    stricter = snr_db(source, source.through(int8_dynamic, tokens(8)), unseen) + 1.5
    result = source.through(int8_dynamic, tokens(8), gate=Gate(min_snr=stricter))
    assert "MatMulIntegerToFloat" in result.operators
    assert snr_db(source, result, unseen) > stricter


def close_calls(folder, calls, rows, error):
    """The forecast for two classes that lead by 1 in turn, where `error` is added to the first one's score."""
    source = Graph.parse(folder, "(float[b, 2] x) => (float[b, 2] logits) { logits = Identity(x) }")
    samples = [{"x": np.tile(np.float32([100 - number % 2, 99 + number % 2]), (rows, 1))} for number in range(calls)]
    job = source.job("unused", samples, gate=Gate(min_snr=0), meanings={"logits": Meaning(("class",), 1, True)})
    return predict(lambda inputs: [inputs["x"] + np.float32([error, 0])], job, Quota(job.calls))


def test_verdict_on_few_labels_is_doubtful(tmp_path):
    for rows, doubtful in ((1, True), (10, False)):
        forecast = close_calls(tmp_path, 64, rows, 0.3)
        assert (forecast.passes, forecast.doubtful) == (True, doubtful)


def test_best_mix_is_written_even_if_none_passes(tmp_path):
    result = perceptron(tmp_path).through(int8_dynamic, tokens(4), gate=Gate(min_snr=150))
    assert "MatMulIntegerToFloat" in result.operators
    assert not list(tmp_path.glob(".trial-*"))


def test_convolution_is_quantized_once_it_is_a_product(tmp_path):
    text = "(float[b, 128, t] x) => (float[b, 256, u] y) { y = Conv<strides=[2], pads=[1, 1]>(x, w) }"
    source = Graph.parse(tmp_path, text, w=noise(256, 128, 3))
    samples = [{"x": noise(1, 128, 300, seed=seed) + 20 * noise(128, 1)} for seed in range(6)]
    result = source.through(fuse).through(int8_dynamic, samples[:4])
    assert "MatMulIntegerToFloat" in result.operators
    assert snr_db(source, result, samples[4:]) > 30


def test_the_harmful_layer_alone_is_kept_in_float():
    options = [[Choice("int8", 1.0, 1.0), Choice(None, 2.0)]] * 3
    mix = cheapest_mix(options, gains=np.array([[1.0], [50.0], [2.0]]), allowed=5.0)
    assert [choice.how for choice in mix] == ["int8", None, "int8"]


def test_error_that_could_flip_a_label_fails_the_search_at_any_snr(tmp_path):
    assert not close_calls(tmp_path, 2, 1, 0.42).passes  # Few need more margin.
    assert close_calls(tmp_path, 64, 1, 0.42).passes
    assert not close_calls(tmp_path, 64, 1, 0.8).passes


@pytest.mark.parametrize("step", [int8_dynamic, int8_blockwise, int8_static, fp16])
def test_graph_without_weights_is_declined(tmp_path, step):
    source = Graph.parse(tmp_path, "(float[n] x) => (float[n] y) { y = Relu(x) }")
    assert source.through(step, [{"x": noise(4)}] * 2).built.declined


def test_blockwise_handles_a_ragged_last_block_and_tables(tmp_path):
    text = "(int64[n] ids) => (float[n, 64] y) { e = Gather(table, ids)  y = Gemm<transB=1>(e, w, bias) }"
    source = Graph.parse(tmp_path, text, table=noise(500, 200), w=noise(64, 200), bias=noise(64))
    result = source.through(int8_blockwise, options={"embeddings": True})
    assert result.operators["MatMulNBits"] == 1
    assert result.path.stat().st_size < 0.3 * source.path.stat().st_size
    assert snr_db(source, result, [{"ids": np.arange(50)}]) > 35


@pytest.mark.parametrize("method", ["minmax", "percentile", "entropy"])
def test_each_calibration_quantizes_every_convolution(tmp_path, method):
    source = convolutional(tmp_path)
    result = source.through(int8_static, images(16), [method])
    assert result.built.note.startswith("3 of 3")
    assert snr_db(source, result, images(4, seed=50)) > 25


def test_sensitive_convolution_is_kept_in_float(tmp_path):
    source = convolutional(tmp_path)
    result = source.through(int8_static, images(16, 100))
    assert result.built.note.startswith("2 of 3")
    assert snr_db(source, result, images(4, 100, seed=50)) > 20


def test_calibrated_int8_needs_samples_and_a_known_method(tmp_path):
    assert convolutional(tmp_path).through(int8_static).built.declined
    with pytest.raises(InputError, match="minmax, percentile, entropy"):
        convolutional(tmp_path).through(int8_static, (), ["median"])


def test_fp16_halves_the_file_and_keeps_the_interface(tmp_path):
    source = perceptron(tmp_path)
    result = source.through(fp16)
    assert result.path.stat().st_size < 0.55 * source.path.stat().st_size
    assert result(**tokens(1)[0])[0].dtype == np.float32
    assert snr_db(source, result, tokens(2)) > 55


def test_fp16_leaves_weights_beyond_its_range_alone(tmp_path):
    text = "(float[b, 4] x) => (float[b, 4] y) { h = MatMul(x, small)  y = MatMul(h, large) }"
    source = Graph.parse(tmp_path, text, small=noise(4, 4), large=noise(4, 4, scale=1e6))
    assert snr_db(source, source.through(fp16), [{"x": noise(3, 4)}]) > 55


@pytest.mark.parametrize(
    ("loudness", "options", "note"), [(1, {}, "3 of 3"), (100, {}, "2 of 3"), (1, {"weights_only": True}, "weights")]
)
def test_nncf_quantizes_what_the_gate_allows(tmp_path, loudness, options, note):
    openvino = pytest.importorskip("openvino")
    int8 = pytest.importorskip("modelport.backends.openvino.int8")
    source = convolutional(tmp_path)
    openvino.save_model(openvino.convert_model(source.path), tmp_path / "float.xml", compress_to_fp16=False)
    job = source.job("int8.xml", images(16, loudness), parent=tmp_path / "float.xml", options=options)
    assert int8.run(job).note.startswith(note)
    compiled = openvino.compile_model(job.target, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert snr_db(source, lambda x: compiled(x).to_tuple(), images(4, loudness, seed=50)) > 20


def test_openvinos_draft_runs_every_product_in_int8_without_samples(tmp_path):
    openvino = pytest.importorskip("openvino")
    int8 = pytest.importorskip("modelport.backends.openvino.int8")
    source = perceptron(tmp_path)
    openvino.save_model(openvino.convert_model(source.path), tmp_path / "float.xml", compress_to_fp16=False)
    job = source.job("int8.xml", [], parent=tmp_path / "float.xml", draft=True)
    assert int8.run(job).note == "a draft with 3 layers in int8"
    compiled = openvino.compile_model(job.target, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    assert np.isfinite(compiled(tokens(1)[0])[0]).all()
    kernels = [node.get_rt_info() for node in compiled.get_runtime_model().get_ops()]
    products = [info for info in kernels if info["layerType"].astype(str) in ("FullyConnected", "MatMul")]
    assert {info["runtimePrecision"].astype(str) for info in products} == {"u8"}


def test_a_layer_that_goes_back_to_float_loses_its_quantizer_before_a_pooling_too(tmp_path):
    openvino = pytest.importorskip("openvino")
    int8_nncf = pytest.importorskip("modelport.backends.openvino.int8_nncf")
    text = """(float[b, 3, 12, 12] x) => (float[b, 16, 6, 6] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, w1, bias)  r = Relu(c)  p = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(r)
        y = Conv(p, w2, bias)
    }"""
    source = Graph.parse(tmp_path, text, w1=noise(16, 3, 3, 3), w2=noise(16, 16, 1, 1), bias=noise(16))
    model, job = openvino.convert_model(source.path), source.job("int8.xml", images(8))
    mixer = int8_nncf._Mixer(job, model, int8_nncf._quantize(model.clone(), job, Quota(job.calls)))
    mixer.write([Choice(True, 1.0)] * 2, tmp_path / "int8.xml")
    mixer.write([Choice(None, 1.0)] * 2, tmp_path / "float.xml")
    in_int8, in_float = (mixer.open(tmp_path / f"{name}.xml") for name in ("int8", "float"))
    assert snr_db(source, lambda x: in_int8({"x": x}), images(2)) < 60
    assert snr_db(source, lambda x: in_float({"x": x}), images(2)) > 100


def test_the_stock_recipe_answers_as_onnx_runtimes_own_function_does(tmp_path):
    source, seven_bits = perceptron(tmp_path), this_cpu().saturates_int8
    theirs = tmp_path / "theirs.onnx"
    quantize_dynamic(source.path, theirs, per_channel=True, reduce_range=seven_bits, weight_type=QuantType.QInt8)
    job = source.job("ours.onnx", [])
    assert not int8_stock.run(job).declined
    answers = [InferenceSession(path).run(None, tokens(1)[0])[0] for path in (job.target, theirs)]
    np.testing.assert_array_equal(*answers)


def test_the_stock_recipe_takes_an_lstm(tmp_path):
    text = "(float[t,n,8] x) => (float[t,1,n,16] y) { y = LSTM<hidden_size=16>(x, w, r) }"
    graph = Graph.parse(tmp_path, text, w=noise(1, 64, 8) / 3, r=noise(1, 64, 16) / 4)
    result = graph.through(int8_stock)
    assert result.operators["DynamicQuantizeLSTM"] == 1
    assert snr_db(graph, result, [{"x": noise(30, 2, 8)}]) > 20


def test_the_stock_recipe_declines_weights_that_it_has_no_room_for(tmp_path, monkeypatch):
    monkeypatch.setattr(int8_stock, "_MOST_BYTES", 500_000)
    assert "too much memory" in int8_stock.run(perceptron(tmp_path).job("ours.onnx", [])).declined
