"""`optimize --like`: new weights are built as a bundle was, and pass the same gate."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from torch import nn

import modelport
from modelport.runtime.bundle.manifest import read_manifest
from tests.backends.huggingface.families import save_chat_model
from tests.driving import command, in_process, randn, write_model
from tests.tiny_onnx import graph_model, weight

MIXED = "onnx-int8-kernels"


def network(path, seed=0, width=256, cancels=False):
    """If it `cancels`, its second layer's result is the small difference of large terms, which int8 loses."""
    names = ["x", "a", "b", "c"]
    nodes = [helper.make_node("MatMul", [names[n], f"w{n}"], [f"p{n}"]) for n in range(3)]
    nodes = [node for n in range(3) for node in (nodes[n], helper.make_node("Relu", [f"p{n}"], [names[n + 1]]))]
    weights = {"w0": weight(64, width, seed=seed), "w1": weight(width, width, seed=seed + 1)}
    weights["w2"] = weight(width, 64, seed=seed + 2)
    if cancels:
        half = width // 2
        weights["w0"][:, half:] = weights["w0"][:, :half] + 0.02 * weight(64, half, seed=9)
        weights["w1"][half:] = -weights["w1"][:half]
    onnx.save(graph_model(nodes, {"x": ["batch", "length", 64]}, weights, ("c",)), path)
    return path


def samples(count=40, seed=0):
    rng = np.random.default_rng(seed)
    return [{"x": rng.standard_normal((1, 30, 64), np.float32)} for _ in range(count)]


def snr_db(source, bundle):
    (inputs,) = samples(1, seed=7)
    (want,) = onnxruntime.InferenceSession(source).run(None, inputs)
    return 10 * np.log10(want.var() / np.square(modelport.load(bundle)(**inputs)["c"] - want).mean())


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    options = {"precision": "int8", "with_kernels": True, "min_snr": 25, "static": "x:0"}
    modelport.export(network(folder / "old.onnx"), samples(), folder / "last week", **options)
    return folder / "last week"


def edited(old, folder, change):
    shutil.copytree(old, folder / "edited")
    manifest = json.loads((folder / "edited/manifest.json").read_text())
    change(manifest)
    (folder / "edited/manifest.json").write_text(json.dumps(manifest))
    return folder / "edited"


def test_export_writes_the_kernels_when_asked_and_inspect_shows_the_mix(old):
    (artifact,) = read_manifest(old).artifacts
    assert (artifact.name, artifact.options["kernels"]) == (MIXED, True)
    assert [layer.precision for layer in artifact.build.layers] == ["int8"] * 3
    shown = command("inspect", old).stdout
    assert "built by onnx-copy > int8-kernels" in shown and "layers: 3 in int8" in shown
    (listed,) = json.loads(command("inspect", old, "--json").stdout)["artifacts"]
    assert listed["build"]["entries"]["forward"]["passes"][0]["layers"][0]["name"] == "product 64 to 256"


def test_new_weights_are_built_the_same_way_with_the_same_settings_and_no_race(old, tmp_path):
    source = network(tmp_path / "new.onnx", seed=5)
    report = modelport.optimize(source, samples(), tmp_path / "out", like=old)
    assert (report.like.outcome, report.like.changed_layers, report.chosen) == ("repeated", 0, MIXED)
    assert report.like.before.layers == report.like.after.layers == {"int8": 3}
    assert {each.name: each.status for each in report.candidates} == {MIXED: "verified", "onnx-fp32": "verified"}
    manifest = read_manifest(tmp_path / "out")
    assert (manifest.gate.min_snr, manifest.fallback) == (25, "onnx-fp32")
    assert manifest.entries["forward"].signature.inputs[0].shape[0] == 1
    assert snr_db(source, tmp_path / "out") > 25
    assert "Built like last week" in (tmp_path / "out/report.html").read_text()


def test_a_mix_that_now_fails_is_repaired_and_the_repair_is_what_is_repeated_next(old, tmp_path):
    source = network(tmp_path / "new.onnx", cancels=True)
    report = modelport.optimize(source, samples(), tmp_path / "out", like=old)
    assert (report.like.outcome, report.chosen) == ("repaired", MIXED) and report.like.changed_layers
    assert snr_db(source, tmp_path / "out") > 25
    again = modelport.optimize(source, samples(), tmp_path / "out", like=tmp_path / "out", force=True)
    assert (again.like.outcome, again.like.after.layers) == ("repeated", report.like.after.layers)


def without_record(manifest):
    del manifest["artifacts"][0]["build"], manifest["settings"]


def without_settings(manifest):
    manifest["settings"] = {"to": ["onnx"]}


def with_unknown_step(manifest):
    manifest["artifacts"][0]["build"]["entries"]["forward"]["passes"][0]["step"] = "from-a-plugin"


