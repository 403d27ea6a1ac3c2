import json
import shutil

import numpy as np
import pytest

from tests.backends.paddle.running import NETWORKS, exported, needs_lite, script, statuses
from tests.driving import ROOT, command, fork_after_loading


def assert_forks(bundle, artifact, ways):
    (spec,) = json.loads((bundle / "manifest.json").read_text())["entries"]["forward"]["signature"]["inputs"]
    shape = [8, *(size if isinstance(size, int) else 32 for size in spec["shape"][1:])]
    images = np.random.default_rng(0).standard_normal(shape, np.float32)
    fork_after_loading(bundle, {spec["name"]: images}, artifact, ways, bundle.parent)


@pytest.mark.parametrize("kind", ["mobilenet", "resnet", "detector"])
def test_a_network_exports_in_fp32_and_int8(kind, tmp_path):
    flags = "--kind", kind, "--colours", "--to", "paddle", "--precision", "fp32,int8"
    found = exported(NETWORKS, tmp_path / "out", *flags)
    assert statuses(found) == {"paddle-fp32": "verified", "paddle-int8": "verified"}
    assert 20 < min(each["snr_db"] for each in found["paddle-int8"]["fidelity"]) < 100
    assert kind == "detector" or found["paddle-int8"]["size_bytes"] < 0.5 * found["paddle-fp32"]["size_bytes"]
    assert sorted(path.name for path in (tmp_path / "out" / found["paddle-fp32"]["path"]).iterdir()) == [
        "model.pdiparams",
        "model.pdmodel",
    ]
    if kind == "mobilenet":
        assert_forks(tmp_path / "out", "paddle-fp32", "parent,call")


def test_an_int8_mix_is_repeated(tmp_path):
    flags = "--kind", "detector", "--colours"
    exported(NETWORKS, tmp_path / "old", *flags, "--to", "paddle", "--precision", "int8")
    done = command("optimize", NETWORKS, *flags, "--like", tmp_path / "old", "-o", tmp_path / "new", "--json")
    like = json.loads(done.stdout)["like"]
    assert (like["outcome"], like["changed_layers"], like["after"]["artifact"]) == ("repeated", 0, "paddle-int8")


def test_a_branch_on_values_survives_in_every_format_and_the_callers_layer_is_left_alone(tmp_path):
    script(
        """
        model = networks.Limiter()
        modelport.export(model, networks.get_samples("limiter"), "out", to="paddle,onnx,openvino", budget=5)
        assert model.training and model.dropout.training and paddle.in_dynamic_mode()
        model.eval()
        for artifact in ("paddle", "onnx", "openvino"):
            loaded = modelport.load("out", artifact)
            for scale in (1, 100):
                x = scale * np.random.randn(3, 17, 8).astype("float32")
                for got, wanted in zip(loaded(x=x).values(), model(paddle.to_tensor(x)), strict=True):
                    np.testing.assert_allclose(got, wanted.numpy(), atol=1e-4)
        """,
        tmp_path,
    )


def test_a_program_of_assorted_operators_is_rewritten_as_pdmodel(tmp_path):
    found = exported(NETWORKS, tmp_path / "out", "--kind", "assorted", "--to", "paddle")["paddle-fp32"]
    assert (found["status"], found["steps"][-1]) == ("verified", "rewritten as .pdmodel")


def test_only_the_layer_that_int8_would_ruin_stays_in_float(tmp_path):
    flags = "--kind", "touchy", "--to", "paddle", "--precision", "int8"
    untrained = "--min-agreement", "0.9", "--min-snr", "15"  # Some of its channels hardly move, and each one counts.
    found = exported(NETWORKS, tmp_path / "out", *flags, *untrained)
    assert (found["paddle-int8"]["status"], found["paddle-int8"]["steps"][-1]) == ("verified", "4 of 5 layers in int8")


def test_what_keeps_a_program_from_int8_is_named(tmp_path):
    flags = "--kind", "limiter", "--to", "paddle", "--precision", "int8"
    assert "control flow" in exported(NETWORKS, tmp_path / "out", *flags, status=1)["paddle-int8"]["reason"]


def test_a_random_layer_is_refused(tmp_path):
    done = command("export", NETWORKS, "--kind", "noisy", "--to", "paddle", "-o", tmp_path / "out", status=1)
    assert "random at inference" in done.stderr


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("säved models")
    script(
        """
        import contextlib, os
        from paddle.static import InputSpec
        samples = networks.get_samples("detector")
        specs = {name: InputSpec([None, *array.shape[1:]], name=name) for name, array in samples[0].items()}
        for name, guard in (("new", contextlib.nullcontext), ("old", paddle.pir_utils.DygraphOldIrGuard)):
            paddle.seed(0)
            model = networks.Detector(paddle.nn.functional.hardsigmoid)  # Paddle 3 cannot trace sigmoid in the old way.
            model.eval()
            with guard():
                paddle.jit.save(model, f"{name}/inference", [specs])
        os.mkdir("samples")
        for number, sample in enumerate(samples):
            np.savez(f"samples/{number}.npz", **sample)
        """,
        folder,
    )
    return folder


