"""Each kind of TensorFlow source, through the public API."""

import json
import re
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import modelport
from modelport.build.core.request import SourceRef
from modelport.build.examine.describe import describe
from modelport.build.sources.live import Live
from modelport.build.sources.open import check_location, open_source
from modelport.build.verify.stability import measure_noise
from modelport.runtime.core.tensors import Case
from modelport.runtime.core.tolerance import NOISE_FACTOR
from modelport.runtime.engines.runner import find_runtime
from tests.backends.tensorflow.keras_models import assert_close, classifier, export_here, images, trained
from tests.driving import command, write_model


def opened(source, *entries):
    location, model = (str(source), None) if hasattr(source, "suffix") else (None, source)
    if location:
        check_location(location)
    return open_source(SourceRef(location, entries=entries), Live(model), 1, borrowed=False)


def answer(entry, sample):
    return entry(next(iter(entry.bind([("the sample", sample)]))))


def names(report):
    signature = report.entries[0].signature
    return [str(spec) for spec in (*signature.inputs, *signature.outputs)]


def test_a_live_keras_model_is_searched_in_a_worker(tmp_path):
    model = classifier()
    report = modelport.optimize(model, images(1, 2), tmp_path / "out", to="onnx,tflite", exact=True, thorough=True)
    assert not any("this process" in warning for warning in report.warnings)
    assert report.source.framework == "TensorFlow" and report.source.latency_ms > 0
    assert {each.format for each in report.candidates if each.status == "verified"} == {"onnx", "tflite"}
    assert names(report) == ["image: float32[batch, 8, 8, 3]", "output_0: float32[batch, 3]"]
    assert_close(modelport.load(tmp_path / "out")(images(5)[0]), model(images(5)[0]))
    assert all(artifact.operators for artifact in describe(tmp_path / "out").artifacts)


def test_dicts_keep_their_keys_and_integers_the_samples_dtype(tmp_path):
    inputs = {"words": keras.Input((None,), name="Words-1"), "extra": keras.Input((2,), name="other")}
    pooled = layers.GlobalAveragePooling1D()(layers.Embedding(9, 2)(inputs["words"]))
    model = trained(keras.Model(inputs, {"total": pooled + inputs["extra"], "logits": layers.Dense(3)(pooled)}))
    samples = [{"words": np.arange(2 * n).reshape(2, n), "extra": np.ones((2, 2))} for n in (2, 4)]
    report = export_here(model, samples, tmp_path / "out", opset=13)
    assert sorted(names(report)[:2]) == ["extra: float32[batch, 2]", "words: int64[batch, words_1]"]
    call = {"words": np.array([[8, 1, 3]]), "extra": np.ones((1, 2), np.float32)}
    assert_close(modelport.load(tmp_path / "out")(**call), model(call))
    assert "opset 13" in describe(tmp_path / "out" / report.candidates[0].path).kind


class Limiter(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = layers.Dense(2), layers.Dropout(0.5)
        self.calls = self.add_weight((), "zeros", trainable=False)

    def call(self, inputs, training=True):
        x, gain = inputs
        if tf.executing_eagerly():
            self.calls.assign_add(1.0)
        if tf.reduce_max(tf.abs(x)) > 20:
            x = x / tf.reduce_max(tf.abs(x))
        return self.dropout(self.dense(x * gain), training=training)


def test_a_subclass_keeps_its_branch_loses_its_dropout_and_is_left_as_it_was(tmp_path):
    model, sample = Limiter(), (np.ones((2, 3), np.float32), np.ones((2, 1), np.float32))
    model(sample)
    before, attributes = model.get_weights(), set(vars(model))
    report = export_here(model, [sample], tmp_path / "out")
    assert all(np.array_equal(old, new) for old, new in zip(before, model.get_weights(), strict=True))
    assert set(vars(model)) == attributes
    assert report.entries[0].signature.input_names == ["inputs.0", "inputs.1"]
    loud = (500 * sample[0], sample[1])
    assert_close(modelport.load(tmp_path / "out")(loud), model(loud, training=False))


def test_a_model_of_a_function_and_a_method_has_an_entry_for_each(tmp_path):
    class Scale(tf.Module):
        def __init__(self):
            self.gain = tf.Variable([2.0, 3.0])

        @tf.function(input_signature=[tf.TensorSpec([None, 2])])
        def up(self, x):
            return {"y": x * self.gain}

    scale, x = Scale(), np.ones((3, 2), np.float32)
    model = modelport.Model({"up": scale.up, "down": tf.function(lambda x: x / scale.gain)}, constants={"rate": 8})
    export_here(model, [x], tmp_path / "out")
    loaded = modelport.load(tmp_path / "out")
    assert_close(loaded.entry("up")(x[:1]), scale.up(x[:1]))
    assert_close(loaded.entry("down")(x[:1]), x[:1] / scale.gain)
    assert loaded.constants == {"rate": 8}


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: layers.GRU(2, stateful=True), "keeps hidden state"),
        (lambda: layers.Lambda(lambda x: x + tf.random.normal([2]), output_shape=(3, 2)), "random at inference"),
    ],
)
def test_a_model_that_remembers_or_is_random_is_refused_and_left_as_it_was(tmp_path, layer, message):
    model = keras.Sequential([keras.Input((3, 2), batch_size=1), layer()])
    before = [each.numpy().tolist() for each in model.variables]
    with pytest.raises(modelport.VerificationError, match=message):
        export_here(model, [np.ones((1, 3, 2), np.float32)], tmp_path / "out")
    assert [each.numpy().tolist() for each in model.variables] == before


