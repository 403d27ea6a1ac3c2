import inspect

import pytest
import torch
from torch import nn

import modelport
from tests.driving import assert_same_answers, export, randn

pytestmark = pytest.mark.slow

SAMPLES = randn((1, 5), (1, 9))


def line_of(model, text):
    lines, first = inspect.getsourcelines(type(model))
    return first + next(number for number, line in enumerate(lines) if text in line)


class Unreachable(nn.Module):
    """No probe holds the magic number. The star keeps TorchScript from compiling it."""

    def forward(self, x, *unused):
        if (x == 123.456).any():
            return x * 0
        return x + 1


def test_a_trace_that_froze_an_untaken_branch_is_rejected_with_its_line(tmp_path):
    with pytest.raises(modelport.VerificationError, match="froze a branch") as caught:
        export(Unreachable().eval(), SAMPLES, tmp_path / "out", to="ts-trace")
    (branch,) = caught.value.report.entries[0].untaken_branches
    assert (branch.file, branch.line, branch.depends_on) == (
        "test_branches.py",
        line_of(Unreachable(), "if (x"),
        "values",
    )
    assert f"test_branches.py:{branch.line}" in str(caught.value)


def test_an_untaken_branch_can_be_waived(tmp_path):
    report = export(Unreachable().eval(), SAMPLES, tmp_path / "out", to="ts-trace", allow_untaken_branches=True)
    assert report.candidates[0].status == "verified"
    assert any(warning.startswith("Waived") for warning in report.warnings)


def test_onnx_keeps_a_branch_that_no_probe_took(tmp_path):
    report = export(Unreachable().eval(), SAMPLES, tmp_path / "out")
    assert_same_answers(modelport.load(tmp_path / "out"), Unreachable(), [{"x": torch.tensor([[1.0, 123.456]])}])
    ran = report.entries[0].lines_run["test_branches.py"]
    assert line_of(Unreachable(), "x + 1") in ran and line_of(Unreachable(), "x * 0") not in ran


class Guarded(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.depth = nn.Parameter(torch.ones(())), 3

    def forward(self, x, *unused):
        if x.isnan().any():
            raise ValueError("NaN in the input")
        assert x.isfinite().all()
        if x.shape[1] == 0:
            return x
        if self.depth > 5 or self.scale < 0:
            x = -x
        return x * self.scale


def test_checks_settings_and_sizes_outside_the_signature_raise_no_alarm(tmp_path):
    report = export(Guarded().eval(), SAMPLES, tmp_path / "out", to="ts-trace")
    assert report.candidates[0].steps == ("traced, frozen",)
    assert [(branch.line, branch.only_raises) for branch in report.entries[0].untaken_branches] == [
        (line_of(Guarded(), "isnan"), True)
    ]


class FarAway(nn.Module):
    def forward(self, x):
        long = len(x[0]) > 20_000
        level = x.abs().max().item()
        if long:
            x = x * 2
        return x / 7 if level > 2e6 else x


def test_probes_are_aimed_past_distant_thresholds(tmp_path):
    report = export(FarAway().eval(), SAMPLES, tmp_path / "out")
    assert report.entries[0].untaken_branches == ()
    later = [*randn((1, 20_000), (1, 20_001)), *randn((2, 3), scale=1e7)]
    assert_same_answers(modelport.load(tmp_path / "out"), FarAway(), later)


class Clipper(nn.Module):
    def forward(self, x):
        if bool(x.abs().max() > 50):
            x = x / x.abs().max()
        return x


class AroundClipper(nn.Module):
    def __init__(self):
        super().__init__()
        self.clipper = Clipper()

    def forward(self, x, **unused):
        return self.clipper(x) + 1


def test_only_the_offending_submodule_is_scripted(tmp_path):
    report = export(AroundClipper().eval(), SAMPLES, tmp_path / "out", to="ts-trace")
    assert "scripted clipper" in report.candidates[0].steps[0]
    assert_same_answers(modelport.load(tmp_path / "out"), AroundClipper(), randn((2, 4), scale=500))


class EarlyExit(nn.Module):
    def forward(self, x):
        for step in range(1, 6):
            if x.abs().max() < 1:
                return x * step
            x = x / 3
        while x.abs().max() > 1:
            x = x / 2
        return x


class PickedLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.short, self.long = nn.Conv1d(1, 1, 1), nn.Conv1d(1, 1, 3, padding=1)

    def forward(self, x):
        layer = self.long if 12 < x.shape[1] <= 40 else self.short
        pieces = [layer(piece[:, None]).mean(2) for piece in x.split(4, dim=1)]
        return torch.cat(pieces, 1)


@pytest.mark.parametrize("kind", [EarlyExit, PickedLayer])
def test_early_exits_loops_and_picked_layers_stay_in_the_graph(kind, tmp_path):
    model = kind().eval()
    export(model, SAMPLES, tmp_path / "out")
    later = [call for scale in (0.1, 4, 1e4) for call in randn((1, 1), (2, 13), (3, 41), scale=scale)]
    assert_same_answers(modelport.load(tmp_path / "out"), model, later)