@pytest.mark.parametrize("source", ["old/inference.pdmodel", "new"])
def test_both_kinds_of_saved_model_reach_onnx_and_int8(source, saved, tmp_path):
    flags = "--samples", saved / "samples", "--to", "paddle,onnx", "--precision", "fp32,int8"
    untrained = "--min-agreement", "0.98"  # Its scores crowd around the threshold, and near ties count.
    found = exported(saved / source, tmp_path / "out", *flags, *untrained)
    assert set(statuses(found).values()) == {"verified"}
    assert len(found) == 4
    assert json.loads(command("verify", tmp_path / "out", "--json").stdout)["ok"]


@pytest.mark.parametrize("source", ["old/inference", "new/inference.pdiparams"])
def test_inspect_reads_a_saved_model(source, saved):
    found = json.loads(command("inspect", saved / source, "--json").stdout)
    inputs = {spec["name"]: spec["shape"] for spec in found["entries"]["forward"]["inputs"]}
    assert inputs["image"][1:] == [3, 32, 32]
    assert found["artifacts"][0]["operators"]["conv2d"] == 3


@pytest.mark.parametrize(
    ("kind", "damaged", "keep", "words"),
    [
        ("old", "inference.pdmodel", 300, "truncated or not a Paddle program"),
        ("new", "inference.json", 300, "truncated or not a Paddle program"),
        ("old", "inference.pdiparams", 300, "is whole"),
        ("new", "inference.pdiparams", None, "is missing"),
    ],
)
def test_a_damaged_model_is_named(kind, damaged, keep, words, saved, tmp_path):
    file = shutil.copytree(saved / kind, tmp_path / "model") / damaged
    file.write_bytes(file.read_bytes()[:keep]) if keep else file.unlink()
    done = command("export", tmp_path / "model", "--to", "onnx", "-o", tmp_path / "out", status=2)
    assert words in done.stderr
    assert damaged in done.stderr


@needs_lite
@pytest.mark.parametrize(("kind", "out_type"), [("mobilenet", "naive_buffer"), ("detector", "protobuf")])
def test_an_x86_lite_build_is_run_and_verified(kind, out_type, tmp_path):
    flags = "--kind", kind, "--to", "paddle-lite", "--valid-targets", "x86", "--optimize-out-type", out_type
    assert statuses(exported(NETWORKS, tmp_path / "out", *flags)) == {"paddle-lite-fp32": "verified"}
    assert "reproduces its golden vectors" in command("verify", tmp_path / "out").stdout
    if kind == "mobilenet":
        assert_forks(tmp_path / "out", "paddle-lite", "parent,call,pool")


@needs_lite
def test_arm_files_are_written_but_never_run(saved, tmp_path):
    flags = "--samples", saved / "samples", "--to", "paddle-lite", "--precision", "fp32,fp16,int8"
    found = exported(saved / "new", tmp_path / "out", *flags)
    assert statuses(found) == {f"paddle-lite-{each}": "not-run" for each in ("fp32", "fp16", "int8")}
    assert all((tmp_path / "out" / each["path"] / "model.nb").stat().st_size for each in found.values())
    assert "built for arm" in command("run", tmp_path / "out", "--samples", saved / "samples", status=2).stderr


def test_lite_without_its_environment_names_the_command(tmp_path, monkeypatch):
    monkeypatch.delenv("MODELPORT_PADDLE_LITE", raising=False)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    done = command("export", NETWORKS, "--to", "paddle-lite", "-o", tmp_path / "out", status=2)
    assert "modelport env paddle-lite" in done.stderr


def test_paddle_is_not_imported_after_tensorflow(monkeypatch):
    import sys

    from modelport.runtime.core.errors import InputError
    from modelport.runtime.engines.paddle.files import require_paddle

    monkeypatch.setitem(sys.modules, "tensorflow", sys.modules.get("tensorflow", sys))
    with pytest.raises(InputError, match="after TensorFlow"):
        require_paddle("This")


def test_an_empty_batch_that_onednn_refuses_changes_no_later_answer(tmp_path):
    exported(ROOT / "examples/paddle_detector.py", tmp_path / "out", "--to", "paddle", "--precision", "int8")
    script(
        """
        model, size = modelport.load("out"), np.full((2, 2), 64, "f")
        inputs = {"image": np.random.default_rng(0).random((2, 3, 64, 64), "f"), "im_shape": size, "scale_factor": size}
        before = model(inputs)["bbox"]
        assert len(model({name: array[:0] for name, array in inputs.items()})["bbox"]) == 0
        assert np.array_equal(model(inputs)["bbox"], before)
        """,
        tmp_path,
    )
