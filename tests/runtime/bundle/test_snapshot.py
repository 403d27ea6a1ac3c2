"""Nothing that happens to a bundle's folder reaches a loaded model. The runtime is a stub that reads its file late."""

import dataclasses
import gc
import os
import shutil
import subprocess
import sys
from importlib import metadata

import numpy as np
import pytest

import modelport
from modelport.build.system.bundles import staged_bundle
from modelport.runtime.bundle import snapshot
from modelport.runtime.bundle.manifest import (
    ArtifactRecord,
    EntryRecord,
    Golden,
    Manifest,
    read_manifest,
    write_manifest,
)
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, write_case
from modelport.runtime.model import runners
from modelport.runtime.model.load import open_checked
from modelport.runtime.system.cpu import this_cpu
from tests.runtime.bundle.stub_bundle import SIGNATURE

ONES = np.ones((1, 4), np.float32)


def open_stub(artifact, entry, signature, threads):
    return lambda inputs: [inputs["x"] * float(artifact.files[entry].read_text())]


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr(runners, "open_runner", open_stub)
    monkeypatch.setattr(snapshot, "_lasting_assets", {})
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def write(output, gain):
    """Its artifacts multiply by `gain`, which is also its label and its initial state."""
    with staged_bundle(output, force=True) as folder:
        artifacts = []
        for name in ("fast", "exact", "assets"):
            (folder / name).mkdir()
        for name in ("fast", "exact"):
            (folder / name / "gain").write_text(str(gain))
            files, golden = {"forward": f"{name}/gain"}, (Golden("forward", "golden.npz"),)
            artifacts.append(ArtifactRecord(name, "pt2", "fp32", "pt2", "verified", files, {}, golden, (this_cpu(),)))
        (folder / "assets/label").write_text(str(gain))
        write_case(folder / "golden.npz", Case({"x": ONES}, {"y": gain * ONES}))
        write_case(folder / "state.npz", Case({"x": gain * ONES}))
        entries = {"forward": EntryRecord(SIGNATURE, {"y": "x"}, "state.npz")}
        versions = {"torch": metadata.version("torch")}
        manifest = Manifest(
            1,
            "m.py",
            "fast",
            "exact",
            entries,
            tuple(artifacts),
            Gate(),
            1,
            this_cpu(),
            versions,
            {},
            ("assets/label",),
        )
        write_manifest(folder, manifest)
    return output


def gains_of(model):
    return model(ONES)["y"][0, 0], model.stream()()["y"][0, 0] ** 0.5, float(model.assets["label"].read_text())


def replace(bundle):
    write(bundle, 3)


def overwrite_in_place(bundle):
    shutil.copytree(write(bundle.with_name("other"), 3), bundle, dirs_exist_ok=True)


@pytest.mark.parametrize("change", [replace, overwrite_in_place, shutil.rmtree])
def test_weights_state_and_assets_stay_as_they_were_loaded(tmp_path, change):
    model = modelport.load(write(tmp_path / "out", 2))
    change(tmp_path / "out")
    assert gains_of(model) == (2, 2, 2)


@pytest.mark.parametrize("files_before", range(3))
def test_a_swap_in_the_middle_of_load_gives_the_new_model_whole(tmp_path, monkeypatch, files_before):
    bundle, opened, open_listed = write(tmp_path / "out", 2), [], snapshot.open_listed

    def swapping(folder, name):
        if len(opened) == files_before:
            replace(bundle)
        opened.append(name)
        return open_listed(folder, name)

    monkeypatch.setattr(snapshot, "open_listed", swapping)
    assert gains_of(modelport.load(bundle)) == (3, 3, 3)


def test_the_copies_go_with_the_model_but_an_assets_path_outlives_it(tmp_path, temporary):
    bundle = write(tmp_path / "out", 2)
    modelport.load(bundle)
    gc.collect()
    assert not list(temporary.iterdir())
    label = modelport.load(bundle).assets["label"]
    gc.collect()
    assert label.read_text() == "2"
    assert not list(temporary.rglob("gain"))


def test_the_copies_of_a_killed_worker_are_removed_when_its_parent_ends(tmp_path, temporary):
    code = """
import os, sys
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.bundle.snapshot import snapshot_of
bundle = open_bundle(sys.argv[1])
ours = snapshot_of(bundle, bundle.artifact(), False)
if not os.fork():
    theirs = snapshot_of(bundle, bundle.artifact(), False)
    os.kill(os.getpid(), 9)
os.wait()
print(len(os.listdir(os.environ["TMPDIR"])))
"""
    assert subprocess.check_output([sys.executable, "-c", code, write(tmp_path / "out", 2)]) == b"2\n"
    assert not list(temporary.iterdir())


@pytest.mark.parametrize(
    ("change", "is_large"), [(replace, True), (shutil.rmtree, True), (overwrite_in_place, False), (replace, False)]
)
def test_a_pinned_artifact_opens_later_as_it_was(tmp_path, monkeypatch, change, is_large):
    if is_large:
        monkeypatch.setattr(snapshot, "_COPIED_WHEN_PINNED_BYTES", 0)
    held = modelport.load(write(tmp_path / "out", 2))._bundle
    held.pin(held.artifact("exact"))
    assert (held.folder / "exact").exists() != is_large
    change(tmp_path / "out")
    assert gains_of(open_checked(held, held.artifact("exact"), 1, with_golden=True)) == (2, 2, 2)


def test_a_large_pinned_file_that_was_overwritten_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(snapshot, "_COPIED_WHEN_PINNED_BYTES", 0)
    held = modelport.load(write(tmp_path / "out", 2))._bundle
    held.pin(held.artifact("exact"))
    overwrite_in_place(tmp_path / "out")
    with pytest.raises(modelport.VerificationError, match="checksum"):
        open_checked(held, held.artifact("exact"), 1, with_golden=False)


def test_a_file_of_several_chunks_is_copied_whole(tmp_path):
    bundle, data = write(tmp_path / "out", 2), os.urandom(9 << 20)
    (bundle / "fast/weights").write_bytes(data)
    write_manifest(bundle, read_manifest(bundle))
    model = modelport.load(bundle)
    assert (model._bundle.folder / "fast/weights").read_bytes() == data


def test_with_no_temporary_folder_the_model_loads_in_place_and_says_so(tmp_path, monkeypatch, temporary):
    temporary.rmdir()
    monkeypatch.setattr(snapshot, "_PLACES", ())
    with pytest.warns(UserWarning, match="must not change"):
        assert modelport.load(write(tmp_path / "out", 2))(ONES)["y"][0, 0] == 2


def test_after_an_upgrade_of_the_runtime_the_golden_vectors_are_replayed(tmp_path):
    bundle = write(tmp_path / "out", 2)
    (bundle / "fast/gain").write_text("5")  # As if the new runtime computed it wrongly.
    manifest = write_manifest(bundle, read_manifest(bundle))
    assert modelport.load(bundle).artifact == "fast"
    write_manifest(bundle, dataclasses.replace(manifest, versions={"torch": "1.0"}))
    with pytest.warns(UserWarning, match="Falling back to exact"):
        assert modelport.load(bundle).artifact == "exact"
    with pytest.raises(modelport.VerificationError, match="differs"):
        modelport.load(bundle, "fast")