@pytest.mark.parametrize(
    ("why", "width", "count", "options", "change"),
    [
        ("graph has changed", 128, 40, {}, None),
        ("rule", 256, 40, {"exact": True}, None),
        ("built for latency", 256, 40, {"objective": "size"}, None),
        ("the hold-out has", 256, 1, {}, without_settings),
        ("earlier release", 256, 40, {"to": "onnx"}, without_record),
        ("from-a-plugin", 256, 40, {}, with_unknown_step),
    ],
)
def test_it_searches_and_says_why(old, tmp_path, why, width, count, options, change):
    like = edited(old, tmp_path, change) if change else old
    source = network(tmp_path / "new.onnx", width=width)
    report = modelport.optimize(source, samples(count), tmp_path / "out", like=like, budget=20, **options)
    assert report.like.outcome == "searched" and why in report.like.reason
    assert read_manifest(tmp_path / "out").gate.min_snr == 25 and snr_db(source, tmp_path / "out") > 20


def test_bad_input_gets_one_error(old, tmp_path):
    source, out = network(tmp_path / "new.onnx"), tmp_path / "out"
    assert (
        "--like: there is no bundle"
        in command("optimize", source, "--like", tmp_path / "no", "-o", out, status=2).stderr
    )
    with pytest.raises(modelport.InputError, match="is for optimize"):
        modelport.export(source, samples(), out, like=old)
    with pytest.raises(modelport.InputError, match="is for export"):
        modelport.optimize(source, samples(), out, with_kernels=True)
    with pytest.raises(modelport.InputError, match=r"is verified, but now .* is unjudged .* Add samples"):
        modelport.optimize(source, None, out, like=old)
    damaged = edited(old, tmp_path, lambda manifest: manifest["settings"].update(static=7))
    with pytest.raises(modelport.InputError, match=r'"static" in .* is damaged'):
        modelport.optimize(source, samples(), out, like=damaged)
    assert not out.exists()


def test_a_repaired_route_is_taken_at_once_and_no_path_is_recorded(tmp_path):
    source = """
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.layer = nn.Linear(4, 4)

            def forward(self, x):
                return self.layer(x) if x.sum() > 0 else -self.layer(x)

        def get_model(seed: int = 0):
            torch.manual_seed(seed)
            return Net().eval()

        def get_samples():
            return [torch.ones(2, 4), -torch.ones(3, 4)]
    """
    path = write_model(tmp_path / "net.py", source)
    command("export", path, "--to", "onnx", "-o", tmp_path / "old")
    (step,) = read_manifest(tmp_path / "old").artifacts[0].build.entries["forward"].route
    assert step.options["repair"] == "python" and str(tmp_path) not in (tmp_path / "old/manifest.json").read_text()
    done = command("optimize", path, "--seed", 1, "--like", tmp_path / "old", "-o", tmp_path / "new")
    assert "Built like old, with no search" in done.stdout
    assert read_manifest(tmp_path / "new").artifacts[0].build.entries["forward"].route == (step,)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "precision"),
    [
        ("onnx", "int8"),
        ("onnx", "fp16"),
        ("openvino", "fp32"),
        ("openvino", "int8"),
        ("ts-trace", "int8"),
        ("pt2", "fp32"),
    ],
)
def test_every_kind_of_artifact_is_repeated(tmp_path, to, precision):
    def model(seed):
        torch.manual_seed(seed)
        return in_process(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 64)).eval())

    calls = randn(*[(20, 64)] * 20, name="input")
    first = modelport.export(model(0), calls, tmp_path / "old.tgz", to=to, precision=precision)
    report = modelport.optimize(model(1), calls, tmp_path / "new", like=tmp_path / "old.tgz")
    assert (report.like.outcome, report.chosen) == ("repeated", first.chosen)
    assert report.like.after.size_bytes == pytest.approx(report.like.before.size_bytes, rel=0.05)
    want = model(1)(**calls[0]).detach().numpy()
    np.testing.assert_allclose(*modelport.load(tmp_path / "new")(**calls[0]).values(), want, atol=0.05)


@pytest.mark.slow
def test_a_batch_job_may_be_built_like_its_own_output(old, tmp_path):
    shutil.copytree(old, tmp_path / "out")
    network(tmp_path / "new.onnx", seed=5)
    (tmp_path / "samples").mkdir()
    for number, each in enumerate(samples()):
        np.savez(tmp_path / f"samples/{number}.npz", **each)
    job = "{source: new.onnx, samples: samples, to: onnx, like: out, output: out, force: true}"
    (tmp_path / "jobs.yaml").write_text(f"jobs: [{job}]")
    command("batch", tmp_path / "jobs.yaml", "-o", tmp_path / "summary")
    assert "Built like out" in (tmp_path / "out/report.html").read_text()
    assert snr_db(tmp_path / "new.onnx", tmp_path / "out") > 25


@pytest.mark.slow
def test_a_language_models_mix_is_repeated(tmp_path):
    save_chat_model(tmp_path / "model")
    first = modelport.export(tmp_path / "model", None, tmp_path / "old", precision="int8", with_kernels=True, max_kl=1)
    report = modelport.optimize(tmp_path / "model", None, tmp_path / "new", like=tmp_path / "old")
    assert (report.like.outcome, report.chosen, report.like.changed_layers) == ("repeated", first.chosen, 0)
    assert report.like.after.layers and report.candidates[-1].generation.max_kl == 1
