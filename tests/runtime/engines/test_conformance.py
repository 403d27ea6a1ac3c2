"""What every format has to do, on one model with nested inputs and outputs."""

import dataclasses
import functools
import re
import subprocess
import sys
import tarfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from modelport.build.core.table import Format, Step, records
from modelport.runtime.core.nesting import flatten_inputs
from tests.driving import assert_same_answers, export, fork_after_loading


def formats_from(framework):
    """Those that a route leads to, on the CPU."""
    steps = records(Step).values()
    reached = {step.gives for step in steps if step.takes == framework}
    reached |= {step.gives for step in steps if step.takes in reached}
    return [name for name, format in records(Format).items() if name in reached and not format.gpu]


FORMATS = [(framework, format) for framework in ("torch", "tensorflow") for format in formats_from(framework)]


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.linear = nn.Embedding(20, 6), nn.Linear(6, 3)

    def forward(self, ids: torch.Tensor, extra: dict[str, torch.Tensor], unused: torch.Tensor):
        scores = self.linear(self.embed(ids) * extra["mask"].unsqueeze(-1) + extra["bias"])
        return scores, (scores.argmax(-1), ids)


def call(batch, length):
    torch.manual_seed(batch + length)
    extra = {"mask": torch.rand(batch, length) > 0.3, "bias": torch.randn(batch, length, 6)}
    return {"ids": torch.randint(20, (batch, length)), "extra": extra, "unused": torch.ones(())}


def in_tensorflow(mixer):
    import tensorflow as tf

    class Twin(tf.Module):
        def __init__(self):
            self.table, self.kernel, self.bias = (tf.Variable(each.detach().numpy()) for each in mixer.parameters())

        def __call__(self, ids, extra, unused):
            mixed = tf.gather(self.table, ids) * tf.cast(tf.expand_dims(extra["mask"], -1), tf.float32) + extra["bias"]
            scores = tf.matmul(mixed, self.kernel, transpose_b=True) + self.bias
            return scores, (tf.argmax(scores, -1), ids)

    return Twin()


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    @functools.cache
    def build(framework):
        torch.manual_seed(0)
        model, path = Mixer().eval(), tmp_path_factory.mktemp("formats") / "a bundle é"
        source = model if framework == "torch" else in_tensorflow(model)
        bounds = {"max_batch_size": 32, "dynamic": "ids:1=1..512"}  # ExecuTorch needs a largest size.
        return model, path, export(source, [call(1, 5), call(1, 8)], path, to=formats_from(framework), **bounds)

    return build


@pytest.fixture
def framework():
    return "torch"


@pytest.fixture
def built(build, framework):
    return build(framework)


def test_every_format_for_the_cpu_is_covered():
    apart = formats_from("paddle-layer")  # Paddle cannot share this process, and has tests/backends/paddle.
    assert {*apart, *(format for _, format in FORMATS)} == {
        name for name, format in records(Format).items() if not format.gpu
    }


@pytest.mark.parametrize(("framework", "format"), FORMATS)
def test_is_right_at_other_sizes(built, format):
    model, path, _ = built
    assert_same_answers(modelport.load(path, format), model, [call(1, 1), call(3, 17), call(2, 2)])


@pytest.mark.parametrize(("framework", "format"), FORMATS)
def test_serves_several_threads_and_does_not_reuse_its_outputs(built, format):
    loaded, calls = modelport.load(built[1], format), [call(2, n) for n in range(1, 9)] * 4
    expected = [loaded(**inputs)["output_0"].copy() for inputs in calls]
    with ThreadPoolExecutor(4) as pool:
        for got, wanted in zip(list(pool.map(lambda inputs: loaded(**inputs), calls)), expected, strict=True):
            np.testing.assert_allclose(got["output_0"], wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("framework", "formats", "ways"),
    [
        ("torch", "onnx,openvino", "call,parent,call,load,pool,drop"),
        ("torch", "ts-trace,ts-script,pt2", "parent,call"),
        ("torch", "executorch", "parent,call"),
        ("tensorflow", "tflite", "call,parent,call,load,pool"),
        ("tensorflow", "tf-savedmodel", "call"),
    ],
)
def test_works_on_both_sides_of_a_fork(built, formats, ways, tmp_path):
    inputs = flatten_inputs(call(32, 512))  # Large enough for the runtimes to use their threads.
    fork_after_loading(built[1], {name: np.asarray(each) for name, each in inputs.items()}, formats, ways, tmp_path)