def test_an_operator_that_onnx_lacks_is_named(tmp_path):
    with pytest.raises(modelport.VerificationError, match="no form of TensorFlow's Lgamma"):
        export_here(tf.function(lambda x: tf.math.lgamma(x)), [np.ones((2, 2), np.float32)], tmp_path / "out")


def test_another_frameworks_format_is_refused_with_those_that_work(tmp_path):
    with pytest.raises(modelport.InputError, match=r"cannot be written as ts-trace.*tflite"):
        export_here(classifier(), images(1), tmp_path / "out", to="ts-trace")


def test_a_lookup_table_stays_in_a_saved_model(tmp_path):
    lookup = layers.IntegerLookup(vocabulary=[12, 36, 1138])
    model = keras.Sequential([keras.Input((2,), dtype="int64"), lookup, layers.Embedding(4, 2)])
    export_here(model, [np.array([[12, 7]])], tmp_path / "out", to="tf-savedmodel")
    assert_close(modelport.load(tmp_path / "out")(np.array([[1138, 36]])), model(np.array([[1138, 36]])))


def test_mixed_precision_is_run_in_float32_and_put_back():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, dtype="mixed_float16")])
    source, x = opened(model), np.full((1, 4), 1.0001, np.float32)
    assert_close(answer(source.entries["forward"], x), x @ model.get_weights()[0])
    assert "mixed precision" in source.warnings[0] and model(x).dtype == tf.float16


def test_entry_picks_a_layer_by_name():
    model = keras.Sequential([keras.Input((4,)), layers.Dense(3, name="first"), layers.Dense(2)])
    x = np.ones((1, 4), np.float32)
    assert_close(answer(opened(model, "first").entries["first"], x), model.layers[0](x))
    with pytest.raises(modelport.InputError, match=r"--entry last names no single layer.*first"):
        opened(model, "last")


def test_an_unseeded_model_is_pinned_to_the_weights_that_were_studied(tmp_path):
    def unseeded():
        model = keras.Sequential([keras.Input((4,)), layers.Dense(3)])
        model.set_weights([np.random.default_rng().random(each.shape) for each in model.get_weights()])
        return opened(model).entries["forward"]

    studied, restarted, x = unseeded(), unseeded(), np.ones((1, 4), np.float32)
    assert studied.fingerprint(tmp_path) == restarted.fingerprint(tmp_path)
    assert_close(answer(restarted, x), answer(studied, x))


def test_rounding_noise_is_large_only_where_the_source_cancels():
    shift = tf.Variable(1000.1)
    entry = opened(tf.function(lambda x: {"calm": 2 * x, "cancels": x + shift - 1000})).entries["forward"]
    inputs = next(iter(entry.bind([("", np.full((1, 4), 0.3, np.float32))])))
    noise = measure_noise(entry, Case(inputs, entry(inputs)), {}, is_sample=False, thorough=True)
    errors = {name: array.max() / NOISE_FACTOR for name, array in noise.items()}
    assert errors["calm"] < 1e-6 < 1e-5 < errors["cancels"] < 1e-3
    assert shift.numpy() == np.float32(1000.1)


def test_the_layer_that_an_artifact_does_not_reproduce_is_named(tmp_path):
    model = classifier()
    report = export_here(model, images(1), tmp_path / "out")
    inputs, path = {"image": images(2)[0]}, tmp_path / "out" / report.candidates[0].path
    computed = find_runtime("onnxruntime").intermediates(path, report.entries[0].signature, inputs)
    model.layers[-1].bias.assign_add(np.ones(3))
    assert model.layers[-1].name in opened(model).entries["forward"].locate(inputs, lambda: computed, 3e-4)


@pytest.mark.parametrize("suffix", [".keras", ".h5", ".HDF5"])
@pytest.mark.parametrize("library", ["keras", "tf_keras"])
def test_files_of_both_keras_lines_are_read(tmp_path, library, suffix):
    model, path = classifier(pytest.importorskip(library)), tmp_path / f"my model é{suffix}"
    model.save(str(path.with_suffix(suffix.lower())))
    path.with_suffix(suffix.lower()).rename(path)
    assert_close(answer(opened(path).entries["forward"], images(2)[0]), model(images(2)[0]))
    found = describe(path)
    assert str(found.entries["forward"].outputs[0]) == "output_0: float32[?, 3]"
    assert found.artifacts[0].operators["Conv2D"] == 1


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_lambda_in_a_file_is_not_run(tmp_path, suffix, capfd):
    model = keras.Sequential([keras.Input((2,)), layers.Lambda(lambda x: print("it ran") or x, name="shout")])
    model.save(tmp_path / f"model{suffix}")
    capfd.readouterr()
    with pytest.raises(modelport.InputError, match=r'Python code \(the Lambda layer "shout"\).*get_model'):
        opened(tmp_path / f"model{suffix}")
    assert "it ran" not in capfd.readouterr().out


