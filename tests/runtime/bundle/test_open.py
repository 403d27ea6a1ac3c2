import contextlib
import gzip
import io
import random
import tarfile
import tempfile
import zlib

import pytest

from modelport.runtime.bundle import archive
from modelport.runtime.bundle.manifest import check_files
from modelport.runtime.bundle.open import is_bundle, open_bundle
from modelport.runtime.core.errors import InputError
from tests.runtime.bundle.stub_bundle import fill


@pytest.fixture
def folder(tmp_path):
    fill(tmp_path / "out")
    return tmp_path / "out"


@pytest.fixture
def packed(tmp_path, monkeypatch):
    (tmp_path / "temp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temp"))
    yield tmp_path / "out.tar.gz"
    assert not list((tmp_path / "temp").iterdir())


def member(name, **fields):
    info = tarfile.TarInfo(name)
    for field, value in fields.items():
        setattr(info, field, value)
    return info.tobuf()


def test_an_artifact_is_found_by_default_name_or_unambiguous_format(folder):
    bundle = open_bundle(str(folder))
    assert [bundle.artifact(name).name for name in (None, "ov-fp32", "onnx")] == ["ov-int8", "ov-fp32", "onnx"]
    with pytest.raises(InputError, match=r"several.*: ov-fp32, ov-int8"):
        bundle.artifact("openvino")
    with pytest.raises(InputError, match=r'no artifact "trt".*: onnx, ov-fp32, ov-int8'):
        bundle.artifact("trt")


def test_other_paths_are_not_bundles(folder):
    for path in (folder / "absent", folder / "onnx", folder / "onnx/forward.bin", folder / "manifest.json"):
        assert not is_bundle(path)
        with pytest.raises(InputError, match=path.name):
            open_bundle(path)


def test_an_archive_is_unpacked_for_as_long_as_its_bundle_lives(folder, packed):
    archive.pack(folder, packed)
    bundle = open_bundle(packed)
    check_files(bundle.folder, bundle.manifest)
    unpacked = bundle.folder
    del bundle
    assert not unpacked.exists()


@pytest.mark.parametrize("top", [".", "out", "./out"])
def test_a_bundle_packed_with_tar_opens(folder, packed, top):
    with tarfile.open(packed, "w:gz") as tar:
        tar.add(folder, top)
    assert is_bundle(packed)
    assert open_bundle(packed).manifest == open_bundle(folder).manifest


def test_a_backup_that_holds_a_bundle_among_other_things_is_not_one(folder, packed):
    with tarfile.open(packed, "w:gz") as tar:
        tar.add(folder, "out")
        tar.addfile(tarfile.TarInfo("thesis.tex"), io.BytesIO())
    assert not is_bundle(packed)


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (member("../escaped"), "leaves the bundle"),
        (member("a/" * 40 + "b"), "too deep"),
        (member("link", type=tarfile.SYMTYPE, linkname=".."), "link"),
        (member("link", type=tarfile.LNKTYPE, linkname="../other"), "link"),
        (member("pipe", type=tarfile.FIFOTYPE), "special file"),
        (member("a") * 2, "twice"),
        (member("huge", size=1 << 32), "expands past"),
        (member("header", type=tarfile.XHDTYPE, size=1 << 32) + bytes(1 << 20), "belongs to no file"),
        (member("d", type=tarfile.DIRTYPE) * (archive.MAX_MEMBERS + 1), "members"),
        (member("a"), "no manifest"),
        (member("manifest.json"), "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_archive_is_refused_by_name(packed, content, said):
    packed.write_bytes(gzip.compress(content + bytes(1024), 1))
    with pytest.raises(InputError, match=rf"out\.tar\.gz.*{said}"):
        open_bundle(packed)


def test_weights_that_compress_past_the_limit_still_make_a_readable_archive(tmp_path, packed, monkeypatch):
    monkeypatch.setattr(archive, "FREE_EXPANSION_BYTES", 0)
    fill(tmp_path / "zeros", bytes(1 << 20))
    archive.pack(tmp_path / "zeros", packed)
    assert open_bundle(packed).manifest.default


def test_a_truncated_or_flipped_archive_is_refused_by_name(folder, packed):
    archive.pack(folder, packed)
    whole, rng = packed.read_bytes(), random.Random(0)
    for place in [len(whole) - 5, *rng.sample(range(10, len(whole) - 10), 40)]:
        for content in (whole[:place], whole[:place] + bytes([whole[place] ^ 0xFF]) + whole[place + 1 :]):
            with contextlib.suppress(EOFError, OSError, zlib.error):
                if gzip.decompress(content) == gzip.decompress(whole):
                    continue  # In a run of zeros, a copy from another distance gives the same bytes.
            packed.write_bytes(content)
            with pytest.raises(InputError, match=r"out\.tar\.gz"):
                open_bundle(packed)
