import pytest

import modelport
from tests.backends.onnx.graphs import Graph, noise


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_the_page_says_where_the_chosen_artifacts_time_goes(tmp_path, format):
    graph = Graph.parse(tmp_path, "(float[n, 512] x) => (float[n, 512] y) { y = MatMul(x, w) }", w=noise(512, 512))
    report = modelport.export(graph.path, [{"x": noise(64, 512)}], tmp_path / "out", to=format, budget=20)
    assert next(iter(report.entries[0].operator_ms)) in ("MatMul", "FullyConnected")
    assert "Time per operator" in (tmp_path / "out/report.html").read_text()