def test_a_file_cannot_name_a_module_to_import(tmp_path):
    config = {"module": "this", "class_name": "Zen", "config": {}}
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", '{"keras_version": "2.15.0"}')
        archive.writestr("config.json", json.dumps(config))
    with pytest.raises(modelport.InputError, match="Zen from the module this"):
        opened(tmp_path / "model.keras")


def test_damaged_and_partial_files_are_refused_by_cause(tmp_path):
    classifier().save(tmp_path / "cut.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "cut.keras").read_bytes()[:2000])
    h5py.File(tmp_path / "weights.h5", "w").close()
    (tmp_path / "export" / "17").mkdir(parents=True)
    (tmp_path / "export" / "17" / "saved_model.pb").write_bytes(b"\xff" * 9)
    for name, message in {
        "cut.keras": "truncated",
        "weights.h5": "weights but no model",
        "export": "Name the SavedModel in it",
        "export/17": "TensorFlow cannot load",
        "export/17/saved_model.pb": "Name its folder",
    }.items():
        with pytest.raises(modelport.InputError, match=re.escape(message)):
            opened(tmp_path / name)


@pytest.fixture(scope="module")
def saved_model(tmp_path_factory):
    holder, path = tf.Module(), tmp_path_factory.mktemp("saved") / "model"
    holder.gain = tf.Variable([2.0, 3.0])
    pair = [tf.TensorSpec([None, 2], name="Left"), tf.TensorSpec([None, 2], name="right")]
    signatures = {
        "serving_default": tf.function(lambda x: {"y": x * holder.gain, "text": tf.as_string(x)}, pair[:1]),
        "match": tf.function(lambda a, b: {"scores": tf.matmul(a, b, transpose_b=True)}, pair),
        "parse": tf.function(lambda text: {"y": tf.strings.to_number(text)}, [tf.TensorSpec([None], tf.string)]),
    }
    tf.saved_model.save(holder, str(path), signatures)
    return path


def test_every_numeric_signature_of_a_saved_model_is_an_entry(saved_model, tmp_path):
    report = json.loads(command("export", saved_model, "--to", "onnx", "-o", tmp_path / "out", "--json").stdout)
    assert any('"parse" is left out' in warning for warning in report["warnings"])
    loaded, x = modelport.load(tmp_path / "out"), np.ones((3, 2), np.float32)
    assert loaded.entries == ("serving_default", "match")
    assert_close(loaded(Left=x), {"y": x * np.float32([2, 3])})
    assert_close(loaded.entry("match")(Left=x, right=x[:2]), {"scores": x @ x[:2].T})


def test_entry_picks_a_signature_and_inspect_lists_all(saved_model):
    assert list(opened(saved_model, "match").entries) == ["match"]
    with pytest.raises(modelport.InputError, match=r'no signature "other"\. It has serving_default, match, parse'):
        opened(saved_model, "other")
    assert opened(saved_model, "parse").entries["parse"].declared.inputs[0].dtype == "str"
    found = describe(saved_model)
    assert list(found.entries) == ["match", "parse", "serving_default"] and found.artifacts[0].operators["MatMul"] == 1


def test_a_pytorch_search_neither_imports_tensorflow_nor_lists_its_formats(tmp_path, monkeypatch):
    (tmp_path / "site" / "tensorflow").mkdir(parents=True)
    (tmp_path / "site" / "tensorflow" / "__init__.py").write_text(f"open({str(tmp_path / 'imported')!r}, 'w')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=":")
    source = "get_model = lambda: nn.Linear(2, 2).eval()\nget_samples = lambda: [torch.ones(1, 2)]"
    done = command("optimize", write_model(tmp_path / "model.py", source), "-o", tmp_path / "out", "--budget", 1)
    assert "tflite" not in done.stdout and "savedmodel" not in done.stdout
    assert not (tmp_path / "imported").exists()


@pytest.mark.parametrize("in_model", [False, True], ids=["option", "Model"])
def test_a_keras_cell_streams_with_its_state(tmp_path, in_model):
    x, before = keras.Input((3,), name="x"), keras.Input((4,), name="before")
    after = layers.Dense(4, "tanh")(layers.Concatenate()([x, before]))
    model = trained(keras.Model([x, before], {"after": after}))
    chunks = np.random.default_rng(0).standard_normal((5, 1, 3), np.float32)
    pairs, samples = {"after": "before"}, [{"x": chunk} for chunk in chunks]
    if in_model:
        export_here(modelport.Model({"step": model}, state={"step": pairs}), {"step": samples}, tmp_path / "out")
    else:
        export_here(model, samples, tmp_path / "out", state=pairs)
    stream, state = modelport.load(tmp_path / "out").stream(), np.zeros((1, 4), np.float32)
    for chunk in chunks[::-1]:
        expected = model([chunk, state])
        assert_close(stream(chunk), expected)
        state = np.asarray(expected["after"])
