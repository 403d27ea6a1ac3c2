"""`modelport tune`, on bundles that were built as if on another machine."""

import dataclasses
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import modelport
from modelport.build.tune.tune import tune
from modelport.runtime.bundle.manifest import read_manifest, write_manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.core.tensors import read_case
from modelport.runtime.system.cpu import Cpu, this_cpu
from tests.build.deploy.served_bundle import parse
from tests.build.targets.served_elsewhere import samples, two_layers
from tests.driving import command
from tests.tiny_onnx import linear

ELSEWHERE = Cpu("another", "x86_64", ())


def tuned(path):
    return tune(open_bundle(path), 1, 0.2, None, lambda _: None)


def rewrite(folder, **changes):
    """With the checksums of the files as they are now."""
    write_manifest(folder, dataclasses.replace(read_manifest(folder), **changes))


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    options = {"precision": "int8,fp32", "embed_holdout": True, "budget": 5}
    report = modelport.export(two_layers(folder / "m.onnx"), samples(), folder / "out", **options)
    assert any("holds your samples" in warning for warning in report.warnings)
    records = read_manifest(folder / "out").artifacts
    rewrite(folder / "out", artifacts=tuple(dataclasses.replace(each, verified_on=(ELSEWHERE,)) for each in records))
    return folder / "out"


@pytest.fixture
def bundle(built, tmp_path):
    return shutil.copytree(built, tmp_path / "out")


def go_wrong(bundle, name, value):
    """The artifact's answers to the row that has this value are zeros. No golden vector has that row."""
    model = onnx.load(path := bundle / name / "forward.onnx")
    next(node for node in model.graph.node if "y" in node.output).output[0] = "right"
    more = parse(
        "(float x) => (float y) { is_it = Equal(x, marked) counts = Cast<to = 1>(is_it) "
        "count = ReduceMax(counts, last) kept = Sub(whole, count) y = Mul(right, kept) }"
    )
    model.graph.node.extend(more.graph.node)
    constants = {"marked": value, "last": np.array([-1]), "whole": np.float32(1)}
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(a), key) for key, a in constants.items())
    onnx.save(model, path)
    rewrite(bundle)


def stored_value(bundle, *keys):
    found = json.loads((bundle / "holdout/record.json").read_text())["entries"][0]
    for key in keys:
        found = found[key]
    return read_case(bundle / "holdout" / found[0]["path"]).inputs["x"][0, 0]


def test_the_faster_artifact_becomes_the_default_with_the_base_install_alone(tmp_path):
    modelport.export(linear(tmp_path / "m.onnx"), None, folder := tmp_path / "out", budget=1)
    (folder / "slow").mkdir()
    linear(folder / "slow/forward.onnx", detour=2)
    (fast,) = read_manifest(folder).artifacts
    slow = dataclasses.replace(fast, name="slow", files={"forward": "slow/forward.onnx"}, verified_on=(ELSEWHERE,))
    absent = dataclasses.replace(fast, name="absent", runtime="from-a-plugin")
    rewrite(folder, default="slow", artifacts=(slow, absent, fast), objective=None)
    before = read_manifest(folder)
    found = json.loads(command("tune", folder, "--json", "--budget", 0.2).stdout)
    assert (found["previous"], found["chosen"], found["whole_gate"]) == ("slow", "onnx-fp32", False)
    assert [each["status"] for each in found["artifacts"]] == ["verified", "not-run", "verified"]
    after = read_manifest(folder)
    assert (after.files, after.format_version, after.tuned_on) == (before.files, 1, this_cpu())
    assert after.artifacts[0].verified_on == (ELSEWHERE, this_cpu())
    assert modelport.load(folder).artifact == "onnx-fp32"
    assert not list(folder.glob(".*"))


def test_an_archive_passes_the_whole_gate_and_is_replaced_whole(built, tmp_path):
    with tarfile.open(archive := tmp_path / "out.tar.gz", "w:gz", compresslevel=1) as packed:
        packed.add(built, "out")
    found = tuned(archive)
    assert found.whole_gate and {each.status for each in found.artifacts} == {"verified"}
    assert all(this_cpu() in each.verified_on for each in open_bundle(archive).manifest.artifacts)
    assert list(tmp_path.iterdir()) == [archive]


def test_the_gate_catches_what_the_golden_vectors_miss_and_load_then_refuses_it(bundle):
    go_wrong(bundle, "onnx-int8", stored_value(bundle, "lossy", "holdout"))
    assert modelport.load(bundle).artifact == "onnx-int8"
    found = tuned(bundle)
    assert (found.chosen, found.artifacts[0].status) == ("onnx-fp32", "rejected")
    assert modelport.load(bundle).artifact == "onnx-fp32"
    with pytest.raises(VerificationError, match="tune found onnx-int8 wrong"):
        modelport.load(bundle, "onnx-int8")


def test_if_nothing_passes_the_bundle_is_left_as_it_is(bundle):
    go_wrong(bundle, "onnx-int8", stored_value(bundle, "lossy", "holdout"))
    go_wrong(bundle, "onnx-fp32", stored_value(bundle, "checks"))
    before = (bundle / "manifest.json").read_bytes()
    done = command("tune", bundle, status=1)
    assert 'output "y" is wrong' in done.stdout and "left as it is" in done.stderr
    assert (bundle / "manifest.json").read_bytes() == before


def test_a_bundle_that_was_replaced_meanwhile_is_not_overwritten(bundle):
    opened = open_bundle(bundle)
    with pytest.raises(InputError, match="replaced in the meantime"):
        tune(opened, 1, 0.2, None, lambda step: step == "Timing" and rewrite(bundle, source="newer"))
    assert (read_manifest(bundle).source, read_manifest(bundle).tuned_on) == ("newer", None)


def test_a_stored_gate_that_reaches_outside_the_bundle_is_refused(bundle):
    record = bundle / "holdout/record.json"
    record.write_text(record.read_text().replace('"0.npz"', '"../../0.npz"'))
    rewrite(bundle)
    with pytest.raises(InputError, match="is damaged"):
        tuned(bundle)


def test_without_the_flag_no_sample_is_stored(tmp_path):
    modelport.export(two_layers(tmp_path / "m.onnx"), given := samples(2), tmp_path / "out", budget=1)
    stored = [read_case(path).inputs["x"] for path in (tmp_path / "out").rglob("*.npz")]
    assert stored and not any(np.isin(given[0]["x"][0], each).any() for each in stored)


def test_a_released_stored_gate_is_still_read(tmp_path):
    found = tuned(shutil.copy(Path(__file__).with_name("with-holdout.tar.gz"), tmp_path))
    assert found.whole_gate and [each.status for each in found.artifacts] == ["verified", "verified"]
