import csv
import html
import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import modelport
from tests.driving import command
from tests.tiny_onnx import linear, weight

pytestmark = pytest.mark.slow

HOSTILE = '=HYPERLINK("x")<script>alert(1)</script>'


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    linear(folder / "a.onnx")
    linear(folder / "b b.onnx", seed=1)
    (folder / "broken.onnx").write_text("not a model")
    jobs = [
        {"source": "a.onnx", "output": "out/a", "name": HOSTILE},
        {"source": "broken.onnx", "output": "out/broken"},
        {"source": "b b.onnx", "output": "out/ü.tar.gz"},
    ]
    (folder / "jobs.yaml").write_text(json.dumps({"defaults": {"to": "onnx", "budget": 1}, "jobs": jobs}))
    return folder


def run(folder, *flags, status=0):
    summary = json.loads(command("batch", folder / "jobs.yaml", "--json", *flags, status=status).stdout)
    return [(job["status"], job["reused"]) for job in summary["jobs"]]


def test_one_failure_stops_nothing_and_a_rerun_does_only_what_is_missing(project):
    assert run(project, status=1) == [("done", False), ("failed", False), ("done", False)]
    summary = project / "jobs-summary"
    assert "broken.onnx is truncated" in json.loads((summary / "summary.json").read_text())["jobs"][1]["error"]
    with (summary / "summary.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert (rows[0]["name"], rows[2]["output"]) == (f"'{HOSTILE}", "out/ü.tar.gz")
    assert float(rows[0]["latency_ms"]) > 0
    page = (summary / "summary.html").read_text()
    assert "<script" not in page
    assert HOSTILE in html.unescape(page)

    written = (project / "out/a/manifest.json").stat().st_mtime_ns
    linear(project / "broken.onnx", seed=2)
    assert run(project) == [("done", True), ("done", False), ("done", True)]
    assert (project / "out/a/manifest.json").stat().st_mtime_ns == written

    linear(project / "a.onnx", seed=3)
    (project / "out/broken/onnx-fp32/forward.onnx").write_bytes(b"damaged")
    assert run(project) == [("done", False), ("done", False), ("done", True)]
    np.testing.assert_allclose(modelport.load(project / "out/a")(np.eye(4, dtype="f"))["y"], weight(4, 4, seed=3))
    command("verify", project / "out/broken")


def test_a_bundle_that_no_batch_wrote_needs_force(project):
    (project / "jobs.yaml").write_text("jobs: [{source: a.onnx, output: out, to: onnx, budget: 1}]")
    modelport.export(project / "b b.onnx", None, project / "out", budget=1)
    assert "Use --force" in command("batch", project / "jobs.yaml", status=1).stderr
    assert run(project, "--force") == [("done", False)]


def test_an_address_with_no_cluster_is_refused_before_any_job(project):
    assert "is not an address" in command("batch", project / "jobs.yaml", "--ray", "somewhere", status=2).stderr
    assert not (project / "out").exists()


MODEL = """
import numpy as np, safetensors.torch, torch
def get_model():
    net = torch.nn.Linear(4, 1, bias=False)
    net.load_state_dict(safetensors.torch.load_file("best.safetensors"))
    return net.eval()
def get_samples():
    return [np.load("confidential.npy")]
"""


def test_a_checkpoint_that_only_the_model_file_names_outdates_the_bundle(project):
    ones = np.ones((1, 4), np.float32)
    (project / "model.py").write_text(MODEL)
    (project / "jobs.yaml").write_text("jobs: [{source: model.py, output: out, to: onnx, budget: 1}]")
    np.save(project / "confidential.npy", ones)
    save_file({"weight": ones}, project / "best.safetensors")
    assert run(project) == [("done", False)]
    (project / "out/results.csv").write_text("mine")
    (project / "notes.txt").write_text("unrelated")
    assert run(project) == [("done", True)]

    save_file({"weight": 2 * ones}, project / "best.safetensors")
    assert run(project) == [("done", False)]
    assert modelport.load(project / "out")(ones)["output_0"].item() == 8
    assert (project / "out/results.csv").read_text() == "mine"
    assert "confidential" not in (project / "out/job.json").read_text()
