"""An operator that an exporter spells out may be right only at the magnitudes and the sign of the samples."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import modelport
from tests.driving import assert_same_answers, export

CASES = {
    "log1p": (lambda x: x.log1p() / x, 1e-8),
    "logsigmoid": (functional.logsigmoid, -90.0),
    "cosine": (lambda x: functional.cosine_similarity(x[:, :3], x[:, 3:]), 1e-5),
}


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize("name", CASES)
def test_positive_samples_near_one_do_not_hide_it(name, tmp_path):
    (function, scale), generator = CASES[name], torch.Generator().manual_seed(0)
    *samples, later = (0.1 + torch.rand(rows, 6, generator=generator) for rows in (1, 3, 2, 8))
    export(Applied(function).eval(), [{"x": each} for each in samples], tmp_path / "out")
    assert_same_answers(modelport.load(tmp_path / "out"), Applied(function), [{"x": scale * later}])
