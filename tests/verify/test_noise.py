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