@pytest.mark.parametrize(("framework", "format"), [each for each in FORMATS if "executorch" not in each])
def test_diff_can_see_inside_it(built, format):
    from modelport.runtime.engines.runner import find_runtime

    model, path, report = built
    inputs, candidate = call(2, 4), next(each for each in report.candidates if each.format == format)
    flat = {"ids": inputs["ids"], **{f"extra.{k}": v for k, v in inputs["extra"].items()}, "unused": inputs["unused"]}
    runtime = find_runtime(records(Format)[format].runtime)
    found = runtime.intermediates(
        path / candidate.path, report.entries[0].signature, {k: v.numpy() for k, v in flat.items()}
    )
    wanted = model.embed(inputs["ids"]).detach().numpy()
    assert any(array.shape == wanted.shape and np.allclose(array, wanted) for array in found)


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_names_follow_the_source(built):
    signature = built[2].entries[0].signature
    assert [str(spec) for spec in (*signature.inputs, *signature.outputs)] == [
        "ids: int64[batch, ids_1]",
        "extra.mask: bool[batch, ids_1]",
        "extra.bias: float32[batch, ids_1, 6]",
        "unused: float32[]",
        "output_0: float32[batch, ids_1, 3]",
        "output_1.0: int64[batch, ids_1]",
        "output_1.1: int64[batch, ids_1]",
    ]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"ids": np.zeros((2, 3), np.int32)}, '"ids" has dtype int32, expected int64'),
        ({"ids": np.zeros(3, np.int64)}, '"ids" has shape [3], rank 1'),
        ({"ids": np.zeros((2, 4), np.int64)}, 'is 4 in "ids"'),
        ({"idz": np.zeros(1)}, 'unknown input "idz"'),
        ({"unused": None}, 'missing input "unused"'),
    ],
)
def test_an_input_outside_the_signature_is_refused_by_name(built, change, message):
    with pytest.raises(modelport.InputError, match=re.escape(message)):
        modelport.load(built[1])(**call(2, 3) | change)


@pytest.mark.parametrize("framework", ["torch", "tensorflow"])
def test_no_file_holds_a_path_of_this_machine(built):
    for file in filter(Path.is_file, built[1].rglob("*")):
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents = [archive.read(name) for name in archive.namelist()]
        for folder in (Path(__file__).parent, built[1].parent, sys.prefix):
            assert not any(str(folder).encode() in content for content in contents), file


@pytest.mark.parametrize(
    ("framework", "format", "runtime"),
    [("torch", "onnx", "onnxruntime"), ("torch", "openvino", "openvino"), ("tensorflow", "tflite", "ai_edge_litert")],
)
def test_loading_takes_only_the_runtime_named(built, format, runtime):
    runtimes = {"torch", "tensorflow", "onnxruntime", "openvino", "ai_edge_litert"}
    watched = runtimes | {"onnx_ir", "onnxscript", "nncf", "modelport.build"}
    code = f"import sys, modelport; modelport.load(*sys.argv[1:]); print(*{watched} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code, built[1], format], capture_output=True, text=True, check=True)
    assert done.stdout.split() == [runtime]


@dataclasses.dataclass
class Pair:
    left: torch.Tensor
    right: torch.Tensor | None


class WithDataclasses(nn.Module):
    def forward(self, pair, gain, negate=False):
        return Pair(pair.left * gain - pair.right if negate else pair.left, None)


def test_dataclasses_numbers_and_settings_go_through_an_archive(tmp_path):
    samples = [{"pair": Pair(torch.randn(n, 3), torch.randn(n, 3)), "gain": 0.5, "negate": True} for n in (2, 4)]
    export(WithDataclasses().eval(), samples, tmp_path / "out.tar.gz")
    assert tarfile.is_tarfile(tmp_path / "out.tar.gz")
    outputs = modelport.load(tmp_path / "out.tar.gz")(Pair(torch.ones(1, 3), torch.ones(1, 3)), gain=3.0)
    assert {name: array.tolist() for name, array in outputs.items()} == {"left": [[2.0, 2.0, 2.0]]}
