import json
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from modelport.runtime.core.tensors import read_case
from modelport.runtime.system.cpu import this_cpu
from tests.driving import assert_same_answers, command, export, in_process, randn, write_model

RANDOM = torch.Generator().manual_seed(0)
CENTRES, CLASSES = torch.randn(4, 64, generator=RANDOM), torch.arange(320) % 4
POINTS = CENTRES[CLASSES] + 0.6 * torch.randn(320, 64, generator=RANDOM)
MANY = [{"x": rows} for rows in POINTS.split(8)]


class Classifier(nn.Module):
    """Its head is fitted, so that it has as few close calls as a trained model."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 4))
        with torch.no_grad():
            hidden, wanted = self.layers[:-1](POINTS), 8 * torch.eye(4)[CLASSES] - 4
            self.layers[-1].weight.copy_(torch.linalg.solve(hidden.T @ hidden + torch.eye(512), hidden.T @ wanted).T)

    def forward(self, x):
        return {"logits": self.layers(x)}


def by_name(report):
    return {candidate.name: candidate for candidate in report.candidates}


@pytest.mark.slow
def test_the_demo_gives_a_verified_bundle_and_says_how_to_use_it(tmp_path):
    example = Path(__file__).parents[2] / "examples" / "spectrogram_classifier.py"
    done = command(
        "optimize", example, "--steps", 20, "--to", "onnx,openvino", "--budget", 40, "-o", "demo", cwd=tmp_path
    )
    assert done.stdout.splitlines()[-3:] == [
        "import modelport",
        "model = modelport.load('demo')",
        "outputs = model(audio=...)",
    ]
    assert modelport.load(tmp_path / "demo")(np.zeros((3, 5000), np.float32))["logits"].shape == (3, 5)
    command("verify", tmp_path / "demo")
    assert "cannot reshape" not in done.stdout  # NNCF's bias correction, on a dynamic length.


def test_for_size_int8_wins_and_the_exact_artifact_is_kept(tmp_path):
    model = in_process(Classifier().eval())
    report = modelport.optimize(model, MANY, tmp_path / "out", to="onnx", objective="size", budget=60)
    chosen, kept = by_name(report)[report.chosen], [each for each in report.candidates if each.path]
    assert (chosen.precision, chosen.status, chosen.reason) == ("int8", "verified", None)
    assert sorted(each.precision for each in kept) == ["fp32", "int8"]
    assert all(each.reason for each in report.candidates if each is not chosen)
    later = torch.randn(500, 64)
    expected, got = model(later)["logits"].detach().numpy(), modelport.load(tmp_path / "out")(later)["logits"]
    assert 10 * np.log10(np.square(expected).sum() / np.square(got - expected).sum()) > 20
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["artifacts"][0]["verified_on"][0]["name"] == this_cpu().name


def test_with_few_samples_optimize_stays_exact_and_says_so(tmp_path):
    report = modelport.optimize(in_process(Classifier().eval()), MANY[:3], tmp_path / "out", to="onnx", budget=20)
    assert {each.precision for each in report.candidates} == {"fp32"}
    assert any("Only exact artifacts" in warning for warning in report.warnings)


@pytest.mark.slow
def test_for_throughput_calls_overlap_and_other_shapes_still_work(tmp_path):
    model = in_process(Classifier().eval())
    options = {"to": "openvino", "objective": "throughput", "exact": True, "threads": 2, "budget": 60}
    report = modelport.optimize(model, MANY[:3], tmp_path / "out", **options)
    assert {each.options["streams"] for each in report.candidates} == {1, 2}
    assert any("specialize" in each.options and each.throughput for each in report.candidates)
    assert_same_answers(modelport.load(tmp_path / "out"), model, randn((8, 64), (3, 64)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("format", "precisions"),
    [
        ("onnx", "fp16,bf16,int8"),
        ("openvino", "fp16,int8"),
        ("ts-trace", "int8,fp16"),
        ("ts-script", "int8"),
        ("pt2", "bf16"),
    ],
)
def test_each_precision_is_really_lossy_and_passes_the_gate(format, precisions, tmp_path):
    report = export(Classifier().eval(), MANY, tmp_path / "out", to=format, precision=precisions, budget=20)
    assert [each.precision for each in report.candidates] == precisions.split(",")
    for candidate in report.candidates:
        assert candidate.status == "verified" and 20 < candidate.snr_db < 100
        assert candidate.size_bytes < 0.6 * report.source.size_bytes


@pytest.mark.slow
def test_openvino_bf16_is_not_run_on_a_cpu_without_it(tmp_path):
    report = export(Classifier().eval(), MANY, tmp_path / "out", to="openvino", precision="bf16")
    assert report.candidates[0].status == ("verified" if this_cpu().has_bf16 else "not-run")


@pytest.mark.slow
def test_a_lossy_artifact_is_unjudged_without_samples_and_rejected_below_the_gate(tmp_path):
    report = export(Classifier().eval(), MANY[:2], tmp_path / "out", precision="fp16")
    assert report.candidates[0].status == "unjudged"
    with pytest.warns(UserWarning, match="unjudged"):
        modelport.load(tmp_path / "out")
    with pytest.raises(modelport.VerificationError, match="the gate asks for 110"):
        export(Classifier().eval(), MANY, tmp_path / "strict", precision="fp16", min_snr=110)


@pytest.mark.slow
def test_max_drop_replaces_the_snr_and_needs_labels(tmp_path):
    model = Classifier().eval()
    labelled = [sample | {"label": model(**sample)["logits"].argmax(1)} for sample in MANY]
    report = export(model, labelled, tmp_path / "out", precision="fp16", min_snr=110, max_drop=0.05)
    metric = report.candidates[0].metric
    assert (metric.name, metric.source, metric.samples) == ("accuracy", 1.0, report.entries[0].samples["hold-out"])
    with pytest.raises(modelport.InputError, match="needs a task metric"):
        export(model, MANY, tmp_path / "other", precision="fp16", max_drop=0.05)


@pytest.mark.parametrize("embed", [False, True])
def test_golden_vectors_hold_the_users_samples_only_on_request(embed, tmp_path):
    export(Classifier().eval(), MANY[:2], tmp_path / "out", embed_samples=embed)
    stored = np.concatenate([read_case(path).inputs["x"] for path in (tmp_path / "out/golden").iterdir()])
    likeness = np.corrcoef(np.concatenate([stored, MANY[0]["x"][:1], MANY[1]["x"][:1]]))[-2:, :-2].max()
    assert (likeness > 0.8) == embed


@pytest.mark.slow
def test_a_crashing_exporter_costs_only_its_route_and_a_rerun_resumes(tmp_path):
    source = """
        import os, pathlib
        class Net(nn.Linear):
            def forward(self, x):
                if torch.jit.is_tracing():
                    with open(pathlib.Path(__file__).with_name("traces"), "a") as log:
                        log.write("x")
                    if os.path.getsize(log.name) == 1:
                        os.abort()
                return super().forward(x).atan2(x)
        def get_model(random: bool = False):
            if random:
                torch.seed()
            return Net(3, 3).eval()
        def get_samples():
            return [torch.randn(2, 3)]
    """
    path = write_model(tmp_path / "crashes.py", source)
    report = modelport.export(path, None, tmp_path / "out", params={"random": True}, budget=1)
    assert report.candidates[0].status == "verified"  # So the restarted worker had the first one's weights.
    counts = []
    for _ in range(2):
        modelport.export(path, None, tmp_path / "out", force=True, budget=1)
        counts.append((tmp_path / "traces").stat().st_size)
    assert counts[0] == counts[1] > 2
