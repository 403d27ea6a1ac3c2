import hashlib

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from modelport.backends.onnx.kernels.operators import Arithmetic
from modelport.latency import int8, regressor
from modelport.latency.bench import Timed, steady
from modelport.latency.builder import write_noise
from modelport.latency.graph import Sessions, fix_shapes
from modelport.latency.lowering import as_expected, in_every_precision
from modelport.latency.networks import OWN_THEMES, THEMES, random_network
from modelport.latency.own_operators import in_arithmetic
from modelport.latency.reference import Pace, reference_networks
from modelport.runtime.engines.onnx.kernels import chosen_path
from tests.tiny_onnx import convolutional, graph_model, weight


def kernels(model, **shapes):
    fix_shapes(model, shapes)
    return Sessions(1, blocked=False).kernels(model)[:-1]


def test_kernels_are_the_fused_ones_and_nothing_is_run(monkeypatch):
    monkeypatch.delattr(onnxruntime.InferenceSession.__mro__[1], "run")
    first, second = kernels(convolutional(), x=[2, 16, 10, 10])
    assert (first.kind, first.sizes["activation"], first.sizes["work"]) == ("Conv.spatial", 1, 2 * 100 * 32 * 16 * 9)
    assert (second.kind, second.sizes["written"]) == ("Conv.depthwise", 4 * 2 * 32 * 25)


