"""A package that only declares records has them planned."""

import textwrap

import numpy as np
import pytest

import modelport
from modelport.build.core import table
from modelport.runtime.engines import table as engines
from tests.tiny_onnx import linear

pytestmark = pytest.mark.slow

PLUGIN = """
    import shutil
    import numpy as np
    import onnx
    from modelport.build.core.job import Built
    from modelport.build.core.table import Format, Step
    from modelport.runtime.engines.table import Engine

    def copy(job):
        model = onnx.load(job.parent)
        onnx.save(model, job.target)
        return Built("copied")

    def to_matrix(job):
        (weight,) = onnx.load(job.parent).graph.initializer
        np.save(job.target, onnx.numpy_helper.to_array(weight))
        return Built("matrix")

    def transpose(job):
        np.save(job.target, np.load(job.parent).T)
        return Built("transposed")

    def open_artifact(path, signature, settings):
        weight = np.load(path)
        weight = weight.T if path.name.endswith(".t.npy") else weight
        return lambda inputs: [inputs["x"] @ weight]

    ENGINE = Engine("matrix", "mine")
    RECORDS = [
        Step("mine", "mine:copy", (), "onnx", "onnx"),
        Format("matrix", "matrix", ".npy"),
        Format("transposed", "matrix", ".t.npy"),
        Step("to-matrix", "mine:to_matrix", (), "onnx", "matrix"),
        Step("transpose", "mine:transpose", (), "matrix", "transposed"),
        Step("and-back", "mine:transpose", (), "transposed", "matrix"),
    ]
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(textwrap.dedent(PLUGIN))
    (installed := tmp_path / "mine-1.dist-info").mkdir()
    (installed / "METADATA").write_text("Name: mine\nVersion: 1")
    (installed / "entry_points.txt").write_text(
        "[modelport.plugins]\nmine = mine:RECORDS\n[modelport.engines]\nmine = mine:ENGINE"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for module in (table, engines):
        monkeypatch.setattr(module, "_plugins", module._plugins.__wrapped__)
    return linear(tmp_path / "model.onnx")


def test_its_pass_and_its_formats_are_tried(model, tmp_path):
    report = modelport.optimize(model, None, tmp_path / "out", to="onnx,matrix", budget=60, thorough=True)
    steps = {each.name: each.steps[-1] for each in report.candidates if each.status == "verified"}
    assert (steps["onnx-fp32-mine"], steps["matrix-fp32"]) == ("copied", "matrix")


def test_a_route_through_its_own_format_is_found(model, tmp_path):
    report = modelport.export(model, None, tmp_path / "out", to="transposed", budget=1)
    assert report.candidates[0].steps[1:] == ("matrix", "transposed")
    loaded = modelport.load(tmp_path / "out")
    width = report.entries[0].signature.inputs[0].shape[1]
    assert loaded(np.ones((3, width), "f"))["y"].shape == (3, width)
