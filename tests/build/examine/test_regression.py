import json

import numpy as np
import pytest

import modelport
from tests.driving import command
from tests.tiny_onnx import linear

pytestmark = pytest.mark.slow


def bundle(folder, name, /, options=None, **model):
    modelport.export(
        linear(folder / f"{name}.onnx", **model), None, folder / name, budget=1, threads=1, **options or {}
    )
    return folder / name


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    return bundle(tmp_path_factory.mktemp("old"), "old")


def changes(new, old, *flags, status):
    done = command("verify", new, "--against", old, "--budget", 0.5, "--json", *flags, status=status)
    found = json.loads(done.stdout)["against"]
    return {part: " ".join(found[part]) for part in ("signature", "outputs", "speed") if found[part]}


def test_a_rebuilt_bundle_passes_though_its_axis_has_another_name(old, tmp_path):
    assert changes(bundle(tmp_path, "new", batch="rows"), old, "--max-slowdown", 3, status=0) == {}


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        ({"name": "input"}, {}, "the inputs of forward changed"),
        ({"output": "scores"}, {}, "the outputs of forward changed"),
        ({}, {"dynamic": "x:0=1..8"}, "from (batch 1..) to (batch 1..8)"),
    ],
)
def test_a_changed_signature_fails(model, options, words, old, tmp_path):
    assert words in changes(bundle(tmp_path, "new", options, **model), old, status=1)["signature"]


def test_changed_outputs_fail(old, tmp_path):
    found = changes(bundle(tmp_path, "new", seed=1), old, "--max-slowdown", 3, status=1)
    assert list(found) == ["outputs"]
    assert 'the output "y" of forward changed' in found["outputs"]


def test_a_slowdown_fails_and_a_speed_up_does_not(old, tmp_path):
    slow = bundle(tmp_path, "new", detour=8)  # It does 250,000 times the work.
    assert list(changes(slow, old, status=1)) == ["speed"]
    assert changes(old, slow, status=0) == {}


def test_a_lossy_artifact_is_held_to_the_snr_on_samples(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).standard_normal((64, 4), np.float32))
    exact, half, other = (
        bundle(tmp_path, name, {"precision": precision}, seed=seed)
        for name, precision, seed in (("exact", "fp32", 0), ("half", "fp16", 0), ("other", "fp16", 1))
    )
    flags = "--samples", tmp_path / "x.npy", "--max-slowdown", 100
    assert changes(half, exact, *flags, status=0) == {}
    assert "dB SNR" in changes(other, half, *flags, status=1)["outputs"]