def test_arithmetic_on_sizes_is_folded_away():
    nodes = [
        helper.make_node("Shape", ["x"], ["rows"], end=1),
        helper.make_node("Concat", ["rows", "rest"], ["shape"], axis=0),
        helper.make_node("Reshape", ["x", "shape"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["y"]),
    ]
    found = kernels(graph_model(nodes, {"x": ["n", 4, 8]}, {"rest": [-1], "w": weight(32, 64)}), x=[5, 4, 8])
    assert [(each.kind, each.doubt) for each in found] == [("View", False), ("MatMul.weights", False)]
    assert found[1].sizes["work"] == 5 * 32 * 64


@pytest.mark.parametrize("equation", ["abik,abjk->abij", "...ik,...jk->...ij", "a...ik, a...jk -> aji..."])
def test_an_einsum_is_sized_as_the_product_that_it_is(equation):
    node = helper.make_node("Einsum", ["x", "z"], ["y"], equation=equation)
    (found,) = kernels(graph_model([node], {"x": [2, 3, 5, 7], "z": [2, 3, 11, 7]}, {}))
    assert [found.sizes[name] for name in ("moves", "rows", "depth", "columns")] == [6, 5, 7, 11]


def test_a_fourier_transform_is_more_work_at_a_length_that_is_no_power_of_two():
    def work(length):
        node = helper.make_node("STFT", ["x", "hop", "window"], ["y"])
        (found,) = kernels(graph_model([node], {"x": [1, length + 900, 1]}, {"hop": 100, "window": weight(length)}))
        return found.sizes["work"]

    assert (work(512), work(400)) == (10 * 512 * 9, 10 * 3 * 1024 * 10)


def test_a_kernel_knows_how_long_ago_its_input_was_written():
    steps = [("MatMul", ["x", "w"], "a"), ("Tanh", ["a"], "b"), ("Sin", ["b"], "c"), ("Div", ["a", "c"], "y")]
    nodes = [helper.make_node(op, inputs, [output]) for op, inputs, output in steps]
    found = kernels(graph_model(nodes, {"x": [1, 25]}, {"w": weight(25, 25)}))
    places = [[each.sizes[name] for name in ("earlier", "age", "origin", "final")] for each in found]
    assert places == [[0, 0, 0, 0], [100, 0, 1, 0], [200, 0, 2, 0], [300, 200, 1, 1]]


def test_timings_across_a_change_of_pace_are_dropped_but_never_most():
    def kept(unrests):
        return len(steady([Timed("images", [], [], Pace(1, 1, 1), each) for each in unrests]))

    assert Pace(1, 2, 3).gap(Pace(1.1, 2, 1.5)) == pytest.approx(np.log(2))
    assert (kept([0.1] * 25 + [0.7] * 5), kept(range(1, 31)), kept([0.1, 0.1, 0.7])) == (25, 15, 3)


def test_sizes_that_depend_on_the_data_are_in_doubt_and_not_one():
    nodes = [helper.make_node("NonZero", ["x"], ["places"]), helper.make_node("Cast", ["places"], ["y"], to=1)]
    assert [(k.doubt, k.sizes["work"]) for k in kernels(graph_model(nodes, {"x": [50, 20]}, {}))] == [(True, 1000)] * 2


def test_a_branch_counts_with_its_body():
    def branch(*node):
        return helper.make_graph(
            [helper.make_node(*node)], "body", [], [helper.make_tensor_value_info("r", 1, [3, 64])]
        )

    bodies = {"then_branch": branch("MatMul", ["x", "w"], ["r"]), "else_branch": branch("Neg", ["x"], ["r"])}
    nodes = [
        helper.make_node("ReduceMax", ["x"], ["top"], keepdims=0),
        helper.make_node("Greater", ["top", "zero"], ["loud"]),
        helper.make_node("If", ["loud"], ["z"], **bodies),
        helper.make_node("Tanh", ["z"], ["y"]),
    ]
    found = kernels(graph_model(nodes, {"x": [3, 64]}, {"w": weight(64, 64), "zero": np.float32(0)}))
    work = {each.op: each.sizes["work"] for each in found}
    assert (work["MatMul"], work["Tanh"]) == (3 * 64 * 64, 3 * 64)
    assert "If" in work


def test_int8_gives_integer_kernels():
    model = convolutional()
    int8.as_static(model)
    assert "QLinearConv.depthwise" in [each.kind for each in kernels(model, x=[1, 16, 8, 8])]
    model = graph_model([helper.make_node("Gemm", ["x", "w"], ["y"], transB=1)], {"x": [7, 64]}, {"w": weight(48, 64)})
    int8.as_dynamic(model)
    assert [(each.kind, each.sizes["weights"]) for each in kernels(model)] == [("IntegerMatMul.weights", 48 * 64)]


@pytest.mark.parametrize("theme", THEMES)
def test_random_networks_open_and_their_sizes_are_known(theme, tmp_path):
    write_noise(tmp_path, 4 << 20)
    for seed in range(12):
        found = Sessions(1).kernels(random_network(theme, seed, 2e8, 4 << 20), tmp_path)
        assert len(found) > 1
        assert not any(each.doubt for each in found)


def test_the_reference_networks_never_change():
    graphs = [onnx.printer.to_text(each) for each in reference_networks()]
    shapes = [
        [(n.op_type, [list(t.dims) for t in m.graph.initializer if t.name in n.input]) for n in m.graph.node]
        for m in reference_networks()
    ]
    assert ["float[1,4096]" in graphs[0], "float[192,512]" in graphs[1], "float[1,64,28,28]" in graphs[2]] == [True] * 3
    assert hashlib.sha256(repr(shapes).encode()).hexdigest()[:12] == "900308f739bf"


def test_the_regressor_learns_what_no_sum_of_costs_can():
    random = np.random.default_rng(0)

    def sample(count):
        rows, columns = random.integers(1, 300, (2, count)).astype(float)
        sizes = dict.fromkeys(("read", "written", "weights", "moves", "footprint"), np.zeros(count))
        return sizes | {"work": rows * columns, "columns": columns}, 1e-3 + 1e-5 * rows * np.ceil(columns / 64) * 64

    sizes, ms = sample(2000)
    unseen, truth = sample(300)
    errors = [np.abs(regressor.Compiled(regressor.fit(sizes, ms, trees))(unseen) / truth - 1) for trees in (0, 150)]
    assert np.median(errors[1]) < 0.03 < 0.08 < np.median(errors[0])


@pytest.mark.parametrize("theme", OWN_THEMES)
def test_our_own_operators_are_described_with_every_size_known(theme, tmp_path):
    write_noise(tmp_path, 4 << 20)
    found = []
    for seed in range(4):
        network = random_network(OWN_THEMES[theme], seed, 1e8, 4 << 20)
        for model in in_every_precision(network, tmp_path, chosen_path(), seed):
            found += Sessions(1, own_threads=1).kernels(model, tmp_path)
    own = [each for each in found if each.op.startswith("ai.modelport.")]
    assert own and all(each.kind.startswith("Own") and each.sizes["work"] > 0 and not each.doubt for each in own)


def test_a_layers_work_is_counted_alike_in_our_operators_and_in_the_runtimes(tmp_path):
    model = graph_model([helper.make_node("MatMul", ["x", "w"], ["y"])], {"x": [3, 50, 128]}, {"w": weight(128, 256)})
    onnx.save(model, tmp_path / "model.onnx")
    lowered = as_expected(tmp_path / "model.onnx", tmp_path, "avx512-vnni", all_int8=True)
    (ours, _), (plain,) = Sessions(1, own_threads=1).kernels(lowered, tmp_path), kernels(model)
    assert (ours.kind, ours.sizes["work"], 4 * ours.sizes["weights"]) == (
        "OwnProduct.Int8",
        plain.sizes["work"],
        plain.sizes["weights"],
    )
    wide = in_arithmetic(ours, Arithmetic.INT16)
    assert (wide.kind, wide.sizes["weights"]) == ("OwnProduct.Int16", 2 * ours.sizes["weights"])
