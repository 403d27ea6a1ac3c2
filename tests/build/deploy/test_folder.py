"""`package --for folder`, run with nothing but its own requirements."""

import json
import shutil
import subprocess
import sys
import venv
from importlib import metadata

import numpy as np
import pytest
import transformers

import modelport
from modelport.build.deploy.requirements import pinned_requirements
from modelport.runtime.bundle.manifest import check_files, read_manifest
from modelport.runtime.engines.table import engine_of
from tests.backends.onnx.kernels.test_in_search import MIXED, search
from tests.build.targets.served_elsewhere import two_layers
from tests.driving import command
from tests.runtime.server.test_serve import ask, serving
from tests.runtime.tasks.tiny_models import TEXTS, bert

CALL = """
import json, numpy, modelport
from modelport.runtime.engines.onnx import kernels

model = modelport.load("bundle")
print(json.dumps([model.artifact, model(numpy.ones((3, 128), "f"))["y"].tolist(), str(kernels.LIBRARY)]))
"""


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def with_kernels(tmp_path_factory):
    """A bundle with an artifact on the kernels, its fallback, and its hold-out."""
    folder = tmp_path_factory.mktemp("kernels")
    two_layers(folder / "m.onnx")
    samples = [{"x": x} for x in np.random.default_rng(0).standard_normal((100, 4, 128), np.float32)]
    search(folder / "m.onnx", folder / "out", samples, threads=1, embed_holdout=True)
    return folder / "out"


def test_it_holds_the_artifact_its_kernels_and_the_run_time_half_and_no_more(with_kernels, tmp_path):
    done = command("package", with_kernels, "--for", "folder", "-o", tmp_path / "app", "--artifact", MIXED)
    assert "python -m modelport serve bundle" in done.stdout and "Dockerfile was not run" in done.stdout
    app = tmp_path / "app"
    assert {path.name for path in app.iterdir()} == {"bundle", "modelport", "requirements.txt", "Dockerfile"}
    assert {path.name for path in (app / "bundle").iterdir()} == {"manifest.json", "golden", MIXED}
    assert {path.name for path in (app / "modelport").iterdir() if path.is_dir()} == {"runtime", "__pycache__"}
    assert {path.name for path in (app / "modelport/runtime/engines").iterdir() if path.is_dir()} == {
        "onnx",
        "__pycache__",
    }
    check_files(app / "bundle", read_manifest(app / "bundle"))
    pins = dict(line.split("==") for line in (app / "requirements.txt").read_text().splitlines())
    assert {"onnxruntime", "numpy", "pydantic-core"} <= pins.keys()
    assert not {"onnx", "onnx-ir", "sympy", "torch", "tokenizers", "modelport"} & pins.keys()

    moved = app.rename(tmp_path / "moved")
    done = subprocess.run([sys.executable, "-W", "error", "-c", CALL], cwd=moved, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    artifact, answer, library = json.loads(done.stdout)
    assert artifact == MIXED and library.startswith(str(moved))
    assert answer == modelport.load(with_kernels, artifact)(np.ones((3, 128), "f"))["y"].tolist()


def test_the_default_artifact_comes_with_its_fallback_and_never_with_the_samples(with_kernels, tmp_path):
    found = json.loads(command("package", with_kernels, "--for", "folder", "-o", tmp_path / "app", "--json").stdout)
    whole, packed = read_manifest(with_kernels), read_manifest(tmp_path / "app/bundle")
    assert found["artifacts"] == [MIXED, "onnx-fp32"]
    assert (packed.default, packed.fallback, packed.holdout) == (whole.default, whole.fallback, None)
    assert whole.holdout and not [name for name in files_in(tmp_path / "app") if "holdout" in name]


def test_it_replaces_only_its_own_files_and_only_when_told(with_kernels, tmp_path):
    arguments = ("package", with_kernels, "--for", "folder", "-o")
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs/Dockerfile").write_text("mine")
    assert "left alone" in command(*arguments, tmp_path / "theirs", "--force", status=2).stderr
    command(*arguments, tmp_path / "app")
    (tmp_path / "app/compose.yaml").write_text("mine")
    assert "--force" in command(*arguments, tmp_path / "app", status=2).stderr
    command(*arguments, tmp_path / "app", "--force")
    assert [(tmp_path / name).read_text() for name in ("app/compose.yaml", "theirs/Dockerfile")] == ["mine"] * 2
    assert "is for Triton" in command(*arguments, tmp_path / "other", "--kernels", status=2).stderr


def test_a_pin_names_the_build_whose_dependencies_were_listed(with_kernels):
    pins = pinned_requirements(read_manifest(with_kernels), [engine_of("torchscript")])
    assert f"torch=={metadata.version('torch')}" in pins


def test_a_damaged_bundle_gives_no_folder(with_kernels, tmp_path):
    bundle = shutil.copytree(with_kernels, tmp_path / "bundle")
    (bundle / read_manifest(bundle).default / "forward.onnx").write_bytes(b"cut")
    assert "damaged" in command("package", bundle, "--for", "folder", "-o", tmp_path / "app", status=1).stderr
    assert not (tmp_path / "app").exists()


@pytest.mark.slow
def test_a_text_bundle_serves_in_a_fresh_environment_of_at_most_200_mb(tmp_path):
    source = bert(tmp_path / "bert", transformers.BertForSequenceClassification)
    modelport.export(source, None, tmp_path / "out", budget=1)
    command("package", tmp_path / "out", "--for", "folder", "-o", tmp_path / "app")
    venv.create(tmp_path / "env")
    python, requirements = tmp_path / "env/bin/python", tmp_path / "app/requirements.txt"
    pip = [sys.executable, "-m", "pip", "--quiet", "--python", python]
    subprocess.run([*pip, "install", "--no-deps", "-r", requirements], check=True)
    assert sum(path.stat().st_size for path in (tmp_path / "env/lib").rglob("*") if path.is_file()) <= 200e6

    assert "--port" in subprocess.check_output(
        [python, "-m", "modelport", "serve", "-h"], cwd=tmp_path / "app", text=True
    )
    with serving("bundle", python=python, cwd=tmp_path / "app", env={"PATH": ""}) as server:
        status, answer = ask(server, "/predict", {"inputs": TEXTS[0]})
    (got,), (wanted,) = (
        json.loads(answer)["outputs"],
        transformers.pipeline("text-classification", str(source))(TEXTS[0]),
    )
    assert (status, got["label"], got["score"]) == (200, wanted["label"], pytest.approx(wanted["score"], abs=1e-4))
