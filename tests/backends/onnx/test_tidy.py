import numpy as np
import onnx
import pytest

from modelport.backends.onnx.graph import files
from modelport.backends.onnx.rewrites import tidy
from tests.backends.onnx.graphs import Graph, assert_same, noise

SPLIT_HEADS = """(float[b, t, 8] x) => (float[b, t, 2, 4] y) {
    shape = Shape(x)  leading = Slice(shape, zero, two)  target = Concat<axis=0>(leading, heads)  y = Reshape(x, target)
}"""
SPLIT_HEADS_CONSTANTS = {"zero": [0], "two": [2], "heads": [-1, 4]}


def test_weight_norm_is_folded(tmp_path):
    text = """(float[b, 4] x) => (float[b, 3] y) {
        g = Constant<value_float=2.0>()  n = ReduceL2(v, axes)  u = Div(v, n)  w = Mul(u, g)  y = MatMul(x, w)
    }"""
    source = Graph.parse(tmp_path, text, v=noise(4, 3), axes=[0])
    result = source.through(tidy)
    assert result.operators == {"MatMul": 1}
    assert_same(source, result, x=noise(2, 4))


def test_constant_that_would_swell_the_file_is_not_folded(tmp_path):
    text = "(float[1] x) => (float[1024, 1024] y) { big = Expand(row, shape)  y = Add(x, big) }"
    result = Graph.parse(tmp_path, text, row=noise(1024), shape=[1024, 1024]).through(tidy)
    assert result.path.stat().st_size < 10_000


def test_random_numbers_are_neither_folded_nor_shared(tmp_path):
    text = "(float[2] x) => (float[2] y) { a = Bernoulli(p)  b = Bernoulli(p)  y = Sum(x, a, b) }"
    assert Graph.parse(tmp_path, text, p=np.full(2, 0.5, np.float32)).through(tidy).operators["Bernoulli"] == 2


def test_shape_chain_becomes_a_constant_that_fits_every_size(tmp_path):
    source = Graph.parse(tmp_path, SPLIT_HEADS, **SPLIT_HEADS_CONSTANTS)
    result = source.through(tidy)
    assert result.operators == {"Reshape": 1}
    assert_same(source, result, x=noise(3, 5, 8))


def test_shape_chain_that_swaps_two_dynamic_axes_stays(tmp_path):
    text = "(float[a, b] x) => (float[b, a] y) { s = Shape(x)  t = Gather(s, order)  y = Reshape(x, t) }"
    source = Graph.parse(tmp_path, text, order=[1, 0])
    assert_same(source, source.through(tidy), x=noise(2, 3))


def test_sizes_that_the_exporter_noted_from_its_example_are_not_believed(tmp_path):
    text = "(float[n] x) => (int64[1] y, float[7] z) <float[7] r> { r = Relu(x)  y = Shape(r)  z = Neg(r) }"
    result = Graph.parse(tmp_path, text).through(tidy)
    assert result(x=noise(3))[0] == [3]
    assert not result.proto.graph.output[1].type.tensor_type.shape.dim[0].HasField("dim_value")


@pytest.mark.parametrize(
    ("body", "left"),
    [
        ("a = Transpose<perm=[1, 0]>(x)  b = Transpose<perm=[1, 0]>(a)", {}),
        ("a = Cast<to=11>(x)  b = Cast<to=1>(a)", {}),
        ("a = Unsqueeze(x, zero)  b = Squeeze(a, zero)", {}),
        ("a = Neg(x)  c = Neg(x)  unused = Abs(x)  b = Add(a, c)", {"Neg": 1, "Add": 1}),
        ("a = Cast<to=7>(x)  b = Cast<to=1>(a)", {"Cast": 2}),
        (
            "a = Unsqueeze(x, zero)  c = Pow(a, two)  b = ReduceSum<keepdims=0>(c, zero)",
            {"Unsqueeze": 1, "ReduceSumSquare": 1},
        ),
    ],
)
def test_only_operators_without_effect_are_removed(tmp_path, body, left):
    source = Graph.parse(tmp_path, f"(float[m, n] x) => (float[m, n] y) {{ {body}  y = Sin(b) }}", zero=[0], two=2.0)
    result = source.through(tidy)
    assert result.operators == {"Sin": 1} | left
    assert_same(source, result, x=noise(2, 3, scale=3))


@pytest.mark.parametrize(("last", "left"), [("Relu(n)", 0), ("Add(n, c)", 1)])
def test_batch_norm_joins_a_convolution_that_nothing_else_reads(tmp_path, last, left):
    text = f"""(float[b, 2, t] x) => (float[b, 3, u] y) {{
        c = Conv(x, w)  n = BatchNormalization(c, scale, shift, mean, variance)  y = {last}
    }}"""
    statistics = {name: np.abs(noise(3, seed=seed)) for seed, name in enumerate(("scale", "shift", "mean", "variance"))}
    source = Graph.parse(tmp_path, text, w=noise(3, 2, 3), **statistics)
    result = source.through(tidy)
    assert result.operators["BatchNormalization"] == left
    assert_same(source, result, x=noise(2, 2, 9))


