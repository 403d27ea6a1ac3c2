"""The graphs that come out of TensorFlow: right, and in the form that runtimes are quick at."""

import dataclasses
from collections import Counter

import keras
import numpy as np
import onnx_ir as ir
import pytest
import tensorflow as tf
from keras import layers

import modelport
from modelport.backends.openvino import convert as openvino
from modelport.backends.tensorflow.export import tflite, to_onnx
from modelport.backends.tensorflow.source import layers as tf_layers
from modelport.backends.tensorflow.source.model import open_model
from modelport.build.core.job import Job
from modelport.build.core.request import SourceRef
from modelport.build.sources.live import Live
from modelport.build.sources.open import open_source
from modelport.build.sources.source import Context
from modelport.runtime.core.signature import TensorSpec
from modelport.runtime.engines.runner import Settings, find_runtime
from tests.backends.tensorflow.keras_models import assert_close, export_here, images, trained

# Padding on either side, gaps, and a row of nothing.
IDS = np.array([[3, 4, 5, 0, 0], [0, 0, 6, 7, 8], [1, 0, 2, 0, 9], [0, 0, 0, 0, 0]], np.int32)
ROUTES = {
    "onnxruntime": (".onnx", to_onnx.run),
    "openvino": (".xml", lambda job, _: openvino.run(job)),
    "litert": (".tflite", tflite.run),
}


def converted(model, calls, folder, runtimes=("onnxruntime",)):
    """Checks each runtime's answers, and returns the ONNX graph's operators."""
    entry = open_model(model, "model", Context()).entries["forward"]
    bound = list(entry.bind(("call", each) for each in calls))
    answers = [entry.run_eagerly(inputs) for inputs in bound]
    outputs = [
        TensorSpec(name, "float32", tuple(f"{name}{n}" for n in range(a.ndim))) for name, a in answers[0].items()
    ]
    signature = dataclasses.replace(entry.declared, outputs=tuple(outputs))
    for runtime in runtimes:
        suffix, route = ROUTES[runtime]
        route(Job("forward", signature, folder / f"model{suffix}", folder / "model.onnx"), entry)
        runner = find_runtime(runtime).open_artifact(folder / f"model{suffix}", signature, Settings(1))
        for inputs, expected in zip(bound, answers, strict=True):
            assert_close(dict(zip(expected, runner(inputs), strict=True)), expected)
    return Counter(node.op_type for node in ir.load(folder / "model.onnx").graph.all_nodes())


@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_masked_recurrent_layers_become_single_operators(tmp_path, library):
    library = pytest.importorskip(library)
    ids, kinds = library.Input((None,), dtype="int32"), library.layers
    words, more = (kinds.Embedding(10, 3, mask_zero=True)(ids) for _ in range(2))
    start = kinds.GRU(4, go_backwards=True)(words)
    lstm = kinds.LSTM(4, return_sequences=True, return_state=True)(words)
    zeroed = kinds.GRU(4, reset_after=False, return_sequences=True, zero_output_for_mask=True)(more)
    model = trained(library.Model(ids, [start, *lstm, zeroed, kinds.SimpleRNN(2)(words)]))
    operators = converted(model, [IDS, IDS[:1, :1]], tmp_path, ROUTES)
    assert (operators["LSTM"], operators["GRU"], operators["RNN"], operators["Loop"]) == (1, 2, 1, 0)


def test_recurrent_layers_that_read_one_sequence_are_right_in_openvino_or_rejected(tmp_path):
    """OpenVINO 2026.5 gives one of two such layers its rows and steps swapped."""
    ids = keras.Input((None,), dtype="int32")
    words = layers.Embedding(10, 3, mask_zero=True)(ids)
    model = trained(keras.Model(ids, [layers.GRU(4, return_sequences=True)(words), layers.SimpleRNN(2)(words)]))
    try:
        export_here(model, [IDS[:1], IDS[2:3, :3]], tmp_path / "out", to="openvino")
    except modelport.VerificationError as error:
        assert error.report.candidates[0].status == "rejected"
    else:
        assert_close(modelport.load(tmp_path / "out")(IDS), model(IDS))


