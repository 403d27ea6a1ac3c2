"""Inputs far outside the samples get a right answer or an error, and never a wrong answer."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

import modelport
from modelport.build.reference.probes import Probe
from modelport.build.verify.domain import Extents
from modelport.runtime.core.domain import Domain
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from tests.driving import assert_same_answers, command, export


class Hashed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(1009, 8), nn.Linear(8, 3)

    def forward(self, account):
        return self.head(self.table(account % 1009))


def accounts(low, count=6):
    return {"account": torch.randint(low, 2 * low, (count,), generator=torch.Generator().manual_seed(low))}


ACCOUNTS = [accounts(40_000, count) for count in (1, 4, 8)]


def test_integers_that_a_runtime_rounds_raise_where_there_is_no_other_artifact(tmp_path):
    model = Hashed().eval()
    report = export(model, ACCOUNTS, tmp_path / "out", to="openvino")
    assert any("refuses such inputs" in warning for warning in report.warnings)
    loaded = modelport.load(tmp_path / "out")
    assert_same_answers(loaded, model, [accounts(50_000), accounts(10**6)])
    for low in (10**8, 5 * 10**9):
        with pytest.raises(modelport.InputError, match="verified only up to"):
            loaded(**accounts(low))
    packaged = command("package", tmp_path / "out", "--for", "triton", "-o", tmp_path / "repository", status=2)
    assert "is wrong for" in packaged.stderr


def test_they_go_to_the_exact_artifact_where_there_is_one(tmp_path):
    model = Hashed().eval()
    export(model, ACCOUNTS, tmp_path / "out", to=["openvino", "onnx"], embed_holdout=True)
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["format_version"], manifest["fallback"]) == (5, "onnx-fp32")
    loaded = modelport.load(tmp_path / "out")
    command("tune", tmp_path / "out", "--budget", "0.2")
    (tmp_path / "out/onnx-fp32/forward.onnx").unlink()
    assert loaded.artifact == "openvino-fp32"
    assert_same_answers(loaded, model, [accounts(low) for low in (50_000, 10**8, 5 * 10**9, 2**61)])


def test_a_domain_keeps_to_what_has_passed_and_clear_of_what_has_not(tmp_path):
    signature = Signature((TensorSpec("x", "float32", ("rows", "width")),), (), {"rows": Axis(), "width": Axis()})

    def probe(peak, width, kind="value"):
        write_case(path := tmp_path / f"{peak}-{width}.npz", Case({"x": np.full((1, width), peak, np.float32)}))
        return Probe(path, "", kind)

    sample, near, short = probe(1, 48, "sample"), probe(4, 40), probe(1, 8)
    loud, louder, missing, pixel = probe(20, 48), probe(1000, 48), probe(np.nan, 48), probe(1, 1)
    extents = Extents(signature, [sample])
    assert [extents.is_far(each) for each in (sample, near, loud, missing, pixel)] == [False, False, True, True, True]
    passed = [sample, near, short, loud]
    assert extents.without(Domain(), [louder, pixel], passed) == Domain({"x": 20}, {"width": 40})
    domain = extents.without(Domain(), [missing], [*passed, louder])
    assert domain == Domain({"x": 1000})
    assert not domain.holds({"x": np.array([[1, np.nan]])}, signature)
    assert not domain.holds({"x": np.array([[1, -1001]])}, signature)


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.value, self.skip = nn.Linear(5, 8), nn.Linear(5, 8)

    def forward(self, x, edges):
        return self.skip(x).index_add(0, edges[1], self.value(x)[edges[0]].view(-1, 2, 4).tanh().flatten(1))


def graph(nodes, edges):
    return {"x": torch.randn(nodes, 5), "edges": torch.randint(nodes, (2, edges))}


def test_an_empty_axis_that_the_source_takes_is_answered(tmp_path):
    model = Graph().eval()
    export(model, [graph(6, 14), graph(9, 20), graph(12, 11)], tmp_path / "out")
    assert_same_answers(modelport.load(tmp_path / "out"), model, [graph(3, 0), graph(30, 70)])


class Last(nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = nn.GRU(4, 4, batch_first=True)

    def forward(self, x):
        return self.cells(x)[0]


def test_an_empty_axis_that_crashes_the_runtime_is_refused_and_costs_no_artifact(tmp_path):
    export(Last().eval(), [torch.randn(1, n, 4) for n in (3, 7)], tmp_path / "out")
    loaded = modelport.load(tmp_path / "out")
    with pytest.raises(modelport.InputError, match=r"must be in 1\.\."):
        loaded(torch.zeros(0, 3, 4))


class Tables(nn.Module):
    """Words count from one, with -100 for none. Each column of the fields has a table of its own."""

    def __init__(self):
        super().__init__()
        self.ids, self.words, self.small, self.large = (nn.Embedding(size, 4) for size in (30, 20, 5, 900))

    def forward(self, ids, words, fields):
        words = self.words(torch.where(words == -100, 1, words) - 1)
        return self.ids(ids).mean(1) + words.mean(1) + self.small(fields[:, 0]) + self.large(fields[:, 1])


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_ids_outside_a_table_raise(format, tmp_path):
    def call(ids=3, words=4, fields=(1, 700), length=3):
        full = {"ids": [[2] * length + [ids]], "words": [[words] + [2] * length], "fields": [fields]}
        return {name: torch.tensor(value) for name, value in full.items()}

    model = Tables().eval()
    export(model, [call(), call(9, 7, (3, 20), 5)], tmp_path / "out", to=format)
    loaded = modelport.load(tmp_path / "out")
    assert_same_answers(loaded, model, [call(0, 1, (0, 0)), call(29, 20, (4, 899)), call(words=-100)])
    for wrong in ({"ids": -1}, {"ids": 30}, {"words": 21}, {"words": 0}, {"fields": (5, 0)}, {"fields": (0, -1)}):
        with pytest.raises(modelport.InputError, match="takes only"):
            loaded(**call(**wrong))


def test_an_onnx_input_with_a_default_is_optional(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    scores (float[n, 4] x, float[1] heat, float[4] bias) => (float[n, 4] y)
    <float[1] heat = {1.5}, float[4] bias = {0, 1, 0, 2}> { a = Div(x, heat) b = Add(a, bias) y = Softmax(b) }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    x, heat, bias = np.float32([[1, 2, 3, 5]]), np.float32([0.3]), np.float32([3, 0, 0, 0])
    modelport.export(path, [{"x": x}, {"x": x.repeat(2, 0), "heat": heat}], tmp_path / "out")
    loaded, session = modelport.load(tmp_path / "out"), onnxruntime.InferenceSession(path)
    for given in ({}, {"heat": heat}, {"bias": bias}, {"heat": heat, "bias": bias}):
        np.testing.assert_allclose(loaded(x=x, **given)["y"], session.run(None, {"x": x, **given})[0], rtol=1e-5)
