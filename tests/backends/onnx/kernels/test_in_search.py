"""The kernels as a user meets them: in `optimize`, `load`, `doctor` and `package`."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

import modelport
from modelport.latency.prepare import _artifact_in
from modelport.runtime.bundle.manifest import read_manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.onnx.kernels import LIBRARY, usable_paths
from tests.build.deploy.served_bundle import package, read_config
from tests.driving import command
from tests.tiny_onnx import graph_model, weight

pytestmark = pytest.mark.slow

MIXED = "onnx-int8-kernels"


def samples(count, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((1, 40, 256), np.float32)} for _ in range(count)]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    nodes = [
        helper.make_node("LayerNormalization", ["x", "scale"], ["normed"]),
        helper.make_node("MatMul", ["normed", "up"], ["wide"]),
        helper.make_node("Relu", ["wide"], ["active"]),
        helper.make_node("MatMul", ["active", "down"], ["change"]),
        helper.make_node("Add", ["change", "x"], ["hidden_values"]),
    ]
    weights = {"scale": np.ones(256, np.float32), "up": weight(256, 2048), "down": weight(2048, 256) / 4}
    path = tmp_path_factory.mktemp("source") / "block.onnx"
    onnx.save(graph_model(nodes, {"x": ["batch", "length", 256]}, weights, ("hidden_values",)), path)
    return path


def search(source, output, given=None, **options):
    """Only the kernels' candidate and the exact ones are offered, so the result does not hang on a race."""
    from modelport.backends.onnx.plans import OnnxPlanner

    plans = OnnxPlanner.search_plans
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            OnnxPlanner, "search_plans", lambda self: (p for p in plans(self) if p.name in (MIXED, "onnx-fp32"))
        )
        patch.setattr("modelport.build.candidates.proposals.Proposals.tunings", lambda self, leader: ())
        given = given or samples(40)
        return modelport.optimize(source, given, output, to="onnx", precision="int8", budget=120, **options)


@pytest.fixture(scope="module")
def bundle(source):
    search(source, source.with_name("bundle"))
    return source.with_name("bundle")


def snr_db(source, answer):
    (inputs,) = samples(1, seed=7)
    (want,) = onnxruntime.InferenceSession(source).run(None, inputs)
    return 10 * np.log10(want.var() / np.square(answer(inputs) - want).mean())


def test_the_bundle_names_the_kernels_holds_no_library_and_has_a_standard_fallback(bundle, source):
    manifest = read_manifest(bundle)
    assert (manifest.default, manifest.fallback, manifest.format_version) == (MIXED, "onnx-fp32", 1)
    assert manifest.artifacts[0].options["kernels"] is True and manifest.artifacts[0].status == "verified"
    assert not list(bundle.rglob("*.so"))
    assert snr_db(source, lambda inputs: modelport.load(bundle)(**inputs)["hidden_values"]) > 30
    assert [_artifact_in(open_bundle(bundle), each).name for each in (False, True)] == ["onnx-fp32", MIXED]


def test_stock_onnx_runtime_opens_the_file(bundle, source):
    onnx.checker.check_model(bundle / MIXED / "forward.onnx", full_check=True)
    session = onnxruntime.InferenceSession(bundle / MIXED / "forward.onnx")
    assert snr_db(source, lambda inputs: session.run(None, inputs)[0]) > 30


@pytest.mark.parametrize("path", usable_paths())
def test_the_golden_vectors_replay_on_every_path(bundle, path, monkeypatch):
    monkeypatch.setenv("MODELPORT_KERNELS", path)
    command("verify", bundle)


def test_without_the_library_load_falls_back_and_says_why(bundle, source, monkeypatch):
    monkeypatch.setattr("modelport.runtime.engines.onnx.kernels.LIBRARY", LIBRARY.with_name("absent.so"))
    with pytest.warns(UserWarning, match=r"installed without its kernels.*Falling back to onnx-fp32"):
        assert modelport.load(bundle).artifact == "onnx-fp32"
    with pytest.warns(UserWarning, match="more slowly"):
        model = modelport.load(bundle, MIXED)
    assert snr_db(source, lambda inputs: model(**inputs)["hidden_values"]) > 30


def test_without_the_library_the_search_goes_on_and_doctor_says_what_that_costs(source, tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_KERNELS", "off")
    report = modelport.optimize(source, samples(4), tmp_path / "out", to="onnx", budget=20)
    skipped = next(each for each in report.candidates if each.name == "onnx-fp32-kernels")
    assert skipped.status == "skipped" and "switched off by MODELPORT_KERNELS" in skipped.reason
    assert "switched off" in json.loads(command("doctor", "--json").stdout)["kernels"]["missing"]


def test_a_path_that_the_cpu_lacks_is_one_clear_error(bundle, monkeypatch):
    monkeypatch.setenv("MODELPORT_KERNELS", "sse9")
    with pytest.raises(InputError, match=rf'"sse9", which this CPU cannot run. Use {usable_paths()[0]}'):
        modelport.load(bundle)


@pytest.mark.parametrize("thorough", [False, True])
def test_an_artifact_whose_functions_are_wrong_is_rejected(source, tmp_path, monkeypatch, thorough):
    from modelport.build.candidates.steps import Steps

    follow = Steps.follow

    def with_a_fault(self, *args):
        stored = follow(self, *args)
        model = onnx.load(stored.path)
        for node in (node for function in model.functions for node in function.node if node.op_type == "Clip"):
            node.op_type, node.input[:] = "Identity", node.input[:1]  # The ReLU is lost.
        if model.functions:
            onnx.save(model, stored.path)
        return stored

    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(Steps, "follow", with_a_fault)
    with pytest.raises(modelport.VerificationError, match=f"{MIXED} rejected: without modelport's kernels"):
        search(source, tmp_path / "out", thorough=thorough)


def test_package_serves_the_standard_artifact_unless_it_is_given_the_library(bundle, source, tmp_path):
    (model,) = package(bundle, tmp_path / "plain")
    assert model["artifact"] == "onnx-fp32" and "Add --kernels" in model["notes"][0]
    (model,) = package(bundle, tmp_path / "models", "--kernels")
    (library,) = read_config(tmp_path / "models/block_onnx").model_operations.op_library_filename
    assert (
        model["artifact"] == MIXED
        and model["max_batch_size"]
        and library.startswith(str(tmp_path / "models/block_onnx"))
    )
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(library)
    session = onnxruntime.InferenceSession(tmp_path / "models/block_onnx/1/model.onnx", options)
    (inputs,) = samples(1)
    assert np.array_equal(session.run(None, inputs)[0], modelport.load(bundle)(**inputs)["hidden_values"])
    assert package(bundle, tmp_path / "models", "--kernels")[0]["version"] == 2
    with pytest.raises(InputError, match="Drop --kernels"):
        package(bundle, tmp_path / "other", "--kernels", "--artifact", "onnx-fp32")
