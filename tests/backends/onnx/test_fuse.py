import numpy as np
import pytest

from modelport.backends.onnx.graph import summary
from modelport.backends.onnx.operator_times import time_operators
from modelport.backends.onnx.rewrites import fuse
from modelport.runtime.engines.runner import Settings
from tests.backends.onnx.graphs import Graph, assert_same, noise

PLAIN = "s = MatMul(q, k)  scaled = Div(s, two)"
LEGACY = "qs = Mul(q, root)  ks = Mul(k, root)  scaled = MatMul(qs, ks)"
MASKED = "bias = Where(mask, zero, fill)  biased = Add(scaled, bias)  p = Softmax<axis=-1>(biased)"
GUARDED = "nan = IsNaN(p)  w = Where(nan, zero, p)"


def attention(folder, *lines, mask="b, 1, 1, u", fill=-np.inf, outputs=""):
    text = f"""(float[b, t, 8] x, float[b, u, 8] memory, bool[{mask}] mask) => (float[b, t, 8] y{outputs}) {{
        x4 = Reshape(x, split)  m4 = Reshape(memory, split)  n4 = Sin(m4)
        q = Transpose<perm=[0, 2, 1, 3]>(x4)  k = Transpose<perm=[0, 2, 3, 1]>(m4)  v = Transpose<perm=[0, 2, 1, 3]>(n4)
        {"  ".join(lines)}
        o = MatMul(w, v)  back = Transpose<perm=[0, 2, 1, 3]>(o)  y = Reshape(back, merge)
    }}"""
    return Graph.parse(folder, text, split=[0, 0, 2, 4], merge=[0, 0, 8], two=2.0, root=0.7, zero=0.0, fill=float(fill))


def attention_inputs(*mask_shape):
    mask = noise(*mask_shape) > -0.3
    mask[0] = False
    return {"x": noise(3, 4, 8), "memory": noise(3, 5, 8), "mask": mask}


@pytest.mark.parametrize("scores", [PLAIN, LEGACY])
def test_attention_becomes_one_operator(tmp_path, scores):
    source = attention(tmp_path, scores, "w = Softmax<axis=-1>(scaled)")
    result = source.through(fuse)
    assert result.operators["MultiHeadAttention"] == 1
    assert not {"Transpose", "MatMul", "Softmax"} & set(result.operators)
    assert_same(source, result, **attention_inputs(3, 1, 1, 5))


@pytest.mark.parametrize(
    ("mask", "shape"),
    [("b, 1, 1, u", (3, 1, 1, 5)), ("b, 1, t, u", (3, 1, 4, 5)), ("b, 2, t, u", (3, 2, 4, 5)), ("t, u", (4, 5))],
)
@pytest.mark.parametrize("guard", [GUARDED, "w = Identity(p)"])
@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min])
def test_rows_with_every_key_masked_give_what_they_gave(tmp_path, mask, shape, guard, fill):
    source = attention(tmp_path, LEGACY, MASKED, guard, mask=mask, fill=fill)
    result = source.through(fuse)
    assert result.operators["MultiHeadAttention"] == 1
    assert_same(source, result, **attention_inputs(*shape))


def test_position_bias_joins_the_mask(tmp_path):
    offset = "nearby = Cast<to=1>(mask)  scaled = Add(nearby, product)"
    source = attention(tmp_path, "product = MatMul(q, k)", offset, MASKED, GUARDED)
    result = source.through(fuse)
    assert result.operators["MultiHeadAttention"] == 1
    assert_same(source, result, **attention_inputs(3, 1, 1, 5))


@pytest.mark.parametrize(("axis", "outputs"), [(2, ""), (-1, ", float[b, 2, t, u] w")])
def test_softmax_over_queries_or_with_another_reader_is_not_fused(tmp_path, axis, outputs):
    assert attention(tmp_path, PLAIN, f"w = Softmax<axis={axis}>(scaled)", outputs=outputs).through(fuse).built.declined


@pytest.mark.parametrize("product", ["m = Mul(x, a)  y = Mul(m, half)", "m = Mul(half, a)  y = Mul(x, m)"])
@pytest.mark.parametrize(("divisor", "fused"), [(2**0.5, 1), (1.4, 0)])
def test_gelu_is_fused_only_with_its_own_constants(tmp_path, product, divisor, fused):
    text = f"(float[n] x) => (float[n] y) {{ d = Div(x, root)  e = Erf(d)  a = Add(e, one)  {product} }}"
    source = Graph.parse(tmp_path, text, root=divisor, one=1.0, half=0.5)
    result = source.through(fuse)
    assert result.operators["Gelu"] == fused
    assert_same(source, result, x=noise(50))


