"""ONNX graphs as other tools write them. Each has its text, samples (or None), and inputs that only come later."""

import numpy as np
import onnx

RANDOM = np.random.default_rng(0)


def floats(*shape):
    return RANDOM.standard_normal(shape, "f4")


def write(path, text, renamed=()):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 20, "ai.onnx.ml" : 2]> {text}')
    for axis in (axis for value in model.graph.input for axis in value.type.tensor_type.shape.dim):
        if axis.dim_param in renamed:
            axis.dim_param = renamed[axis.dim_param]
    onnx.save(model, path)
    return path


_PRODUCTS = """g (float[N, 4] a, float[N, 4] b) => (float[N, N] y) { t = Transpose(b)  y = MatMul(a, t) }"""
_FLAT = """g (float[free, free, free] x) => (float[free, free] y) { y = Flatten(x) }"""
_LABELLED = """g (float[n, 3] x) => (string[n] label, seq(map(string, float)) scores) {
  p = Softmax(x)  best = ArgMax<axis = 1, keepdims = 0>(p)
  label = ai.onnx.ml.LabelEncoder<keys_int64s = [0, 1, 2], values_strings = ["cat", "ant", "bee"]>(best)
  scores = ai.onnx.ml.ZipMap<classlabels_strings = ["cat", "ant", "bee"]>(p) }"""
_BY_ROW = """g (float[n, t] x) => (seq(float) rows) { y = Relu(x)  rows = SplitToSequence<keepdims = 0>(y) }"""
_JOINED = """g (seq(float[t, 2]) parts) => (float[total, 2] y) { y = ConcatFromSequence<axis = 0>(parts) }"""
_WIDE_WINDOW = """g (float[n, 1, t] x) => (float[n, 1, u] y) <int64[3] size = {1, 1, 400}> {
  w = ConstantOfShape<value = float[1] {0.01}>(size)  y = Conv<strides = [160]>(x, w) }"""
_QUANTIZED = """g (float[n, 2] x) => (float[n, 3] y) <int8[2, 3] w = {1, -20, 30, 4, 50, -6}, float s = {0.02}> {
  q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)  wide = Cast<to = 1>(sums)
  both = Mul(scale, s)  y = Mul(wide, both) }"""
_WORDS = """g (string[n] word) => (int64[n] id) {
  id = ai.onnx.ml.LabelEncoder<keys_strings = ["ja", "nö"], values_int64s = [1, 0]>(word) }"""
NOISY = """g (float[n, t] x, float[1] level) => (float[n, t] y) {
  a = RandomNormalLike<mean = 1.0, scale = 2.0>(x)  b = RandomUniform<shape = [1], low = -1.0>()
  both = Add(a, b)  scaled = Mul(both, level)  y = Add(x, scaled) }"""

GRAPHS = {
    "one_name_for_two_counts": (_PRODUCTS, {}, None, [{"a": floats(3, 4), "b": floats(5, 4)}]),
    "axes_called_none": (_FLAT, {"free": "None"}, [{"x": floats(1, 4, 6)}], [{"x": floats(2, 3, 9)}]),
    "axes_with_empty_names": (_FLAT, {"free": ""}, None, [{"x": floats(2, 3, 9)}]),
    "string_labels": (_LABELLED, {}, None, [{"x": floats(7, 3)}]),
    "sequence_output": (_BY_ROW, {}, None, [{"x": floats(1, 3)}, {"x": floats(4, 5)}]),
    "sequence_input": (
        _JOINED,
        {},
        [{"parts": [floats(3, 2)]}, {"parts": [floats(2, 2), floats(5, 2)]}],
        [{"parts": [floats(1, 2), floats(9, 2), floats(4, 2)]}],
    ),
    "least_size": (_WIDE_WINDOW, {}, None, [{"x": floats(2, 1, 400)}, {"x": floats(1, 1, 16000)}]),
    "quantized_already": (_QUANTIZED, {}, None, [{"x": floats(9, 2)}]),
    "string_input": (_WORDS, {}, [{"word": np.array(["ja"])}], [{"word": np.array(["nö", "", "ja"], object)}]),
}
