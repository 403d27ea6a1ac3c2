import os
import subprocess
import sys
from pathlib import Path

import pytest

import modelport
from modelport.build.system.cache import Cache
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from tests.tiny_onnx import linear


def writing(content):
    return lambda folder: (folder / "file").write_bytes(content)


def test_digest_ignores_dict_order_and_tells_lookalikes_apart():
    assert digest({"a": 1, 2: Gate()}) == digest({2: Gate(), "a": 1})
    lookalikes = [1, 1.0, True, "1", Path("1"), [1], {1}, {"1": 1}, {1: 1}, None, Gate(), Gate(rtol=1)]
    assert len({digest(value) for value in lookalikes}) == len(lookalikes)
    assert digest("ab", "c") != digest("a", "bc")
    with pytest.raises(TypeError):
        digest(object())


def test_a_key_is_built_once_across_runs(tmp_path):
    first = Cache(tmp_path).fetch("../key", writing(b"one"))
    assert Cache(tmp_path).fetch("../key", writing(b"two")) == first
    assert (first / "file").read_bytes() == b"one"
    assert first.is_relative_to(tmp_path)


DAMAGE = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-1]),
    "emptied": lambda file: file.write_bytes(b""),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "missing": Path.unlink,
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", ["record.json", "weights", "*.inventory"])
def test_an_entry_with_a_damaged_file_is_built_again_once(tmp_path, name, damage):
    builds = []

    def build(folder):
        builds.append(folder)
        (folder / "record.json").write_text("{}")
        (folder / "files").mkdir()
        (folder / "files/weights").write_bytes(b"w" * 20_000)

    Cache(tmp_path).fetch("key", build)
    DAMAGE[damage](next(tmp_path.rglob(name)))
    entry = Cache(tmp_path).fetch("key", build)
    assert ((entry / "record.json").read_text(), (entry / "files/weights").read_bytes()) == ("{}", b"w" * 20_000)
    Cache(tmp_path).fetch("key", build)
    assert len(builds) == 2


def test_an_export_succeeds_after_every_file_in_the_cache_was_cut_short(tmp_path, monkeypatch):
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "cache"))
    source = linear(tmp_path / "model.onnx")
    modelport.export(source, None, tmp_path / "first", to="onnx", budget=1)
    files = [file for file in tmp_path.glob("cache/*/[0-9a-f]*/**/*") if file.is_file()]
    assert {file.suffix for file in files} >= {".json", ".npz", ".onnx"}
    for file in files:
        os.truncate(file, file.stat().st_size // 2)
    assert modelport.export(source, None, tmp_path / "second", to="onnx", budget=1).chosen == "onnx-fp32"


def test_a_build_that_raises_leaves_nothing(tmp_path):
    def build(folder):
        writing(b"half")(folder)
        raise KeyError

    cache = Cache(tmp_path)
    with pytest.raises(KeyError):
        cache.fetch("key", build)
    assert not list(tmp_path.rglob("file"))


def test_two_runs_building_one_key_do_not_mix(tmp_path):
    def overtaken(folder):
        (folder / "late").touch()
        Cache(tmp_path).fetch("key", writing(b"first"))

    assert [path.name for path in Cache(tmp_path).fetch("key", overtaken).iterdir()] == ["file"]


def test_trim_evicts_the_least_recently_used_that_no_run_holds(tmp_path):
    other, cache = Cache(tmp_path), Cache(tmp_path, max_bytes=300)
    folders = {key: cache.fetch(key, writing(b"x" * 100)) for key in ("held", "reused", "old", "new")}
    assert cache.trim() == 0
    other.fetch("held", writing(b""))
    for age, folder in enumerate(folders.values()):
        os.utime(folder, (age, age))
    cache.fetch("reused", writing(b""))
    cache.release()
    assert cache.trim() == 100
    assert [key for key, folder in folders.items() if not folder.exists()] == ["old"]
    assert cache.size() == 300


def test_clear_leaves_what_the_cache_did_not_make(tmp_path):
    mine = tmp_path / digest("looks like an entry")
    mine.mkdir()
    cache = Cache(tmp_path)
    cache.fetch("key", writing(b"12345"))
    assert (cache.clear(), cache.size()) == (5, 0)
    assert mine.exists()
    assert not list(tmp_path.rglob("*.inventory"))


def test_scratch_is_private_and_removed(tmp_path):
    with Cache(tmp_path).scratch() as folder:
        Cache(tmp_path).clear()
        assert folder.stat().st_mode & 0o777 == 0o700
    assert not folder.exists()


def test_a_killed_runs_scratch_and_holds_are_swept(tmp_path):
    script = (
        "import os, pathlib, sys; from modelport.build.system.cache import Cache\n"
        "cache = Cache(pathlib.Path(sys.argv[1])); cache.fetch('key', lambda f: (f / 'file').write_text('abc'))\n"
        "with cache.scratch() as folder: (folder / 'left').touch(); os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path])
    assert list(tmp_path.rglob("left"))
    assert Cache(tmp_path, max_bytes=0).trim() == 3
    assert not list(tmp_path.rglob("left"))


def test_an_unwritable_root_falls_back_to_a_temporary_folder(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache")
    folder = cache.fetch("key", writing(b"x"))
    assert (folder / "file").exists()
    del cache
    assert not folder.exists()


def test_root_and_cap_come_from_the_environment(tmp_path, monkeypatch):
    monkeypatch.delenv("MODELPORT_CACHE_DIR", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MODELPORT_CACHE_GB", "0.5")
    assert (Cache().root, Cache().max_bytes) == (tmp_path / "modelport", 500_000_000)
    monkeypatch.setenv("MODELPORT_CACHE_DIR", str(tmp_path / "own"))
    assert Cache().root == tmp_path / "own"
    monkeypatch.setenv("MODELPORT_CACHE_GB", "lots")
    with pytest.raises(InputError, match="MODELPORT_CACHE_GB"):
        Cache()
