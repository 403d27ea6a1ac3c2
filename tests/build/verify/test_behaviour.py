import pytest
import torch
from torch import nn

import modelport
from tests.driving import assert_same_answers, export, randn

SAMPLES = randn((2, 4), (3, 4))


def test_a_model_in_training_mode_is_exported_for_inference_and_left_as_it_was(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    report = export(model, randn((2, 4), name="input"), tmp_path / "out", to="ts-trace", precision="fp32,bf16")
    assert any("training mode" in warning for warning in report.warnings)
    assert all(part.training for part in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert_same_answers(modelport.load(tmp_path / "out"), model.eval(), randn((5, 4), name="input"))


class Counting(nn.Module):
    def forward(self, x):
        return torch.poisson(x.abs())


def test_a_draw_that_cannot_be_seeded_is_traced_to_its_line(tmp_path):
    with pytest.raises(
        modelport.VerificationError, match=r"(?s)random at inference.*test_behaviour.py:\d+  return torch.poi"
    ):
        export(Counting().eval(), randn((8, 8)), tmp_path / "out")


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.level = []

    def forward(self, x):
        self.level.append(x.abs().mean())
        return x - sum(self.level)


class RememberingLongest(nn.Module):
    longest = 16

    def forward(self, x):
        self.longest = max(self.longest, len(x))
        return x / self.longest


@pytest.mark.parametrize(("kind", "attribute"), [(Remembering, "self.level"), (RememberingLongest, "self.longest")])
def test_hidden_state_that_no_stream_can_carry_is_named(kind, attribute, tmp_path):
    with pytest.raises(modelport.VerificationError, match=f"(?s)hidden state.*{attribute}"):
        export(kind().eval(), SAMPLES, tmp_path / "out")


class Eigenvalues(nn.Module):
    def forward(self, x):
        return torch.linalg.eigvalsh(x.T @ x)


def test_an_unsupported_operator_is_named_with_its_line(tmp_path):
    with pytest.raises(
        modelport.VerificationError, match=r"(?s)eigvalsh is not supported.*test_behaviour.py:\d+  return"
    ):
        export(Eigenvalues().eval(), SAMPLES, tmp_path / "out")


class Best(nn.Module):
    def forward(self, x):
        return x.topk(2)


def test_ties_in_a_top_k_on_silence_raise_no_alarm(tmp_path):
    export(Best().eval(), randn((1, 9), (1, 40)), tmp_path / "out")
    assert_same_answers(modelport.load(tmp_path / "out"), Best(), randn((3, 17)))
