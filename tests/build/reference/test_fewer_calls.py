"""What makes probing and the hold-out cheaper leaves the source's answers as they were."""

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from modelport.backends.torch.source.copies import is_unchanged, light_copy
from modelport.build.reference import holdout
from tests.driving import export, in_process, randn


class Counted(nn.Module):
    """With `ties`, rows that hold a marker, which no probe has, are centred over their batch."""

    def __init__(self, ties=False):
        super().__init__()
        self.layer, self.ties = nn.Linear(64, 64), ties

    def forward(self, x):
        marked = (x[:, :1, :1] == 0.125).float() * self.ties
        return self.layer(x + marked * (x - x.mean(0, keepdim=True)))


@pytest.mark.parametrize("ties", [False, True])
def test_the_hold_out_is_batched_only_where_that_gives_each_sample_its_own_answer(tmp_path, monkeypatch, ties):
    torch.manual_seed(0)
    model, samples = in_process(Counted(ties).eval()), randn(*[(1, 4 + n % 2, 64) for n in range(200)])
    for sample in samples[::-1][:60] + samples[:60]:
        sample["x"][0, 0, 0] = 0.125
    answer_in_batches, answers, rows = holdout.answer_in_batches, {}, []

    def noting(entry, reference, kept, independent):
        def call(inputs):
            rows.append(len(inputs["x"]))
            return entry(inputs)

        for each, case in answer_in_batches(call, reference, kept, independent):
            answers[each.name] = case
            yield each, case

    monkeypatch.setattr(holdout, "answer_in_batches", noting)
    modelport.export(model, samples, tmp_path / "out", precision="fp16", budget=20)
    assert len(answers) > 50 and (ties or len(rows) < len(answers) / 4)
    for case in answers.values():
        alone = model(torch.from_numpy(case.inputs["x"])).detach().numpy()
        np.testing.assert_allclose(*case.outputs.values(), alone, atol=1e-5)


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.steps, self.seen = nn.BatchNorm1d(2), 0, {"sizes": []}


CHANGES = {
    "a number": lambda copy: setattr(copy, "steps", 1),
    "a new attribute": lambda copy: setattr(copy.norm, "cache", None),
    "a nested list": lambda copy: copy.seen["sizes"].append(3),
    "a buffer": lambda copy: copy.norm.running_mean.data.add_(1),
    "a parameter": lambda copy: setattr(copy.norm, "bias", nn.Parameter(torch.ones(2))),
    "a layer": lambda copy: setattr(copy, "norm", nn.Identity()),
    "its mode": lambda copy: copy.eval(),
    "a hook": lambda copy: copy.register_forward_hook(print),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_copy_is_used_again_after_an_error_only_if_nothing_in_it_has_changed(change):
    module = Holder()
    copy = light_copy(module)
    assert is_unchanged(copy, module)
    CHANGES[change](copy)
    assert not is_unchanged(copy, module)


def test_a_copy_that_holds_an_unknown_object_counts_as_changed():
    module = Holder()
    module.random = np.random.default_rng(0)
    assert not is_unchanged(light_copy(module), module)


class Halving(nn.Module):
    def forward(self, x):
        levels = [x]
        for _ in range(5):
            levels.append(nn.functional.max_pool1d(levels[-1], 2, ceil_mode=True))
        return levels[3] + nn.functional.interpolate(levels[5], scale_factor=4.0)


def test_a_network_that_takes_only_some_sizes_is_not_bounded_at_the_first_that_it_refuses(tmp_path):
    export(Halving(), randn((1, 2, 320), (1, 2, 256)), tmp_path / "out")
    for size in (64, 1280, 4096):
        (answer,) = modelport.load(tmp_path / "out")(x=np.ones((1, 2, size), np.float32)).values()
        assert answer.shape[2] == size // 8