@pytest.mark.parametrize(("axis", "fused"), [(-1, True), (1, False)])
def test_layer_norm_is_fused_only_over_the_last_axis(tmp_path, axis, fused):
    text = """(float[b, t, 6] x) => (float[b, t, 6] y) {
        mean = ReduceMean(x, axes)  c = Sub(x, mean)  p = Pow(c, two)  v = ReduceMean(p, axes)  e = Add(v, epsilon)
        s = Sqrt(e)  n = Div(c, s)  g = Mul(n, scale)  y = Add(g, shift)
    }"""
    source = Graph.parse(tmp_path, text, axes=[axis], two=2.0, epsilon=0.01, scale=noise(6), shift=noise(6, seed=1))
    result = source.through(fuse)
    assert (result.operators == {"LayerNormalization": 1}) == fused
    assert_same(source, result, x=noise(2, 3, 6))


def test_residual_stays_out_of_the_runtimes_slow_fusion(tmp_path):
    text = "(float[b, t, 8] x) => (float[b, t, 8] y) { h = Sin(x)  r = Add(h, x)  y = LayerNormalization(r, g, g) }"
    source = Graph.parse(tmp_path, text, g=noise(8))
    result = source.through(fuse)
    assert_same(source, result, x=noise(2, 3, 8))
    times = time_operators(result.path, {"x": noise(2, 3, 8)}, Settings(threads=1))
    assert set(times) == {"Sin", "Sum", "LayerNormalization"}


@pytest.mark.parametrize("form", ["products", "lifted"])
@pytest.mark.parametrize(
    ("taps", "attributes"),
    [(1, "strides=[1]"), (3, "strides=[2]"), (3, "pads=[2, 1], dilations=[2]"), (2, "pads=[0, 3], strides=[3]")],
)
def test_1d_convolutions_keep_their_numbers_in_either_form(tmp_path, form, taps, attributes):
    text = f"""(float[b, 16, t] x) => (float[b, 16, u] y) {{
        c = Conv<{attributes}>(x, w, bias)  r = Relu(c)  g = Mul(r, gain)  y = Conv<{attributes}>(g, w)
    }}"""
    source = Graph.parse(tmp_path, text, w=noise(16, 16, taps), bias=noise(16), gain=noise(16, 1))
    result = source.through(fuse, (), form)
    assert (result.operators["MatMul"], result.operators["Transpose"]) == ((2, 2) if form == "products" else (0, 0))
    for length in (7, 20):
        assert_same(source, result, x=noise(2, 16, length))


def test_form_of_convolutions_is_chosen_on_the_samples(tmp_path):
    source = Graph.parse(tmp_path, "(float[b, 16, t] x) => (float[b, 8, u] y) { y = Conv(x, w) }", w=noise(8, 16, 3))
    result = source.through(fuse, [{"x": noise(1, 16, 50)}])
    assert "convolution" in result.built.note
    assert_same(source, result, x=noise(2, 16, 9))


def test_grouped_convolution_is_lifted_not_multiplied(tmp_path):
    text = "(float[b, 32, t] x) => (float[b, 8, u] y) { y = Conv<group=2>(x, w) }"
    source = Graph.parse(tmp_path, text, w=noise(8, 16, 3))
    result = source.through(fuse)
    assert result.operators == {"Unsqueeze": 1, "Conv": 1, "Squeeze": 1}
    assert_same(source, result, x=noise(2, 32, 9))


def test_convolution_with_automatic_padding_stays(tmp_path):
    text = '(float[b, 16, t] x) => (float[b, 8, t] y) { y = Conv<auto_pad="SAME_UPPER">(x, w) }'
    assert Graph.parse(tmp_path, text, w=noise(8, 16, 3)).through(fuse).built.declined


@pytest.mark.parametrize(("channels", "left"), [(1, 0), (16, 1)])
def test_instance_norm_joins_only_a_narrow_convolution(tmp_path, channels, left):
    text = f"""(float[b, {channels}, t] x) => (float[b, 32, u] y) {{
        c = Conv<strides=[2]>(x, w, shift)  n = InstanceNormalization(c, scale, shift)  y = Mul(n, gain)
    }}"""
    weights = {"w": noise(32, channels, 5), "scale": noise(32), "shift": noise(32, seed=1), "gain": noise(32, 1)}
    source = Graph.parse(tmp_path, text, **weights)
    result = source.through(fuse)
    assert result.operators["InstanceNormalization"] == left
    assert_same(source, result, x=noise(2, channels, 101) + 1)


def test_summary_tells_kinds_of_layer_apart(tmp_path):
    text = "(float[b, 2, 8] x) => (float[b, 2, 3] y) { c = Conv(x, k)  y = MatMul(c, w) }"
    found = summary.describe_graph(Graph.parse(tmp_path, text, k=noise(2, 2, 2), w=noise(7, 3)).path)
    assert found == summary.GraphSummary({"Conv": 1, "MatMul": 1}, 4 * 29, 0, 8 / 29, 21 / 29, 0)