def test_stacked_layers_and_an_initial_state_are_fused(tmp_path):
    x, state = keras.Input((5, 3)), keras.Input((4,))
    first = layers.GRU(4, return_sequences=True)(x, initial_state=state)
    model = trained(keras.Model([x, state], layers.LSTM(2, implementation=1, use_bias=False)(first)))
    random = np.random.default_rng(0)
    operators = converted(model, [(random.normal(size=(2, 5, 3)), random.normal(size=(2, 4)))], tmp_path)
    assert (operators["GRU"], operators["LSTM"], operators["Loop"]) == (1, 1, 0)


@pytest.mark.parametrize("saved", [False, True], ids=["keras", "savedmodel"])
def test_dropout_in_a_recurrent_layer_leaves_no_trace(tmp_path, saved):
    recurrent = layers.Bidirectional(layers.GRU(4, dropout=0.2, recurrent_dropout=0.1))
    model = trained(keras.Sequential([keras.Input((None,), dtype="int32"), layers.Embedding(10, 3), recurrent]))
    if saved:
        model.export(tmp_path / "saved", verbose=False)
    source = tf.saved_model.load(tmp_path / "saved") if saved else model
    report = export_here(source, [IDS, IDS[:1, :2]], tmp_path / "out", to="onnx,tflite")
    assert "GRU ×2" in report.candidates[0].steps[0]
    np.testing.assert_allclose(*modelport.load(tmp_path / "out")(IDS[1:]).values(), model(IDS[1:]), atol=1e-5)


def test_a_grouped_convolution_and_other_functions_for_xla_are_inlined(tmp_path):
    squash = layers.Lambda(tf.function(lambda x: tf.tanh(x), jit_compile=True))
    model = trained(keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(6, 3, groups=3), squash]))
    assert converted(model, images(2), tmp_path, ROUTES)["Conv"] == 1


def test_the_parts_of_a_spectrum_become_products(tmp_path):
    model = keras.Sequential([keras.Input((None,)), layers.MelSpectrogram(64, 16, num_mel_bins=8, power_to_db=False)])
    calls = [np.random.default_rng(0).random(shape, np.float32) for shape in ((1, 200), (2, 333))]
    assert converted(model, calls, tmp_path, ("onnxruntime", "openvino"))["DFT"] == 0


def tagger():
    words = [keras.Input((None,), dtype="int32"), layers.Embedding(10, 3, mask_zero=True)]
    return trained(keras.Sequential([*words, layers.TimeDistributed(layers.Dense(2))]))


def test_time_distributed_takes_every_step_at_any_length(tmp_path):
    assert converted(tagger(), [IDS, IDS[:1, :3]], tmp_path, ROUTES)["Loop"] == 0


def test_a_graph_that_differs_from_the_eager_call_is_not_the_reference(tmp_path, monkeypatch):
    monkeypatch.setattr(tf_layers, "_all_steps_at_once", lambda layer, inputs, **_: 2 * layer.call(inputs))
    with pytest.raises(modelport.VerificationError, match="rejected"):
        export_here(tagger(), [IDS, IDS[:1, :3]], tmp_path / "out")


def test_a_cell_that_onnx_has_no_operator_for_stays_a_loop(tmp_path):
    words = [keras.Input((None,), dtype="int32"), layers.Embedding(10, 3, mask_zero=True)]
    model = trained(keras.Sequential([*words, layers.GRU(4, activation="softsign")]))
    assert converted(model, [IDS], tmp_path)["Loop"] == 1


