"""Other people's ONNX files, held to what ONNX Runtime gives for them."""

import numpy as np
import onnxruntime
import pytest

import modelport
from tests.backends.onnx.onnx_files import GRAPHS, NOISY, floats, write

pytestmark = pytest.mark.slow


def own_answer(path, inputs):
    session, flat = onnxruntime.InferenceSession(path), {}
    for output, value in zip(session.get_outputs(), session.run(None, inputs), strict=True):
        if "map" in output.type:
            flat[output.name] = np.array([list(row.values()) for row in value], "f4")
        elif isinstance(value, list):
            flat |= {f"{output.name}.{number}": item for number, item in enumerate(value)}
        else:
            flat[output.name] = value
    return flat


@pytest.mark.parametrize("name", GRAPHS)
def test_takes_and_gives_what_the_file_does(name, tmp_path):
    text, renamed, samples, later = GRAPHS[name]
    path = write(tmp_path / "model.onnx", text, renamed)
    modelport.export(path, samples, tmp_path / "out", budget=1)
    model = modelport.load(tmp_path / "out")
    for inputs in later:
        got, expected = model(**inputs), own_answer(path, inputs)
        assert list(got) == list(expected)
        for key, array in expected.items():
            assert got[key].shape == array.shape
            assert got[key].tolist() == (array.tolist() if array.dtype == object else pytest.approx(array, abs=1e-5))


def test_a_graph_that_draws_noise_still_draws_its_own_in_a_plain_runtime(tmp_path):
    modelport.export(write(tmp_path / "model.onnx", NOISY), None, tmp_path / "out", budget=1)
    session = onnxruntime.InferenceSession(tmp_path / "out/onnx-fp32/forward.onnx")
    inputs = {"x": np.zeros((100, 200), "f4"), "level": np.ones(1, "f4")}
    assert [each.name for each in session.get_inputs()] == list(inputs)
    draws = np.stack([session.run(None, inputs)[0] for _ in range(60)])
    assert draws.std((1, 2)) == pytest.approx(2, abs=0.1)
    assert 0.35 < draws.mean((1, 2)).std() < 0.8
    assert draws.mean() == pytest.approx(1, abs=0.5)
    x = floats(2, 5)
    np.testing.assert_array_equal(modelport.load(tmp_path / "out")(x, np.zeros(1, "f4"))["y"], x)
