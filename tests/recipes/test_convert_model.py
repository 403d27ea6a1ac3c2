"""convert-model, on files written as its users' are."""

import json
import os
import re
import runpy
import textwrap
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tensorflow as tf
import torch
import yaml

import modelport
from modelport.recipes import convert_model
from modelport.recipes.convert_flags import PAIRS
from modelport.recipes.convert_source import Conversion
from modelport.recipes.outputs import Output
from modelport.runtime.system.gpu import this_gpu
from tests.driving import command

ESTIMATOR_PYTHON = os.environ.get("MODELPORT_ESTIMATOR_PYTHON")
X = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
FILES = {
    "pyt.py": """
        import torch

        class Net(torch.nn.Linear):
            def forward(self, x, gain):
                y = torch.nn.functional.linear(x, self.weight, self.bias) * gain
                return y, y.argmax(-1)

        def get_model(*, width: int, precision: str = "fp32", negate: bool = False):
            model = Net(4, width).eval()
            model.weight.data = torch.linspace(-1, 1, 4 * width).reshape(width, 4) * (-1 if negate else 1)
            model.bias.data = torch.arange(float(width))
            names = {"inputs": ["INPUT__0", "gain.1"], "outputs": ["OUTPUT__0", "OUTPUT__1"]}
            return model.half() if precision == "fp16" else model, names
    """,
    "loader.py": """
        import numpy as np

        def get_dataloader_fn(*, batch_size: int = 2, precision: str = "fp32"):
            def batches():
                for number in range(3):
                    x = np.random.default_rng(number).normal(size=(batch_size, 4))
                    inputs = {"gain.1": np.ones((batch_size, 1)), "INPUT__0": x}
                    dtype = np.float16 if precision == "fp16" else np.float32
                    yield [number], {name: array.astype(dtype) for name, array in inputs.items()}, {}

            return batches
    """,
    "keras_model.py": """
        import numpy as np
        import tensorflow as tf

        def update_argparser(parser):
            parser.add_argument("--classes", dest="width", type=int, required=True)

        def get_model(width):
            x = tf.keras.Input((4,), name="INPUT__0")
            model = tf.keras.Model(x, tf.keras.layers.Dense(width, name="scores")(x))
            model.set_weights([np.ones((4, width)), np.arange(width)])
            return model, tf.function(lambda x: 2 * model(x, training=False))
    """,
    "estimator.py": """
        import tensorflow as tf

        def get_model(*, model_dir: str):
            def model_fn(features, labels, mode):
                gain = tf.compat.v1.get_variable("gain", initializer=1.0)
                train = tf.group(gain.assign(3.0), tf.compat.v1.train.get_global_step().assign_add(1))
                return tf.estimator.EstimatorSpec(mode, {"scores": gain * features["x"]}, tf.constant(0.0), train)

            estimator = tf.estimator.Estimator(model_fn, model_dir)
            return estimator.train(lambda: ({"x": tf.ones((1, 4))}, None), max_steps=1)

        def get_serving_input_receiver_fn(width: int = 4):
            def receive():
                inputs = {"x": tf.compat.v1.placeholder(tf.float32, (None, width))}
                return tf.estimator.export.ServingInputReceiver(inputs, inputs)

            return receive
    """,
}
TF_TRT_FLAGS = "--minimum-segment-size", "5", "--is_dynamic_op", "1", "--maximum-cached-engines", "100"
INPUTS = {
    "pyt": ("pyt.py", "--dataloader", "loader.py", "--width", "3"),
    "tf-keras": ("keras_model.py", "--classes", "3"),
    "tf-estimator": ("estimator.py", "--model-dir", "checkpoints"),
    "tf-savedmodel": ("saved",),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved" / "saved_model.pb").touch()
    monkeypatch.chdir(tmp_path)


def arguments(kind, to, *more, output="out/model"):
    return ["--input-type", kind, "--output-type", to, "--output-path", output, "--input-path", *INPUTS[kind], *more]


def convert(capsys, *words, **named):
    convert_model.main([*arguments(*words, **named), "--json"])
    captured = capsys.readouterr()
    file, *beside = json.loads(captured.out)["files"]
    assert len(beside) == words[1].startswith("ts-")
    return file["status"], captured.err


def run_onnx(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    return dict(zip([each.name for each in session.get_outputs()], session.run(None, inputs), strict=True))


def run_saved_model(path, **inputs):
    loaded = tf.saved_model.load(path)
    return {name: each.numpy() for name, each in loaded.signatures["serving_default"](**inputs).items()}


def pytorch_answer(**settings):
    model = runpy.run_path("pyt.py")["get_model"](width=3, **settings)[0]
    return model(torch.from_numpy(X), torch.full((3, 1), 2.0))[0].detach().numpy()


def test_pytorch_to_onnx_has_the_names_and_the_flags_of_its_files():
    words = arguments("pyt", "onnx", "--negate", "1", "--batch_size=1", "--onnx_opset", "13", "--onnx-optimized")
    done = command("recipe", "convert-model", *words, "--ignore-unknown-parameters", "--p-arpabet", "0.5")
    assert done.stdout.split() == ["out/model", "verified"]
    assert "Ignoring unknown parameters: --p-arpabet 0.5" in done.stderr
    outputs = run_onnx("out/model", **{"INPUT__0": X, "gain.1": np.full((3, 1), 2, np.float32)})
    assert list(outputs) == ["OUTPUT__0", "OUTPUT__1"] and onnx.load("out/model").opset_import[0].version == 13
    np.testing.assert_allclose(outputs["OUTPUT__0"], pytorch_answer(negate=True), atol=1e-5)


@pytest.mark.parametrize(("to", "precision"), [("ts-trace", "tf32"), ("ts-script", "fp32"), ("ts-script", "fp16")])
def test_torchscript_takes_its_inputs_by_position_in_the_precision_asked_for(capsys, to, precision):
    status, dtype = ("unjudged", torch.float16) if precision == "fp16" else ("verified", torch.float32)
    assert convert(capsys, "pyt", to, "--precision", precision)[0] == status
    saved = torch.jit.load("out/model")
    scores, _ = saved(torch.from_numpy(X).to(dtype), torch.full((3, 1), 2, dtype=dtype))
    assert scores.dtype == dtype and {weight.dtype for weight in saved.parameters()} == {dtype}
    described, floats = yaml.safe_load(Path("out/model.yaml").read_text()), str(dtype).removeprefix("torch.")
    assert [list(described[side]) for side in described] == [["INPUT__0", "gain.1"], ["OUTPUT__0", "OUTPUT__1"]]
    assert described["inputs"]["INPUT__0"] == {"name": "INPUT__0", "dtype": floats, "shape": [-1, 4]}
    assert described["outputs"]["OUTPUT__1"] == {"name": "OUTPUT__1", "dtype": "int64", "shape": [-1]}
    np.testing.assert_allclose(scores.detach(), pytorch_answer(), atol=1e-2 if precision == "fp16" else 1e-5)


def test_keras_and_its_saved_model_each_go_to_both_formats(capsys, tmp_path):
    (tmp_path / "saved" / "assets.extra").mkdir()
    more = "--dataloader", "loader.py", "--large-model", "--tf-allow-growth", "true"
    assert convert(capsys, "tf-keras", "tf-savedmodel", *more, output="saved")[0] == "verified"
    assert (tmp_path / "saved" / "assets.extra").is_dir()
    expected = 2 * (X.sum(1, keepdims=True) + np.arange(3))
    np.testing.assert_allclose(run_saved_model("saved", INPUT__0=X)["scores"], expected, atol=1e-5)
    for kind, to in (("tf-savedmodel", "onnx"), ("tf-savedmodel", "tf-savedmodel"), ("tf-keras", "onnx")):
        assert convert(capsys, kind, to, output=f"{kind}.{to}")[0] == "verified"
        run = run_onnx if to == "onnx" else run_saved_model
        np.testing.assert_allclose(run(f"{kind}.{to}", INPUT__0=X)["scores"], expected, atol=1e-5)


@pytest.mark.skipif(
    not ESTIMATOR_PYTHON, reason="set MODELPORT_ESTIMATOR_PYTHON to what `modelport env estimator` prints"
)
@pytest.mark.parametrize(("to", "run"), [("onnx", run_onnx), ("tf-savedmodel", run_saved_model)])
def test_an_estimator_converts_under_tensorflow_2_15(capsys, to, run):
    assert convert(capsys, "tf-estimator", to, "--python", ESTIMATOR_PYTHON)[0] == "verified"
    np.testing.assert_allclose(run("out/model", x=X)["scores"], 3 * X, atol=1e-6)


def test_an_estimator_under_this_tensorflow_is_told_the_command(tmp_path):
    with pytest.raises(modelport.InputError, match="modelport env estimator"):
        Conversion(tuple(arguments("tf-estimator", "onnx")), tmp_path / "notes")


@pytest.mark.parametrize("to", ["ts-trace", "ts-script", "onnx", "trt", "tf-savedmodel", "tf-trt"])
@pytest.mark.parametrize("kind", INPUTS)
def test_a_pair_that_cannot_run_here_is_refused_with_the_reason(kind, to, tmp_path):
    if to not in PAIRS[kind]:
        reason = f"{kind} converts to {', '.join(PAIRS[kind])}"
    elif to in ("trt", "tf-trt") and this_gpu().missing:
        reason = f"{to} needs {this_gpu().missing}"
    else:
        pytest.skip("this pair runs")
    with pytest.raises(modelport.InputError, match=re.escape(reason)):
        convert_model.main(arguments(kind, to))
    assert not (tmp_path / "out").exists()


def test_the_flags_of_tf_trt_are_not_taken_for_the_models(tmp_path):
    conversion = Conversion(tuple(arguments("pyt", "trt", *TF_TRT_FLAGS)), tmp_path / "notes")
    assert conversion.adapted.inputs == ["INPUT__0", "gain.1"]


def test_tensorrt_loads_the_model_and_its_data_in_fp32(tmp_path):
    conversion = Conversion(tuple(arguments("pyt", "trt", "--precision", "fp16")), tmp_path / "notes")
    assert conversion.adapted.model.model.weight.dtype == torch.float32
    assert next(conversion.samples())["INPUT__0"].dtype == np.float32


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda words: words[:-2], "get_model needs --width"),
        (lambda words: [*words, "--batch", "2"], "Unknown option --batch. The model and the dataloader take --width"),
        (lambda words: [*words, "--negate", "perhaps"], '--negate takes one bool, not "perhaps"'),
        (lambda words: [*words, "--negate"], "expected one argument"),
        (lambda words: [*words, "--dataloader", "pyt.py"], "has no function get_dataloader_fn"),
    ],
)
def test_bad_flags_of_the_users_functions_are_named(tmp_path, change, message):
    with pytest.raises(modelport.InputError, match=re.escape(message)):
        Conversion(tuple(change(arguments("pyt", "onnx"))), tmp_path / "notes")


