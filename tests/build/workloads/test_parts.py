"""Models of several parts, and TorchScript files of several methods."""

import runpy

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from tests.driving import ROOT, export, in_process


def test_parts_get_their_inputs_from_the_whole_and_share_an_axis_name(tmp_path):
    example = runpy.run_path(str(ROOT / "examples/two_parts.py"))
    source = example["get_model"]()
    report = export(source, example["get_samples"](), tmp_path / "out", entry=["encoder", "decoder"])
    encoder, decoder = (entry.signature.inputs[0].shape for entry in report.entries)
    assert (encoder[1], decoder[1]) == (40, 16) and isinstance(encoder[2], str) and encoder[2] == decoder[2]
    assert any(output.name.startswith("(chained)") for output in report.candidates[0].fidelity)
    model, features = modelport.load(tmp_path / "out"), torch.randn(2, 40, 333)
    code = np.tanh(model.entry("encoder")(features)["output_0"])
    np.testing.assert_allclose(model.entry("decoder")(code)["output_0"], source(features).detach(), atol=1e-5)


class Strided(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.back = nn.Sequential(nn.Linear(128, 128), nn.ReLU()), nn.Softmax(-1)

    def forward(self, audio):
        return self.back(self.front(audio)[:, ::2])


def test_a_dynamic_axis_of_the_whole_reaches_its_parts_and_a_part_without_weights_stays_in_float(tmp_path):
    options = {"entry": ["front", "back"], "dynamic": "audio:1", "precision": "int8", "budget": 10}
    options["min_agreement"] = 0.95  # An untrained model's scores are full of near ties.
    report = export(Strided().eval(), list(torch.randn(8, 1, 60, 128)), tmp_path / "out", **options)
    front, back = (entry.signature.inputs[0].shape[1] for entry in report.entries)
    assert isinstance(front, str) and isinstance(back, str) and front != back
    assert report.chosen == "onnx-int8"
    scores = torch.randn(2, 7, 128)
    got = modelport.load(tmp_path / "out").entry("back")(scores)["output_0"]
    np.testing.assert_allclose(got, scores.softmax(-1), atol=1e-6)


class Cancelling(nn.Module):
    """Each part is good to 40 dB in int8, but the whole is their small difference."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.one, self.other = (nn.Sequential(nn.Linear(64, 64)) for _ in range(2))
        self.other[0].weight.data = self.one[0].weight.data + 1e-3 * torch.randn(64, 64)
        self.other[0].bias.data = self.one[0].bias.data.clone()

    def forward(self, x):
        return self.one(x) - self.other(x)


def test_parts_that_pass_alone_and_fail_chained_are_rejected(tmp_path):
    options = {"entry": ["one", "other"], "to": "ts-script", "precision": "int8", "budget": 20}
    with pytest.raises(modelport.VerificationError, match=r"rejected: \(chained\)"):
        export(Cancelling().eval(), list(torch.randn(12, 40, 64)), tmp_path / "out", **options)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["ts-script", "ts-trace"])
def test_methods_and_constants_survive_freezing_in_one_file(tmp_path, format, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import torchscript_methods as example

    model = example.get_model()
    source = in_process(model.whole)
    options = {"to": format, "precision": "fp32,bf16,int8", "budget": 10}
    options["min_agreement"] = 0.95  # An untrained model's scores are full of near ties.
    report = modelport.export(model, example.get_samples(), tmp_path / "out", **options)
    features, skip = torch.randn(2, 31, 40), 2 if format == "ts-script" else torch.tensor(2)
    expected = source(features).detach()
    for candidate in report.candidates:
        assert candidate.status == "verified"
        (file,) = (tmp_path / "out" / candidate.name).iterdir()
        saved = torch.jit.load(file)
        assert (saved.blank_symbol(), saved.frame_ms, list(saved.parameters())) == (0, 10, [])
        got = saved.score(saved.encode(features, skip))
        torch.testing.assert_close(got, expected, rtol=0, atol=1e-5 if candidate.precision == "fp32" else 0.05)
