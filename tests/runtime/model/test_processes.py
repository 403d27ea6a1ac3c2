"""A loaded model in other processes than the one that loaded it. The conformance tests fork every format."""

import copy
import dataclasses
import multiprocessing
import operator
import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest

import modelport
from modelport.runtime.bundle.archive import pack
from modelport.runtime.bundle.manifest import read_manifest, write_manifest
from tests.tiny_onnx import linear, weight

EYE = np.eye(4, dtype=np.float32)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    modelport.export(linear(folder / "model.onnx"), None, folder / "out", to="onnx,openvino", budget=1)
    return folder / "out"


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "out")


def retrain(bundle):
    linear(bundle / "onnx-fp32/forward.onnx", seed=1)
    (bundle / "openvino-fp32/forward.bin").write_bytes(weight(4, 4, seed=1).tobytes())
    write_manifest(bundle, read_manifest(bundle))


def set_options(bundle, **options):
    manifest = read_manifest(bundle)
    artifacts = tuple(dataclasses.replace(each, options=options) for each in manifest.artifacts)
    write_manifest(bundle, dataclasses.replace(manifest, artifacts=artifacts))


def unpickled(data):
    return pickle.loads(data)  # noqa: S301


def assert_right(model):
    np.testing.assert_allclose(model(EYE)["y"], weight(4, 4), atol=1e-6)


def script(code, *arguments, **options):
    """The tests' own process holds too many libraries to be forked."""
    start = "import modelport, numpy as np, os, shutil, signal, sys\nx = np.eye(4, dtype='f')\n"
    command = [sys.executable, "-c", start + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


@pytest.mark.parametrize("path", ["out", "out.tar.gz"])
def test_a_pickle_keeps_the_artifact_and_its_threads_in_another_directory(bundle, path, monkeypatch):
    pack(bundle, bundle.with_name("out.tar.gz"))
    other = next(each.name for each in read_manifest(bundle).artifacts if each.name != read_manifest(bundle).default)
    monkeypatch.chdir(bundle.parent)
    model = modelport.load(path, other, threads=3)
    monkeypatch.chdir("/")
    data = pickle.dumps((model, model.entry("forward")))
    del model
    model, entry = unpickled(data)
    assert (model.artifact, model._runners.threads) == (other, 3)
    assert_right(model)
    del model
    assert_right(entry)


def test_a_copy_needs_no_files_and_has_its_own_constants(bundle):
    model = modelport.load(bundle)
    shutil.rmtree(bundle)
    copied = copy.deepcopy(model)
    copied.constants["mine"] = 1
    assert not model.constants
    assert_right(copied)
    assert_right(copy.deepcopy(model.entry("forward")))


def test_a_pickle_refuses_a_bundle_that_was_replaced(bundle):
    data = pickle.dumps(modelport.load(bundle))
    retrain(bundle)
    with pytest.raises(modelport.VerificationError, match="no longer the bundle"):
        unpickled(data)


def test_a_pickle_stays_with_its_bundle_when_a_link_moves_on(bundle, tmp_path):
    (link := tmp_path / "current").symlink_to(bundle)
    data = pickle.dumps(modelport.load(link))
    retrain(newer := shutil.copytree(bundle, tmp_path / "newer"))
    link.unlink()
    link.symlink_to(newer)
    assert_right(unpickled(data))


def test_a_spawned_pool_answers_and_tells_when_the_bundle_was_replaced(bundle):
    model = modelport.load(bundle, "onnx")
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert_right(lambda x: pool.apply_async(operator.call, (model, x)).get(60))
        retrain(bundle)
        with pytest.raises(modelport.VerificationError, match="no longer the bundle"):
            pool.apply_async(operator.call, (model, EYE)).get(60)


def test_a_child_reopens_streams_and_never_takes_a_newer_bundle_for_the_loaded_one(bundle, tmp_path):
    set_options(bundle, streams=2)
    retrain(newer := shutil.copytree(bundle, tmp_path / "newer"))
    code = """
models = [modelport.load(sys.argv[1], format, threads=4) for format in ("onnx", "openvino")]
wanted = models[0](x)["y"]
for _ in range(2):
    if not os.fork():
        signal.alarm(60)
        for model in models:
            print(np.allclose(model(x)["y"], wanted))
        sys.exit(0)
    assert os.wait()[1] == 0
    shutil.copytree(sys.argv[2], sys.argv[1], dirs_exist_ok=True)
"""
    assert script(code, bundle, newer) == ["True"] * 4


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_weights_that_are_overwritten_in_place_change_no_answer(bundle, format):
    model = modelport.load(bundle, format)
    for file in bundle.glob("*-fp32/*"):
        with file.open("r+b") as stream:
            stream.write(bytes(file.stat().st_size))
    assert_right(model)


@pytest.mark.parametrize("path", ["out", "out.tar.gz"])
def test_a_models_files_last_until_the_last_process_is_done(bundle, tmp_path, path):
    pack(bundle, tmp_path / "out.tar.gz")
    (temporary := tmp_path / "temporary").mkdir()
    code = """
model = modelport.load(sys.argv[1], "onnx", threads=2)
folder, (parent_ended, parent_alive) = model._bundle.folder, os.pipe()
if not os.fork():
    sys.exit(0)
os.wait()
print(folder.exists(), flush=True)
if not os.fork():
    os.close(parent_alive)
    os.read(parent_ended, 1)
    print(folder.exists(), model(x)["y"].shape)
"""
    said = script(code, tmp_path / path, env=os.environ | {"TMPDIR": str(temporary)})
    assert said == ["True", "True (4, 4)"]
    assert not list(temporary.glob("*modelport*"))
