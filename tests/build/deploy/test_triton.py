"""Packaging, judged by Triton's own schema and by the files as their runtimes read them. No model is run."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper
from tritonclient.grpc import model_config_pb2

from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.engines.tensorrt.plan_ports import Port, Ports, write_ports
from tests.build.deploy.served_bundle import package, parse, ports, read_config, write_bundle

ROWS = """(float[batch, n] x, int64[batch] ids) => (float[batch, n] y, int64[batch] "ids.out")
    { y = Relu(x)  "ids.out" = Identity(ids) }"""
PLAIN = "(float[batch, 4] x) => (float[batch, 4] y) { y = Relu(x) }"
CARRYING = """(float[batch, 4] x, float[batch, 4] h) => (float[batch, 4] y, float[batch, 4] next)
    { next = Add(x, h)  y = Relu(next) }"""
CACHING = """(float[1, 4] x, float[past, 4] cache, int64 offset) => (float[1, 4] y, float[m, 4] z, int64 after) {
    y = Relu(x)  z = Concat<axis = 0>(cache, x)  one = Constant<value = int64 {1}>()  after = Add(offset, one) }"""


@pytest.fixture
def repository(tmp_path):
    return tmp_path / "models é"


def tree(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


def assert_agrees_with_the_graph(model):
    """As the ONNX Runtime backend checks it: by name, and by the shapes that ONNX Runtime gives."""
    config, file = read_config(model), model / "1/model.onnx"
    session = onnxruntime.InferenceSession(file / "model.onnx" if file.is_dir() else file)
    lead, states = [-1] * bool(config.max_batch_size), config.sequence_batching.state
    for listed, side, actual in (
        (config.input, "input_name", session.get_inputs()),
        (config.output, "output_name", session.get_outputs()),
    ):
        declared = {p.name: [*lead, *(p.reshape.shape if p.HasField("reshape") else p.dims)] for p in listed}
        declared |= {getattr(state, side): [*lead, *state.dims] for state in states}
        assert declared == {p.name: [size if isinstance(size, int) else -1 for size in p.shape] for p in actual}
        assert all(port.dims for port in listed)
    return config


def test_rows_are_batched_under_the_graphs_own_names(tmp_path, repository):
    (model,) = package(write_bundle(tmp_path / "b", parse(ROWS)), repository, "--max-batch-size", 8)
    config = assert_agrees_with_the_graph(repository / "net")
    assert (config.name, config.backend, config.max_batch_size) == ("net", "onnxruntime", 8)
    assert (
        config.HasField("dynamic_batching")
        and config.instance_group[0].kind == model_config_pb2.ModelInstanceGroup.KIND_CPU
    )
    assert ports(config.output) == [("y", "TYPE_FP32", [-1]), ("ids.out", "TYPE_INT64", [1])]
    assert model["outputs"] == {"y": "y", "ids": "ids.out"}
    assert tree(repository) == ["net/1/model.onnx", "net/config.pbtxt"]
    assert (repository / "net/1/model.onnx").read_bytes() == (tmp_path / "b/a/0.onnx").read_bytes()


@pytest.mark.parametrize(
    ("graph", "why"),
    [
        ("(float[batch, 4] x) => (float[4, batch] y) { y = Transpose(x) }", '"y" does not lead'),
        ("(float[batch, batch] x) => (float[batch, batch] y) { y = Relu(x) }", "twice"),
        ("(float[batch, 4] x) => (float y) { y = ReduceSum<keepdims = 0>(x) }", '"y" does not lead'),
    ],
)
def test_what_does_not_lead_with_the_batch_is_not_batched(tmp_path, repository, graph, why):
    bundle = write_bundle(tmp_path / "b", parse(graph))
    with pytest.raises(InputError, match=why):
        package(bundle, repository, "--max-batch-size", 8)
    assert not repository.exists()
    assert why in " ".join(package(bundle, repository)[0]["notes"])
    config = assert_agrees_with_the_graph(repository / "net")
    assert config.max_batch_size == 0 and not config.HasField("dynamic_batching")


def test_rows_that_cannot_be_checked_are_batched_only_when_asked(tmp_path, repository):
    (model,) = package(write_bundle(tmp_path / "b", parse(PLAIN)), repository)
    assert model["max_batch_size"] == 0 and "cannot be checked" in model["notes"][0]


def test_state_is_kept_by_the_server_and_starts_from_the_bundles(tmp_path, repository):
    first = {"h": np.arange(4, dtype=np.float32)[None]}
    bundle = write_bundle(tmp_path / "b", parse(CARRYING), state={"next": "h"}, first=first)
    package(bundle, repository, "--max-batch-size", 4)
    config = assert_agrees_with_the_graph(repository / "net")
    (state,) = config.sequence_batching.state
    assert [port.name for port in (*config.input, *config.output)] == ["x", "y"]
    assert (state.input_name, state.output_name, state.initial_state[0].dims) == ("h", "next", [4])
    stored = np.fromfile(repository / "net/initial_state" / state.initial_state[0].data_file, "<f4")
    assert stored.tolist() == [0, 1, 2, 3]


def caching_bundle(folder, past):
    first = {"cache": np.zeros((past, 4), np.float32), "offset": np.array(3)}
    return write_bundle(folder, parse(CACHING), state={"z": "cache", "after": "offset"}, first=first)


@pytest.mark.parametrize("past", [0, 2])
def test_state_that_triton_would_start_at_another_size_is_left_to_the_client(tmp_path, repository, past):
    (model,) = package(caching_bundle(tmp_path / "b", past), repository)
    config = assert_agrees_with_the_graph(repository / "net")
    assert [port.name for port in config.input] == ["x", "cache", "offset"]
    assert not config.HasField("sequence_batching")
    assert any(f'"cache" starts with shape [{past}, 4]' in note for note in model["notes"])


def test_a_growing_cache_and_a_scalar_offset_are_state_and_are_not_crossed(tmp_path, repository):
    package(caching_bundle(tmp_path / "b", 1), repository)
    states = assert_agrees_with_the_graph(repository / "net").sequence_batching.state
    onnx.checker.check_model(repository / "net/1/model.onnx", full_check=True)
    cache, offset = (state.initial_state[0] for state in states)
    assert (cache.dims, cache.zero_data, offset.dims) == ([1, 4], True, [1])
    assert np.fromfile(repository / "net/initial_state" / offset.data_file, "<i8").tolist() == [3]
    by_order = zip(sorted(s.input_name for s in states), sorted(s.output_name for s in states), strict=True)
    assert set(by_order) == {(state.input_name, state.output_name) for state in states}


def test_hostile_names_stay_text(tmp_path, repository):
    name, model = '"} backend: "python" # <b>\\n\'\né=', parse(PLAIN)
    model.graph.input[0].name = model.graph.node[0].input[0] = name
    models = package(write_bundle(tmp_path / "b", model, entries=("../up", name)), repository)
    assert sorted(path.name for path in repository.iterdir()) == sorted(each["model"] for each in models)
    for each in models:
        config = assert_agrees_with_the_graph(repository / each["model"])
        assert (config.name, config.backend, config.input[0].name) == (each["model"], "onnxruntime", name)


def test_weights_beside_the_graph_make_a_folder(tmp_path, repository):
    model = parse("(float[batch, 512] x) => (float[batch, 512] y) { y = Mul(x, w) }")
    model.graph.initializer.append(numpy_helper.from_array(np.ones(512, np.float32), "w"))

    def save(path):
        onnx.save(model, path, save_as_external_data=True, location="0.onnx.data")

    package(write_bundle(tmp_path / "b", model, save=save), repository)
    assert tree(repository / "net/1") == ["model.onnx/0.onnx.data", "model.onnx/model.onnx"]
    assert_agrees_with_the_graph(repository / "net")


def test_a_version_is_added_and_a_tuned_config_is_kept(tmp_path, repository):
    bundle, config = write_bundle(tmp_path / "b", parse(PLAIN)), repository / "net/config.pbtxt"
    package(bundle, repository)
    config.write_text(tuned := config.read_text() + "version_policy { all {} }\n")
    assert [package(bundle, repository, *flags)[0]["version"] for flags in ((), ("--version", 9), ())] == [2, 9, 10]
    with pytest.raises(InputError, match="version 2 already"):
        package(bundle, repository, "--version", 2, "--force")
    assert config.read_text() == tuned and len(tree(repository)) == 5


def test_a_live_repository_never_holds_a_folder_that_is_no_model(tmp_path, repository, monkeypatch):
    bundle, seen = write_bundle(tmp_path / "b", parse(PLAIN)), set()
    package(bundle, repository)
    monkeypatch.setattr(os, "fsync", lambda _: seen.update(path.name for path in repository.iterdir()))
    package(bundle, repository)
    assert seen == {"net"} and (repository / "net/2").is_dir()


def test_another_signature_needs_force_and_keeps_old_versions(tmp_path, repository):
    package(write_bundle(tmp_path / "b", parse(PLAIN)), repository)
    other = write_bundle(tmp_path / "c", parse(ROWS))
    with pytest.raises(InputError, match="--force"):
        package(other, repository)
    assert len(read_config(repository / "net").input) == 1 and len(tree(repository)) == 2
    package(other, repository, "--force")
    assert len(read_config(repository / "net").input) == 2
    assert tree(repository) == ["net/1/model.onnx", "net/2/model.onnx", "net/config.pbtxt"]


def test_one_refused_entry_leaves_the_repository_as_it_was(tmp_path, repository):
    (repository / "net_dec").mkdir(parents=True)
    (repository / "net_dec/notes.txt").write_text("mine")
    with pytest.raises(InputError, match="left alone"):
        package(write_bundle(tmp_path / "b", parse(PLAIN), entries=("enc", "dec")), repository, "--force")
    assert tree(repository) == ["net_dec/notes.txt"]


def test_a_damaged_bundle_is_not_packaged(tmp_path, repository):
    bundle = write_bundle(tmp_path / "b", parse(PLAIN))
    (bundle / "a/0.onnx").write_bytes(b"other")
    with pytest.raises(VerificationError, match=r"a/0\.onnx"):
        package(bundle, repository)


@pytest.mark.parametrize(
    ("format", "options", "why"),
    [("tflite", {}, "no TFLite"), ("pt2", {}, "AOTInductor"), ("ts-script", {"methods": {"forward": "step"}}, "step")],
)
def test_what_triton_cannot_serve_is_refused_with_the_reason(tmp_path, repository, format, options, why):
    with pytest.raises(InputError, match=why):
        package(write_bundle(tmp_path / "b", parse(PLAIN), format, options=options), repository)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["b"]


def test_a_plan_is_batched_up_to_its_profile_on_the_gpu(tmp_path, repository):
    def save(path):
        path.write_bytes(b"plan")
        write_ports(path, Ports((Port("x", "float32", (-1, 4)),), (Port("y", "float32", (-1, 4)),)))

    options = {"device": "cuda", "profile": {"forward": {"batch": [1, 2, 6]}}}
    bundle = write_bundle(tmp_path / "b", parse(PLAIN), "trt", save=save, options=options)
    with pytest.raises(InputError, match="at most 6"):
        package(bundle, repository, "--max-batch-size", 7)
    package(bundle, repository, "--max-batch-size", 6)
    config = read_config(repository / "net")
    assert (config.platform, config.instance_group[0].kind) == (
        "tensorrt_plan",
        model_config_pb2.ModelInstanceGroup.KIND_GPU,
    )
    assert tree(repository / "net/1") == ["model.plan"] and ports(config.input) == [("x", "TYPE_FP32", [4])]


def test_a_backend_without_state_leaves_it_to_the_client(tmp_path, repository):
    def save(path):
        (path / "variables").mkdir(parents=True)
        for name in ("saved_model.pb", "variables/variables.index"):
            (path / name).write_bytes(b"graph")

    bundle = write_bundle(tmp_path / "b", parse(CARRYING), "tf-savedmodel", state={"next": "h"}, save=save)
    (model,) = package(bundle, repository)
    config = read_config(repository / "net")
    assert not config.HasField("sequence_batching") and [port.name for port in config.input] == ["x", "h"]
    assert any('send back "next" as "h"' in note for note in model["notes"])
    assert config.parameters["TF_SIGNATURE_DEF"].string_value == "serving_default"
    assert tree(repository / "net/1/model.savedmodel") == ["saved_model.pb", "variables/variables.index"]


def test_openvino_is_served_under_the_names_that_it_shows(tmp_path, repository):
    import openvino

    def save(path):
        openvino.save_model(openvino.Core().read_model(parse(ROWS).SerializeToString()), path)

    package(write_bundle(tmp_path / "b", parse(ROWS), "openvino", save=save), repository)
    config, model = read_config(repository / "net"), openvino.Core().read_model(repository / "net/1/model.xml")
    assert [port.name for port in config.input] == [port.get_any_name() for port in model.inputs]
    assert [port.name for port in config.output] == [port.get_any_name() for port in model.outputs]
    assert (config.backend, config.max_batch_size, config.input[0].dims) == ("openvino", 0, [-1, -1])
    assert tree(repository / "net/1") == ["model.bin", "model.xml"]


def test_openvino_is_left_no_bounded_dimension_for_which_its_backend_would_refuse_minus_one(tmp_path, repository):
    import openvino

    graph = parse(
        "(float[n, 3] x, float[m] z) => (float[k, 3] y, float[m] w) <int64[1] from = {0}, int64[1] to = {5}> "
        "{ y = Slice(x, from, to) w = Relu(z) }"
    )
    model = openvino.Core().read_model(graph.SerializeToString())
    model.reshape({"z": "[1..9]"})
    assert [str(port.get_partial_shape()) for port in model.outputs] == ["[..5,3]", "[1..9]"]
    package(write_bundle(tmp_path / "b", graph, "openvino", save=lambda p: openvino.save_model(model, p)), repository)
    config, served = read_config(repository / "net"), openvino.Core().read_model(repository / "net/1/model.xml")
    for port, listed in zip((*served.inputs, *served.outputs), (*config.input, *config.output), strict=True):
        assert port.get_any_name() == listed.name
        assert [size.get_max_length() for size in port.get_partial_shape()] == listed.dims
    x = np.arange(21, dtype=np.float32).reshape(7, 3)
    outputs = openvino.Core().compile_model(served, "CPU")({"x": x, "z": np.float32([-1, 2])})
    assert (outputs["y"].tolist(), outputs["w"].tolist()) == (x[:5].tolist(), [0, 2])
