import pytest
import torch
from torch import nn

from modelport.backends.torch.diagnose.noise import measure_noise
from modelport.backends.torch.source.module import open_module
from modelport.core.tensors import Case
from modelport.sources.source import Context


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(8, 8), nn.Conv1d(8, 8, 3), nn.ConvTranspose1d(8, 8, 3), nn.BatchNorm1d(8), nn.GroupNorm(2, 8)],
    ids=lambda layer: type(layer).__name__,
)
def test_the_sources_rounding_noise_is_measured_through(layer):
    entry = open_module(nn.Sequential(layer, nn.GELU()).eval(), "model", Context()).entries["forward"]
    (inputs,) = entry.bind([("sample", torch.randn(2, 8, 8))])
    assert 0 < measure_noise(entry, Case(inputs, entry(inputs))).errors["output_0"] < 1e-5


class Touchy(nn.Module):
    """The sum is exact in the order that torch adds it up, but the slightest other rounding would be amplified."""

    def forward(self, x):
        return 1000 * (x.sum(1) - 3)


def test_a_lucky_draw_of_the_noise_is_not_taken_for_all_there_is():
    entry = open_module(Touchy().eval(), "model", Context()).entries["forward"]
    (inputs,) = entry.bind([("sample", torch.ones(50, 3))])
    case = Case(inputs, entry(inputs))
    assert measure_noise(entry, case).errors == {"output_0": 0}
    drawn = measure_noise(entry, case, {"output_0": 1.0})
    assert 1e-4 < drawn.errors["output_0"] < 1e-3
    assert drawn == measure_noise(entry, case, {"output_0": 1.0})