def test_a_loop_that_stops_early_is_not_fused(tmp_path):
    kernel, recurrent = (tf.Variable(np.random.default_rng(0).random((3, 3), np.float32)) for _ in range(2))

    @tf.function(input_signature=[tf.TensorSpec([None, 1, 3])])
    def until_saturated(x):
        step, hidden = 0, tf.zeros((1, 3))
        while step < tf.shape(x)[0] and tf.reduce_max(hidden) < 0.3:
            step, hidden = step + 1, tf.tanh(tf.gather(x, step) @ kernel + hidden @ recurrent)
        return hidden

    assert converted(until_saturated, [np.full((9, 1, 3), 0.1, np.float32)], tmp_path)["Loop"] == 1


def test_only_the_inputs_transpose_is_left_of_channels_last(tmp_path):
    image = keras.Input((None, None, 3))
    x = layers.BatchNormalization()(layers.Conv2D(4, 3, strides=2)(layers.ZeroPadding2D(((0, 1), (1, 2)))(image)))
    x = layers.Activation("hard_silu")(x)
    gate = layers.Conv2D(4, 1, activation="sigmoid")(layers.Reshape((1, 1, 4))(layers.GlobalAveragePooling2D()(x)))
    x = layers.Concatenate()([x * gate, layers.DepthwiseConv2D(3, padding="same")(x) + x])
    left, right = keras.ops.split(layers.Cropping2D(((1, 0), (0, 1)))(x), 2, axis=-1)
    x = layers.MaxPooling2D()(layers.Conv2D(2, 1, activation="gelu")(left - right))
    model = trained(keras.Model(image, layers.GlobalMaxPooling2D()(x)))
    operators = converted(model, [images(2)[0], images(1)[0][:, :7]], tmp_path)
    assert (operators["Transpose"], operators["Pad"], operators["HardSigmoid"], operators["Erf"]) == (1, 0, 1, 1)


def test_large_weights_bypass_the_converter(tmp_path, monkeypatch):
    monkeypatch.setattr(to_onnx, "_LARGE_MODEL_BYTES", 0)
    monkeypatch.setattr(to_onnx, "_LARGE_WEIGHT_BYTES", 100)
    words = [keras.Input((None,), dtype="int32"), layers.Embedding(10, 4)]
    model = trained(keras.Sequential([*words, layers.Conv1D(4, 3), layers.LSTM(4), layers.Dense(9)]))
    assert converted(model, [IDS], tmp_path)["LSTM"] == 1


def test_the_answer_to_a_nan_is_the_eager_calls():
    model = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(8, 3, activation="relu")])
    (entry,) = open_source(SourceRef(None), Live(model, None, {}), 1, True).entries.values()
    (inputs,) = entry.bind([("an image", images(1)[0])])
    entry(inputs)
    next(iter(inputs.values()))[0, 3, 3] = np.nan
    np.testing.assert_array_equal(*entry(inputs).values(), model(*inputs.values()))


def test_tflite_is_judged_at_each_precision(tmp_path):
    """The model measures brightness. A classifier with random weights would show only one class."""
    keras.utils.set_random_seed(0)
    parts = [layers.Conv2D(8, 3, activation="relu"), layers.GlobalAveragePooling2D(), layers.Dense(1)]
    model = keras.Sequential([keras.Input((8, 8, 3)), *parts])
    model.set_weights([np.abs(each) for each in trained(model).get_weights()])
    brightness = np.random.default_rng(0).uniform(0.1, 2, (60, 4, 1, 1, 1))
    samples = list(np.minimum(images(*[4] * 60) * brightness, 1, dtype=np.float32))
    report = export_here(model, samples, tmp_path / "out", to="tflite", precision="fp16,int8", budget=20)
    assert [(each.name, each.status) for each in report.candidates] == [
        ("tflite-fp16", "verified"),
        ("tflite-int8", "verified"),
    ]
    assert "activations" in report.candidates[1].steps[0]
    error = np.abs(modelport.load(tmp_path / "out", "tflite-int8")(samples[0])["output_0"] - model(samples[0]))
    assert 1e-5 < error.max() < 0.1 * np.abs(model(samples[0])).max()
