"""What can be checked with no GPU and no model run: the refusals, the profiles and the int8 graph's form."""

import dataclasses
import os
import subprocess
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from modelport.backends.onnx.draws import seed_draws
from modelport.backends.onnx.graph.files import save_model, without_seed_default
from modelport.backends.onnx.graph.nodes import clean
from modelport.backends.onnx.quantize import int8_symmetric
from modelport.backends.tensorrt.sizes import choose_profile
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import EntryReference
from modelport.runtime.core.draws import SEED, seeded
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.size_ranges import outside, resized, shapes_at
from modelport.runtime.core.tensors import Case, read_case, write_case
from tests.backends.onnx.graphs import Graph, noise
from tests.build.deploy.served_bundle import parse, write_bundle

SIGNATURE = Signature(
    (TensorSpec("x", "float32", ("batch", "x_1")), TensorSpec("offset", "int64", ())),
    axes={"batch": Axis(probed=(1, 2, 64)), "x_1": Axis(probed=(2, 5, 900))},
)


def without_gpu(*args):
    hidden = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(
        [sys.executable, "-m", "modelport", *map(str, args)], capture_output=True, text=True, env=hidden
    )
    assert "Traceback" not in done.stderr
    return done


@pytest.mark.parametrize("format", ["trt", "tf-trt"])
def test_export_says_what_is_missing_before_it_loads_the_model(tmp_path, format):
    (tmp_path / "model.py").write_text("raise SystemExit('loaded')")
    done = without_gpu("export", tmp_path / "model.py", "--to", format, "-o", tmp_path / "out")
    assert done.returncode == 2 and f"The format {format} needs an NVIDIA GPU" in done.stderr
    assert "loaded" not in done.stderr and not (tmp_path / "out").exists()


def test_a_gpu_artifact_never_runs_on_the_cpu_instead(tmp_path):
    bundle = write_bundle(
        tmp_path / "b", parse("(float[4] x) => (float[4] y) { y = Relu(x) }"), options={"device": "cuda"}
    )
    np.save(tmp_path / "x.npy", noise(4))
    done = without_gpu("run", bundle, "--samples", tmp_path / "x.npy")
    assert done.returncode == 2 and "needs an NVIDIA GPU" in done.stderr


@pytest.mark.parametrize(
    ("options", "said"),
    [({"precision": "tf32"}, "onnx has no tf32"), ({"max_batch_size": 0}, "max-batch"), ({"workspace": 1.5}, "whole")],
)
def test_a_bad_gpu_option_is_refused(options, said):
    from modelport.build.api import make_request

    with pytest.raises(InputError, match=said):
        make_request("onnx", None, options)


@pytest.fixture
def reference(tmp_path):
    def case(batch, length, offset):
        path = tmp_path / f"{batch}-{length}.npz"
        write_case(path, Case({"x": noise(batch, length), "offset": np.array(offset)}))
        return path

    samples = [Probe(case(2, length, 4), "", "sample") for length in (5, 8, 20)]
    probes = [Probe(case(1, 2, 0), "", "shape"), Probe(case(64, 900, 99), "", "shape")]
    empty = dict.fromkeys((field.name for field in dataclasses.fields(EntryReference) if field.init), ())
    return EntryReference(**empty | {"signature": SIGNATURE, "checks": (*samples, *probes), "golden": (case(3, 6, 7),)})


def test_a_profile_spans_the_samples_and_not_the_largest_probe(reference):
    choice = choose_profile(reference, None)
    assert choice.sizes == {"batch": [1, 2, 3], "x_1": [2, 8, 20]}
    assert choice.values == {"offset": [[0], [4], [7]]} and choice.narrowed == ("batch", "x_1")


def test_bounds_and_max_batch_size_set_the_profile(reference):
    bounded = dataclasses.replace(SIGNATURE, axes=SIGNATURE.axes | {"x_1": Axis(2, 512, (2, 512))})
    choice = choose_profile(dataclasses.replace(reference, signature=bounded), 16)
    assert choice.sizes == {"batch": [1, 2, 16], "x_1": [2, 8, 512]} and not choice.narrowed
    with pytest.raises(InputError, match="a sample has a batch of 2"):
        choose_profile(reference, 1)


def test_the_seed_is_an_input_of_the_graph_that_tensorrt_reads_and_may_be_zero(tmp_path, reference):
    model = ir.load(Graph.parse(tmp_path, "(float[4] x) => (float[4] y) { y = RandomNormalLike(x) }").path)
    seed_draws(model)
    save_model(model, tmp_path / "seeded.onnx")
    graphs = (
        onnx.load(tmp_path / "seeded.onnx").graph,
        onnx.load_from_string(without_seed_default(tmp_path / "seeded.onnx")).graph,
    )
    assert [SEED in [each.name for each in graph.initializer] for graph in graphs] == [True, False]
    assert graphs[1].input == graphs[0].input
    for path in (*reference.golden, *(probe.path for probe in reference.checks)):
        write_case(path, Case(read_case(path).inputs | seeded(1)))
    signature = dataclasses.replace(SIGNATURE, inputs=(*SIGNATURE.inputs, TensorSpec(SEED, "int64", ())))
    assert choose_profile(dataclasses.replace(reference, signature=signature), None).values[SEED] == [[0], [1], [1]]


def test_an_input_outside_the_profile_is_named_with_the_fix():
    profile, inputs = {"batch": [1, 2, 4], "x_1": [2, 8, 20]}, {"x": noise(2, 21), "offset": np.array(0)}
    assert outside(inputs, SIGNATURE, profile).endswith('("x_1") in 2..20. Build it again with --dynamic x:1=MIN..MAX.')
    for point, shape in enumerate([(1, 2), (2, 8), (4, 20)]):
        fitted = resized(inputs, {name: each[point] for name, each in shapes_at(SIGNATURE, profile).items()})
        assert fitted["x"].shape == shape and outside(fitted, SIGNATURE, profile) is None


def test_int8_pairs_are_signed_symmetric_and_per_output_channel(tmp_path):
    text = """(float[n, 3, 4, 4] x) => (float[n, 7] y) {
        c = Conv(x, k)  f = Flatten(c)  m = MatMul(f, w)  y = Gemm<transB = 1>(m, g) }"""
    weights = {"k": noise(5, 3, 3, 3), "w": noise(20, 6), "g": noise(7, 6) * (np.arange(7) > 0)[:, None]}
    model, steps = ir.load(Graph.parse(tmp_path, text, **weights).path), dict.fromkeys("xfm", 0.1)
    int8_symmetric.quantize_layers(int8_symmetric.find_layers(model.graph, steps), steps)
    clean(model)
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    found = {}
    for node in (node for node in model.graph if node.op_type == "QuantizeLinear"):
        scale, zero = (value.const_value.numpy() for value in node.inputs[1:])
        assert zero.dtype == np.int8 and not zero.any() and scale.dtype == np.float32 and (scale > 0).all()
        found[node.inputs[0].name] = (scale.shape, node.attributes.get_int("axis"))
    assert found == {"k": ((5,), 0), "w": ((6,), 1), "g": ((7,), 0), **dict.fromkeys("xfm", ((), None))}
