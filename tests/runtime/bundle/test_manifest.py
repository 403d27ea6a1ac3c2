import dataclasses
import functools
import json
import math
import operator
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.manifest import MAX_MANIFEST_BYTES, check_files, read_manifest, write_manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError, ModelportError, VerificationError
from modelport.runtime.model.load import default_thread_count
from tests.runtime.bundle.stub_bundle import fill

FORMAT_1 = Path(__file__).with_name("manifest-format-1.json")


def write_edited(folder, keys, value):
    data = json.loads(FORMAT_1.read_text())
    functools.reduce(operator.getitem, keys[:-1], data)[keys[-1]] = value
    (folder / "manifest.json").write_text(json.dumps(data))


def places(data, above=()):
    children = data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ()
    for key, child in children:
        yield (*above, key)
        yield from places(child, (*above, key))


def test_a_manifest_written_in_format_1_stays_readable(tmp_path):
    written = fill(tmp_path)
    shutil.copy(FORMAT_1, tmp_path / "manifest.json")
    assert read_manifest(tmp_path) == dataclasses.replace(written, format_version=1)
    check_files(tmp_path, read_manifest(tmp_path))


def test_constants_survive_or_are_refused(tmp_path):
    manifest = fill(tmp_path)
    write_manifest(tmp_path, dataclasses.replace(manifest, constants={"floor": -math.inf, "ids": np.arange(2)}))
    assert read_manifest(tmp_path).constants == {"floor": -math.inf, "ids": [0, 1]}
    with pytest.raises(InputError, match="constant"):
        write_manifest(tmp_path, dataclasses.replace(manifest, constants={"odd": object()}))


def test_unknown_keys_are_ignored(tmp_path):
    write_edited(tmp_path, ("artifacts", 0, "added_later"), 1)
    assert read_manifest(tmp_path).default == "ov-int8"


@pytest.mark.parametrize(
    ("keys", "value", "said"),
    [
        (("format_version",), 7, "version 7.*Upgrade"),
        (("format_version",), "1", "format_version"),
        (("threads",), "many", "threads"),
        (("default",), "gone", "default artifact 'gone'"),
        (("fallback",), "gone", "fallback artifact 'gone'"),
        (("assets",), ["gone.txt"], "gone.txt"),
        (("artifacts", 1, "name"), "onnx", "same name"),
        (("artifacts", 0, "files"), {}, "no file for entry 'forward'"),
        (("artifacts", 0, "golden", 0, "entry"), "gone", "unknown entry 'gone'"),
        (("entries", "forward", "state"), {"y": "gone"}, "unknown tensor 'gone'"),
        (("entries", "forward", "signature", "axes"), {}, "axis 'batch'"),
        (("threads",), 0, "threads"),
        (("artifacts", 0, "options"), {"threads": "many"}, "options.threads"),
        (("artifacts", 0, "options"), {"profile": {"forward": {"batch": [1]}}}, "options.profile"),
        (("entries", "forward", "initial_state"), "../first.npz", "leaves the bundle"),
        (("entries", "forward", "signature", "inputs", 0, "dtype"), "f4,(", "unknown dtype"),
        (("entries", "forward", "signature", "axes", "batch", "max"), 0, "allows no size"),
        (("constants", "sos"), json.loads("[" * 100 + "]" * 100), "nested past"),
        (("files", "a/" * 2000 + "b"), "0", "32 levels"),
        *[(("files", path), "0", "leaves the bundle") for path in ("../x", "/x", "a/../../x", "..\\x", "C:x", "a\0")],
    ],
)
def test_a_bad_manifest_is_refused_by_name(tmp_path, keys, value, said):
    write_edited(tmp_path, keys, value)
    with pytest.raises(InputError, match=rf"manifest\.json.*{said}"):
        read_manifest(tmp_path)


@pytest.mark.parametrize("text", [None, b"", b'{"a', b"\xff", b"[]", b"[" * 100_000], ids=lambda text: str(text)[:9])
def test_a_missing_or_corrupt_manifest_is_refused_by_name(tmp_path, text):
    if text is not None:
        (tmp_path / "manifest.json").write_bytes(text)
    with pytest.raises(InputError, match=r"manifest\.json"):
        read_manifest(tmp_path)


def test_an_oversized_manifest_is_refused(tmp_path):
    with (tmp_path / "manifest.json").open("wb") as file:
        file.truncate(MAX_MANIFEST_BYTES + 1)
    with pytest.raises(InputError, match="limit"):
        read_manifest(tmp_path)


def test_a_flipped_byte_or_missing_file_is_named_where_it_is_checked(tmp_path):
    manifest = fill(tmp_path)
    (tmp_path / "ov-int8/forward.bin").write_bytes(b"weightz")
    check_files(tmp_path, manifest, only=["onnx", "ov", "golden/onnx.npz"])
    for only in (None, ["ov-int8"], ["ov-int8/"], ["ov-int8/forward.bin"]):
        with pytest.raises(VerificationError, match=r"ov-int8/forward\.bin.*checksum"):
            check_files(tmp_path, manifest, only)
    (tmp_path / "golden/onnx.npz").unlink()
    with pytest.raises(VerificationError, match=r"golden/onnx\.npz is missing"):
        check_files(tmp_path, manifest)


@pytest.mark.parametrize("linked", ["onnx", "onnx/forward.bin", "manifest.json"])
def test_a_link_out_of_the_folder_is_refused_even_with_the_right_content(tmp_path, linked):
    folder = tmp_path / "bundle"
    fill(folder)
    (folder / linked).symlink_to((folder / linked).rename(tmp_path / "outside"))
    with pytest.raises(InputError, match=f"{linked}.*link"):
        check_files(folder, read_manifest(folder))


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.sampled_from("a./\\\0\ud800é"), max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text("a./", max_size=3), inner, max_size=2),
    max_leaves=4,
)


def test_manifests_with_damaged_bytes_give_only_our_errors(tmp_path):
    fill(tmp_path)
    whole, rng, refused = (tmp_path / "manifest.json").read_bytes(), random.Random(0), 0
    for _ in range(600):
        at = rng.randrange(len(whole))
        put = rng.choice([b"", b"-", b"/", b"9" * 5000, b"e999", b"\\ud800", b"\\u0000", rng.randbytes(1)])
        (tmp_path / "manifest.json").write_bytes(whole[:at] + put + whole[at + rng.randrange(3) :])
        try:
            bundle = open_bundle(tmp_path)
            check_artifact(bundle, bundle.artifact(), with_golden=True)
            assert default_thread_count(bundle, bundle.artifact()) >= 1
        except ModelportError as error:
            refused += 1
            assert str(tmp_path) in str(error)
    assert refused > 300


def test_fuzzed_manifests_give_only_our_errors(tmp_path):
    fill(tmp_path)

    @settings(derandomize=True, database=None, deadline=None, max_examples=200)
    @given(st.sampled_from(list(places(json.loads(FORMAT_1.read_text())))), JSON)
    def check(keys, value):
        write_edited(tmp_path, keys, value)
        try:
            check_files(tmp_path, read_manifest(tmp_path))
        except ModelportError as error:
            assert str(tmp_path) in str(error)

    check()
