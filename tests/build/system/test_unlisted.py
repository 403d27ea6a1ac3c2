"""Files that a bundle does not list outlast its replacement."""

import os

import pytest

from modelport.build.system import unlisted
from modelport.build.system.bundles import replace_manifest, staged_bundle
from modelport.recipes.folders import staged_saved_model
from modelport.runtime.bundle.archive import pack
from modelport.runtime.bundle.manifest import read_manifest, write_manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.system import swap
from tests.runtime.bundle.stub_bundle import fill

MINE = ("results.csv", ".notes", "onnx/mine.txt", "stale/mine.txt", "data/deep/manifest.json")


def write(output, weights, *more):
    with staged_bundle(output, force=True) as folder:
        manifest = fill(folder, weights)
        put(folder, *more, text="theirs")
        write_manifest(folder, manifest)
    return output


def put(folder, *names, text="mine"):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


@pytest.fixture(params=["exchange", "two renames"])
def output(request, tmp_path, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(swap, "_exchange", lambda *paths: False)
    return write(tmp_path / "out", b"old", "stale/listed.bin")


def test_files_links_and_folders_stay_in_place_through_two_replacements(output):
    put(output, *MINE)
    (output / "private").mkdir(mode=0o700)
    (output / "link").symlink_to("nowhere")
    with (output / "results.csv").open("a") as still_open:
        write(output, b"new")
        write(output, b"newer")
        still_open.write(", and more")
    assert [(output / name).read_text() for name in MINE] == ["mine, and more"] + ["mine"] * 4
    assert (output / "private").stat().st_mode & 0o777 == 0o700
    assert str((output / "link").readlink()) == "nowhere"
    assert (output / "onnx/forward.bin").read_bytes() == b"newer"
    assert not (output / "stale/listed.bin").exists()
    assert read_manifest(output).files.keys().isdisjoint(MINE)
    assert list(output.parent.iterdir()) == [output]


@pytest.mark.parametrize(("mine", "theirs"), [("a", "a"), ("a", "a/b"), ("a/b", "a")])
def test_a_file_in_the_new_bundles_way_is_named_and_nothing_changes(output, mine, theirs):
    put(output, mine)
    with pytest.raises(InputError, match=f"holds {mine}, which it does not list"):
        write(output, b"new", theirs)
    assert ((output / mine).read_text(), (output / "onnx/forward.bin").read_text()) == ("mine", "old")


def test_a_file_that_cannot_be_linked_is_named(output, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(1, "Operation not permitted")

    put(output, "results.csv")
    monkeypatch.setattr(os, "link", refuse)
    with pytest.raises(InputError, match=r"results\.csv.*not permitted"):
        write(output, b"new")
    assert (output / "results.csv").exists()


def test_a_file_that_is_saved_just_before_the_swap_is_kept(output, monkeypatch):
    def late(new, old):
        put(old, "late/results.csv")
        swap.replace_folder(new, old)

    monkeypatch.setattr(unlisted, "replace_folder", late)
    assert (write(output, b"new") / "late/results.csv").read_text() == "mine"


@pytest.mark.parametrize(("packed", "mine"), [("all/out", "out/results.csv"), ("all", ".notes")])
def test_an_archive_with_more_in_it_is_not_replaced_and_keeps_it_when_tuned(tmp_path, packed, mine):
    archive = tmp_path / "out.tar.gz"
    put(write(tmp_path / "all/out", b"old").parent, mine)
    pack(tmp_path / packed, archive)
    bundle = open_bundle(archive)
    replace_manifest(bundle, bundle.manifest)
    with pytest.raises(InputError, match=f"holds {mine.removeprefix('out/')},"):
        write(archive, b"new")


def test_a_saved_model_keeps_what_is_not_its_own(tmp_path):
    folder, mine = tmp_path / "saved", ("assets/notes.txt", "variables/backup.index", "debug/log")
    put(folder, "saved_model.pb", "variables/variables.data-00001-of-00002", "assets/vocab", *mine)
    with staged_saved_model(folder) as staged:
        put(staged, "saved_model.pb", "assets/vocab", text="new")
    found = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}
    assert found == {"saved_model.pb": "new", "assets/vocab": "new"} | dict.fromkeys(mine, "mine")