def test_outputs_that_are_inputs_constants_or_twins_keep_their_names_and_order(tmp_path):
    text = """(float[n] x, float[n] unused) => (float[n] d, float[2] c, float[n] b, float[n] a) {
        d = Cast<to=1>(x)  c = Neg(w)  b = Relu(x)  a = Relu(x)
    }"""
    source = Graph.parse(tmp_path, text, w=noise(2))
    result = source.through(tidy)
    assert [value.name for value in result.proto.graph.input] == ["x", "unused"]
    assert [value.name for value in result.proto.graph.output] == ["d", "c", "b", "a"]
    assert_same(source, result, x=noise(3), unused=noise(3))


@pytest.mark.parametrize(("width", "branches"), [("2", 0), ("n", 1)])
def test_branch_is_inlined_only_when_its_condition_is_fixed(tmp_path, width, branches):
    text = f"""(float[{width}] x) => (float[m] y) {{
        size = Shape(x)  is_two = Equal(size, two)  r = Relu(x)
        y = If(is_two) <
            then_branch = a() => (float[2] p) {{ k = Constant<value_float=3.0>()  j = Neg(k)  p = Mul(r, j) }},
            else_branch = b() => (float[m] q) {{ q = Concat<axis=0>(r, x) }}
        >
    }}"""
    source = Graph.parse(tmp_path, text, two=[2])
    result = source.through(tidy)
    assert result.operators["If"] == branches
    for size in (2, 5)[: branches + 1]:
        assert_same(source, result, x=noise(size))


def test_tensor_that_grows_in_a_loop_keeps_growing(tmp_path):
    text = """(float[1] x, int64 turns) => (float[n] y) {
        y = Loop(turns, , x) <body = body(int64 i, bool go, float[1] seen) => (bool more, float[2] longer) {
            more = Identity(go)  size = Shape(seen)  number = Cast<to=1>(size)  longer = Concat<axis=0>(seen, number)
        }>
    }"""
    result = Graph.parse(tmp_path, text).through(tidy)
    assert result(x=np.zeros(1, np.float32), turns=np.array(3))[0].tolist() == [0, 1, 2, 3]


FEED_FORWARD = """(float[b, t, 4] x) => (float[b, 4] y) {{
    h = MatMul(x, w)  a = {middle}  r = Add(a, x)  n = LayerNormalization(r, scale)  y = Gather<axis=1>(n, row)
}}"""


@pytest.mark.parametrize(("middle", "first"), [("Tanh(h)", "Gather"), ("Softmax<axis=1>(h)", "MatMul")])
@pytest.mark.parametrize("row", [0, -1])
def test_one_row_is_picked_early_unless_rows_mix(tmp_path, middle, first, row):
    source = Graph.parse(tmp_path, FEED_FORWARD.format(middle=middle), w=noise(4, 4), scale=noise(4), row=row)
    result = source.through(tidy)
    assert result.proto.graph.node[0].op_type == first
    assert_same(source, result, x=noise(2, 5, 4))


def test_axis_written_as_minus_one_is_dynamic(tmp_path):
    source = Graph.parse(tmp_path, "(float[-1] x) => (int64[1] y) { y = Shape(x) }")
    assert source.through(tidy)(x=noise(3))[0] == [3]


def test_stack_traces_are_stripped(tmp_path):
    source = Graph.parse(tmp_path, "(float[n] x) => (float[n] y) { y = Relu(x) }")
    model = source.proto
    model.graph.node[0].doc_string = model.graph.doc_string = "/home/someone/model.py"
    model.graph.node[0].metadata_props.add(key="stack_trace", value="/home/someone/model.py")
    onnx.save(model, source.path)
    assert b"someone" not in source.through(tidy).path.read_bytes()


def test_same_graph_gives_the_same_bytes(tmp_path):
    source = Graph.parse(tmp_path, SPLIT_HEADS, **SPLIT_HEADS_CONSTANTS)
    assert source.through(tidy).path.read_bytes() == source.through(tidy).path.read_bytes()


def test_large_weights_go_beside_the_graph_and_small_ones_come_back_in(tmp_path, monkeypatch):
    source = Graph.parse(tmp_path, "(float[b, 64] x) => (float[b, 64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    with monkeypatch.context() as patch:
        patch.setattr(files, "SINGLE_FILE_BYTES", 1000)
        large = source.through(tidy)
    small = large.through(tidy)
    assert_same(source, large, x=noise(1, 64))
    large.path.with_name(f"{large.path.name}.data").unlink()
    assert_same(source, small, x=noise(1, 64))
