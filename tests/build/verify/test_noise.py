import numpy as np
import pytest
import torch
from torch import nn

from modelport.backends.torch.source.module import open_module
from modelport.build.sources.source import Context
from modelport.build.verify.stability import measure_noise
from modelport.runtime.core.channels import scales_among
from modelport.runtime.core.tensors import Case
from modelport.runtime.core.tolerance import NOISE_FACTOR


def noise_of(model, x, thorough=False, is_sample=False):
    """How far each output's values moved."""
    entry = open_module(model.eval(), "model", Context()).entries["forward"]
    (inputs,) = entry.bind([("sample", x)])
    case = Case(inputs, entry(inputs))
    noise = measure_noise(entry, case, scales_among([case.outputs]), is_sample, thorough)
    return [array / NOISE_FACTOR for array in noise.values()]


@pytest.mark.parametrize(
    "layer",
    [nn.Linear(8, 8), nn.Conv1d(8, 8, 3), nn.ConvTranspose1d(8, 8, 3), nn.BatchNorm1d(8), nn.GroupNorm(2, 8)],
    ids=lambda layer: type(layer).__name__,
)
def test_the_sources_rounding_noise_is_measured_through(layer):
    (noise,) = noise_of(nn.Sequential(layer, nn.GELU()), torch.randn(2, 8, 8))
    assert 0 < noise.max() < 1e-5


class Touchy(nn.Module):
    """The sum is exact in the order that torch adds it up, but the slightest other rounding would be amplified."""

    def forward(self, x):
        return 1000 * (x.sum(1) - 2.25)


def test_a_lucky_draw_of_the_noise_is_not_taken_for_all_there_is():
    x = torch.full((50, 3), 0.75)
    assert not noise_of(Touchy(), x)[0].any()
    (drawn,) = noise_of(Touchy(), x, thorough=True)
    assert 1e-4 < drawn.max() < 2e-3
    np.testing.assert_array_equal(drawn, noise_of(Touchy(), x, thorough=True)[0])


class Counting(nn.Module):
    def forward(self, x):
        return (x > 0).float().sum(1).long()


def test_a_sum_of_whole_numbers_is_never_unstable():
    assert not noise_of(Counting(), torch.randn(20, 9), thorough=True)[0].any()


class TwoScales(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 2)
        self.layer.weight.data[0] *= 1e6

    def forward(self, x):
        return self.layer(x)


def test_a_large_channels_noise_is_no_excuse_for_a_small_one():
    (noise,) = noise_of(TwoScales(), torch.randn(30, 64), thorough=True)
    assert noise[:, 0].min() > 1e-2 and noise[:, 1].max() < 1e-5


class Best(nn.Module):
    def forward(self, x):
        return x.topk(2).indices, x[x > x.topk(2).indices[0, 0]]


def test_a_tie_excuses_only_the_values_and_shapes_that_hang_on_it():
    places, selected = noise_of(Best(), torch.tensor([[1.5, 1.5, 0.5], [0.5, 2.5, 1.5]]).flip(1), thorough=True)
    assert np.isinf(places).tolist() == [[True, True], [False, False]]
    assert np.isnan(selected)