def test_a_folder_that_is_not_a_saved_model_is_not_replaced(tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "notes.txt").touch()
    with pytest.raises(modelport.InputError, match="is not a SavedModel"):
        convert_model.main(arguments("tf-keras", "tf-savedmodel", output="mine"))
    with pytest.raises(modelport.InputError, match="would replace saved"):
        convert_model.main(arguments("tf-savedmodel", "tf-savedmodel", output="saved"))


@pytest.mark.parametrize(("limit", "files"), [(1 << 30, ["net.onnx"]), (0, ["net.onnx", "net.onnx.data"])])
def test_onnx_weights_go_beside_the_file_only_past_the_limit(tmp_path, monkeypatch, limit, files):
    monkeypatch.setattr(convert_model, "_SINGLE_FILE_BYTES", limit)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> net (float[3, 4] x) => (float[3, 4] y) { y = Add(x, w) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save(model, "forward.onnx", save_as_external_data=True, location="forward.onnx.data", size_threshold=0)
    outputs = convert_model._as_onnx_files(Output(tmp_path / "net.onnx", tmp_path / "forward.onnx"))
    assert [output.path.name for output in outputs] == files
    for output in outputs:
        output.source.rename(output.path)
    np.testing.assert_array_equal(run_onnx("net.onnx", x=X)["y"], 2 * X)
