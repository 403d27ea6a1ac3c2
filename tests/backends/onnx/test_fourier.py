"""NumPy is the reference here, since ONNX Runtime's own transforms are less precise than the rewrites."""

import numpy as np
import pytest

from modelport.backends.onnx.rewrites import tidy
from tests.backends.onnx.graphs import Graph, assert_close, assert_same, noise


def interleaved(values):
    return np.stack([values.real, values.imag], -1).astype(np.float32)


def stft(signal, window, hop):
    return np.fft.fft(np.lib.stride_tricks.sliding_window_view(signal, len(window), -1)[:, ::hop] * window)


@pytest.mark.parametrize(("length", "hop"), [(64, 16), (33, 7), (400, 160), (512, 160), (441, 100), (2048, 512)])
@pytest.mark.parametrize("onesided", [0, 1])
def test_stft_becomes_products_for_any_signal_length(tmp_path, length, hop, onesided):
    text = f"(float[b, n, 1] x) => (float[b, f, k, 2] y) {{ y = STFT<onesided={onesided}>(x, hop, window) }}"
    window = noise(length)
    result = Graph.parse(tmp_path, text, 17, hop=hop, window=window).through(tidy)
    assert "STFT" not in result.operators
    for samples in (length, length + hop - 1, length + hop, 3 * length + 5):
        signal = noise(2, samples)
        want = stft(signal, window, hop)[..., : length // 2 + 1 if onesided else length]
        assert_close(result(x=signal[..., None])[0], interleaved(want))


@pytest.mark.parametrize("length", [64, 400])
def test_real_bins_have_no_imaginary_part_at_all(tmp_path, length):
    text = "(float[b, n, 1] x) => (float[b, f, k, 2] y) { y = STFT(x, hop, , length) }"
    [spectrum] = Graph.parse(tmp_path, text, hop=32, length=length).through(tidy)(x=noise(1, 999, 1))
    assert not spectrum[:, :, [0, -1], 1].any()


@pytest.mark.parametrize(
    ("tail", "reference"),
    [
        ("y = ReduceL2<keepdims=0>(t, last)", np.abs),
        ("m = ReduceL2<keepdims=0>(t, last)  y = Pow(m, two)", lambda values: np.abs(values) ** 2),
        ("y = Gather<axis=3>(t, one)", np.imag),
    ],
)
def test_power_magnitude_and_parts_are_taken_without_interleaving(tmp_path, tail, reference):
    text = f"""(float[b, n, 1] x) => (float[b, 33, f] y) {{
        s = STFT(x, hop, window)  t = Transpose<perm=[0, 2, 1, 3]>(s)  {tail}
    }}"""
    window, signal = noise(64), noise(2, 200)
    result = Graph.parse(tmp_path, text, hop=16, window=window, last=[-1], two=2.0, one=1).through(tidy)
    assert "Transpose" not in result.operators
    want = reference(stft(signal, window, 16)[..., :33]).transpose(0, 2, 1)
    assert_close(result(x=signal[..., None])[0], want.astype(np.float32))


def test_stft_whose_window_is_an_input_stays(tmp_path):
    text = "(float[b, n, 1] x, float[16] window) => (float[b, f, 9, 2] y) { y = STFT(x, hop, window) }"
    assert Graph.parse(tmp_path, text, hop=4).through(tidy).operators["STFT"] == 1


@pytest.mark.parametrize("opset", [17, 20])
@pytest.mark.parametrize(
    ("parts", "inverse", "onesided", "transform"),
    [
        (1, 0, 0, np.fft.fft),
        (1, 0, 1, np.fft.rfft),
        (2, 0, 0, np.fft.fft),
        (2, 1, 0, np.fft.ifft),
        (2, 1, 1, np.fft.irfft),
    ],
)
@pytest.mark.parametrize(("given", "length", "axis"), [(12, 12, 1), (9, 16, 2), (9, 7, 1), (400, 400, 2)])
def test_dft_becomes_a_product(tmp_path, opset, parts, inverse, onesided, transform, given, length, axis):
    shape = [2, 3, 3, parts]
    shape[axis] = given
    flags = f"inverse={inverse}, onesided={onesided}"
    call = f"DFT<{flags}, axis={axis}>(x, length)" if opset < 20 else f"DFT<{flags}>(x, length, axis)"
    text = f"(float[b, {shape[1]}, {shape[2]}, {parts}] x) => (float[b, m, n, p] y) {{ y = {call} }}"
    result = Graph.parse(tmp_path, text, opset, length=length, axis=axis).through(tidy)
    assert "DFT" not in result.operators
    x = noise(*shape)
    want = transform(x[..., 0] + 1j * x[..., 1] if parts == 2 else x[..., 0], length, axis)
    assert_close(result(x=x)[0], interleaved(want)[..., : 1 if inverse and onesided else 2])


def test_casts_to_double_around_a_dft_go_with_it(tmp_path):
    text = """(float[b, 20, 1] x) => (float[b, 11, 2] y) {
        wide = Cast<to=11>(x)  spectrum = DFT<onesided=1>(wide)  y = Cast<to=1>(spectrum)
    }"""
    source = Graph.parse(tmp_path, text)
    result = source.through(tidy)
    assert not {"DFT", "Cast"} & set(result.operators)
    assert_same(source, result, x=noise(2, 20, 1))


@pytest.mark.parametrize("length", ["n", "8191"])
def test_dft_of_a_dynamic_or_great_length_stays(tmp_path, length):
    text = f"(float[b, {length}, 1] x) => (float[b, m, 2] y) {{ y = DFT(x) }}"
    assert Graph.parse(tmp_path, text).through(tidy).operators["DFT"] == 1
