import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from modelport.build.system.bundles import check_destination, staged_bundle
from modelport.build.system.staging import staged_file
from modelport.runtime.bundle.manifest import check_files
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.system import swap
from tests.runtime.bundle.stub_bundle import fill


@pytest.fixture(params=["exchange", "two renames", "archive"])
def output(request, tmp_path, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(swap, "_exchange", lambda *paths: False)
    return tmp_path / "new é" / ("out.tar.gz" if request.param == "archive" else "out")


def write(output, weights, force=False):
    with staged_bundle(output, force) as folder:
        fill(folder, weights)


def weights_of(output):
    bundle = open_bundle(output)
    check_files(bundle.folder, bundle.manifest)
    return (bundle.folder / "onnx/forward.bin").read_bytes()


def test_a_bundle_is_replaced_only_with_force_and_nothing_is_left_beside_it(output):
    write(output, b"old")
    with pytest.raises(InputError, match="--force"):
        write(output, b"new")
    assert weights_of(output) == b"old"
    write(output, b"new", force=True)
    assert list(output.parent.iterdir()) == [output]
    assert weights_of(output) == b"new"


def test_a_failed_run_leaves_the_old_bundle_or_nothing(output, tmp_path):
    with pytest.raises(KeyboardInterrupt), staged_bundle(output, False):
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())
    write(output, b"old")
    with pytest.raises(InputError, match="out of disk space"), staged_bundle(output, True) as folder:
        fill(folder, b"new")
        raise OSError(errno.ENOSPC, "No space left on device")
    assert weights_of(output) == b"old"


def test_a_bundle_that_appeared_meanwhile_is_kept(output):
    with pytest.raises(InputError, match="--force"), staged_bundle(output, False) as folder:
        fill(folder, b"slow")
        write(output, b"quick")
    assert weights_of(output) == b"quick"


@pytest.mark.parametrize("name", ["out", "out.tar.gz"])
def test_racing_runs_leave_one_whole_bundle(tmp_path, name):
    versions = [bytes([number]) for number in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda weights: write(tmp_path / name, weights, force=True), versions))
    assert weights_of(tmp_path / name) in versions


@pytest.mark.parametrize("mine", ["out/thesis.tex", "out/manifest.json", "out", "out.tar.gz"])
def test_what_is_not_a_bundle_is_never_replaced(tmp_path, mine):
    (tmp_path / mine).parent.mkdir(exist_ok=True)
    (tmp_path / mine).write_text('{"format_version": 1}')
    with pytest.raises(InputError, match="not a bundle"):
        write(tmp_path / mine.split("/")[0], b"new", force=True)
    assert (tmp_path / mine).read_text() == '{"format_version": 1}'


def test_an_empty_folder_is_used_and_a_link_stays_a_link(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    write(tmp_path / "link", b"new")
    assert (tmp_path / "link").is_symlink()
    assert weights_of(tmp_path / "real") == b"new"


def test_destinations_that_cannot_work_are_refused_at_once(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="current folder"):
        check_destination(Path(), True)
    Path("file").touch()
    with pytest.raises(InputError, match="not a folder"):
        check_destination(Path("file/deep/out"), True)
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(InputError, match="not writable"):
        check_destination(Path("out"), True)


KILLED_BETWEEN_RENAMES = """
import os, pathlib, sys
from tests.runtime.bundle.stub_bundle import fill
from modelport.build.system import bundles
from modelport.runtime.system import swap
swap._exchange = lambda *paths: False
rename = pathlib.Path.rename
pathlib.Path.rename = lambda old, new: (rename(old, new), os.kill(os.getpid(), 9))
with bundles.staged_bundle(pathlib.Path(sys.argv[1]), True) as folder:
    fill(folder, b"killed")
"""


def test_a_kill_between_two_renames_is_repaired_and_its_leftovers_swept(tmp_path):
    output = tmp_path / "out"
    write(output, b"old")
    subprocess.run([sys.executable, "-c", KILLED_BETWEEN_RENAMES, output], cwd=Path(__file__).parents[3])
    assert not output.exists()
    assert weights_of(output) == b"old"
    write(output, b"new", force=True)
    assert list(tmp_path.iterdir()) == [output]


def test_a_staged_file_appears_whole_or_not_at_all(tmp_path):
    path = tmp_path / "new" / "out.npz"
    with staged_file(path) as staged:
        staged.write_text("old")
        assert staged.name == path.name and not path.exists()
    with pytest.raises(KeyError), staged_file(path) as staged:
        staged.write_text("half")
        raise KeyError
    assert [file.read_text() for file in path.parent.iterdir()] == ["old"]


def test_a_staged_file_never_replaces_a_folder_or_a_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path in (tmp_path, tmp_path / "pipe"):
        with pytest.raises(InputError, match="not an ordinary file"), staged_file(path):
            pass
