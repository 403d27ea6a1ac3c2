"""Exported programs in 16 bits."""

import dataclasses

import pytest
import torch
from torch import nn

from modelport.backends.torch.programs import half
from tests.backends.torch.device.models import Listener, Tagger, assert_answers, noise, opened, program, tokens


def lowered(job, precision):
    target = job.target.with_name(f"{precision}.pt2")
    job = dataclasses.replace(job, parent=job.target, target=target, options={"precision": precision})
    return job, [each.precision for each in half.run(job).layers]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 4e-3), ("bf16", 3e-2)])
@pytest.mark.parametrize(
    ("kind", "make", "count"), [(Tagger, tokens, 5), (Listener, lambda rows, length: noise(rows, 4, length), 4)]
)
def test_every_layer_is_lowered_and_takes_other_sizes(kind, make, count, precision, tolerance, tmp_path):
    job, layers = lowered(program(model := kind(), make(2, 7), {2: "batch", 7: "length"}, tmp_path), precision)
    assert layers == [precision] * count
    weights = torch.export.load(job.target).state_dict.values()
    assert {each.dtype for each in weights} == {half.HALF_TYPES[precision]}
    for inputs in (make(1, 1), make(5, 23)):
        assert_answers(opened(job)(inputs), model, inputs, tolerance)
    with pytest.raises(AssertionError):
        assert_answers(opened(job)(inputs), model, inputs, 1e-5)


class Scaled(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.gain, self.layers = gain, nn.ModuleList(nn.Linear(8, 8, bias=False) for _ in range(3))

    def forward(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x) * self.gain) / self.gain)


@pytest.mark.parametrize("gain", [1e6, 1e-7])
def test_a_layer_that_leaves_the_range_of_fp16_stays_in_fp32(gain, tmp_path):
    exact = program(model := Scaled(gain), noise(3, 8), {3: "batch"}, tmp_path)
    job, layers = lowered(exact, "fp16")
    assert layers == ["fp16", "fp32", "fp16"] and lowered(exact, "bf16")[1] == ["bf16"] * 3
    assert_answers(opened(job)(noise(9, 8, seed=1)), model, noise(9, 8, seed=1), 4e-3)


class Overwriting(nn.Module):
    """Its second layer reads a view of the first one's result, after a write into that. One weight is used twice."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(4, 4)

    def forward(self, x):
        whole = self.first(x)
        halves = whole.view(-1, 4)
        whole.relu_()
        return self.second(halves) + self.second.weight.sum()


def test_a_write_between_two_layers_is_not_lost(tmp_path):
    job, _ = lowered(program(model := Overwriting(), noise(3, 8), {3: "batch"}, tmp_path), "fp16")
    assert_answers(opened(job)(noise(5, 8)), model, noise(5, 8), 4e-3)
