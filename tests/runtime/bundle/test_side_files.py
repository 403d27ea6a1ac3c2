"""What a runtime would read besides the file that it is given. Each bundle is refused before a runtime opens it."""

import contextlib
import random
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import external_data_helper, helper, numpy_helper

import modelport
from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.manifest import write_manifest
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.engines.onnx.locations import external_locations
from tests.build.deploy.served_bundle import parse, write_bundle

GRAPH = "(float[4] x) => (float[4] y) { y = Relu(x) }"


def outside_tensor(location):
    tensor = numpy_helper.from_array(np.ones(4, np.float32), "w")
    external_data_helper.set_external_data(tensor, location)
    tensor.ClearField("raw_data")
    return tensor


def with_weights(location, place="initializer"):
    model, tensor = parse(GRAPH), outside_tensor(location)
    constant = helper.make_node("Constant", [], ["c"], value=tensor)
    if place == "initializer":
        model.graph.initializer.append(tensor)
    elif place == "sparse":
        model.graph.sparse_initializer.add().values.CopyFrom(tensor)
    elif place == "function":
        model.functions.add().node.append(constant)
    else:
        model.graph.node.append(
            helper.make_node("If", ["x"], ["z"], then_branch=helper.make_graph([constant], "g", [], []))
        )
    return model


def bundle_of(folder, model, format="onnx"):
    return write_bundle(folder, model, format, save=lambda path: path.write_bytes(model.SerializeToString()))


def listing_all(folder):
    write_manifest(folder, open_bundle(folder).manifest)
    return open_bundle(folder)


@pytest.mark.parametrize("place", ["initializer", "sparse", "function", "subgraph"])
@pytest.mark.parametrize("location", ["../../weights", "/weights", "..\\weights"])
def test_external_data_that_leaves_the_bundle_is_refused(tmp_path, location, place):
    with pytest.raises(modelport.InputError, match=r"a/0\.onnx.*weights.*leaves"):
        modelport.load(bundle_of(tmp_path / "b", with_weights(location, place)))


@pytest.mark.parametrize(("format", "side"), [("onnx", "weights"), ("openvino", "0.bin"), ("trt", "0.plan.json")])
def test_a_side_file_has_to_be_listed_whole_and_no_link_out(tmp_path, format, side):
    folder = bundle_of(tmp_path / "b", with_weights(side), format)
    (folder / "a" / side).write_bytes(bytes(16))
    with pytest.raises(modelport.VerificationError, match=f"a/{side}.*not in the bundle's manifest"):
        modelport.load(folder)
    bundle = listing_all(folder)
    check_artifact(bundle, bundle.artifact(), with_golden=True)
    (folder / "a" / side).write_bytes(b"\1" + bytes(15))
    with pytest.raises(modelport.VerificationError, match=f"a/{side}.*checksum"):
        modelport.load(folder)
    (folder / "a" / side).symlink_to((folder / "a" / side).rename(tmp_path / "elsewhere"))
    with pytest.raises(modelport.InputError, match=f"a/{side}.*link"):
        modelport.load(folder)


def test_a_folder_linked_into_a_savedmodel_is_refused(tmp_path):
    def save(path):
        path.mkdir()
        (path / "saved_model.pb").write_bytes(b"graph")

    folder = write_bundle(tmp_path / "b", parse(GRAPH), "tf-savedmodel", save=save)
    (tmp_path / "elsewhere").mkdir()
    (folder / "a/0.savedmodel/variables").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(modelport.VerificationError, match="variables"):
        modelport.load(folder)


def test_an_artifact_at_the_top_of_the_bundle_is_checked_too(tmp_path):
    folder = bundle_of(tmp_path / "b", parse(GRAPH))
    (folder / "manifest.json").write_text((folder / "manifest.json").read_text().replace("a/0.onnx", "0.onnx"))
    (folder / "0.onnx").write_bytes(b"other")
    with pytest.raises(modelport.VerificationError, match=r"0\.onnx.*checksum"):
        modelport.load(folder)


def test_a_changed_initial_state_is_refused(tmp_path):
    folder = write_bundle(tmp_path / "b", parse(GRAPH), state={"y": "x"}, first={"x": np.zeros(4, np.float32)})
    (folder / "first.npz").write_bytes(b"other")
    with pytest.raises(modelport.VerificationError, match=r"first\.npz.*checksum"):
        modelport.load(folder)


def test_a_damaged_graph_is_refused_or_read_as_protobuf_reads_it(tmp_path):
    whole, rng, path, parsed = with_weights("weights").SerializeToString(), random.Random(0), tmp_path / "m.onnx", 0
    for _ in range(1500):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.randrange(256)
        path.write_bytes(data)
        with contextlib.suppress(ValueError):
            found, wanted = external_locations(path), None
            with contextlib.suppress(Exception):
                tensors = onnx.ModelProto.FromString(bytes(data)).graph.initializer
                wanted = {pair.value for t in tensors for pair in t.external_data if pair.key == "location"}
            if wanted is not None and all(isinstance(name, str) for name in wanted):
                parsed += 1
                assert found == wanted
    assert parsed > 300


def test_checking_needs_no_onnx_package(tmp_path):
    folder = bundle_of(tmp_path / "b", with_weights("../weights"))
    code = (
        "import contextlib, sys, modelport\n"
        "with contextlib.suppress(modelport.InputError): modelport.load(sys.argv[1])\n"
        "print({'onnx', 'onnx_ir', 'onnxruntime', 'google.protobuf'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True).stdout == "set()\n"
