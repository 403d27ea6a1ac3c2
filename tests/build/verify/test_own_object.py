"""The reference is the user's own object, with its hooks, and with what it writes into its inputs."""

import functools
import json

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from tests.driving import export, randn

pytestmark = pytest.mark.slow

SAMPLES = randn((1, 6), (3, 6), (2, 6))


class Hooked(nn.Module):
    """A hook hands an inner layer's output to forward. The model has run once, so a stale one is at hand."""

    def __init__(self, register):
        super().__init__()
        self.trunk, self.head = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8)), nn.Linear(8, 2)
        self.caught = {}
        self.trunk[1].register_forward_hook(register(self))
        self(torch.zeros(1, 6))

    def forward(self, x):
        self.trunk(x)
        return self.head(self.caught["hidden"])


def keep(store, module, inputs, output):
    store["hidden"] = output


def over_the_dict(model):
    store = model.caught
    return lambda *args: keep(store, *args)


def through_another_closure(model):
    inner = over_the_dict(model)
    return lambda *args: inner(*args)


HOOKS = {
    "closure over the model": lambda model: lambda *args: keep(model.caught, *args),
    "closure over its dict": over_the_dict,
    "closure over a closure": through_another_closure,
    "default argument": lambda model: lambda module, inputs, output, store=model.caught: keep(store, 0, 0, output),
    "partial": lambda model: functools.partial(keep, model.caught),
    "partial of a closure": lambda model: functools.partial(over_the_dict(model)),
}


def assert_right(path, model):
    x = torch.randn(4, 6)
    np.testing.assert_allclose(modelport.load(path)(x)["output_0"], model(x).detach(), atol=1e-5)


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_follows_the_copy_and_the_users_object_stays_as_it_was(hook, tmp_path):
    model = Hooked(HOOKS[hook]).eval()
    before = model.caught["hidden"]
    export(model, SAMPLES, tmp_path / "out")
    assert model.caught["hidden"] is before
    assert_right(tmp_path / "out", model)


class Catcher:
    def __init__(self, model):
        self.store = model.caught


def test_a_hook_that_no_copy_can_follow_is_refused(tmp_path):
    def register(model):
        outside = Catcher(model)
        return lambda *args: keep(outside.store, *args)

    model = Hooked(register).eval()
    try:
        export(model, SAMPLES, tmp_path / "out")
    except modelport.VerificationError as error:
        assert "copy of the model" in str(error)
    else:
        assert_right(tmp_path / "out", model)


class Forgetful(nn.Linear):
    def __deepcopy__(self, memo):
        return nn.Linear(self.in_features, self.out_features).requires_grad_(False).apply(lambda m: m.weight.fill_(1))


def test_a_copy_with_other_answers_is_never_the_reference(tmp_path):
    with pytest.raises(modelport.VerificationError, match=r"copy of the model|random"):
        export(nn.Sequential(Forgetful(6, 2, bias=False)).eval(), [torch.randn(2, 6)], tmp_path / "out")


class Step(nn.Module):
    def __init__(self):
        super().__init__()
        self.key = nn.Linear(6, 6)

    def forward(self, x, cache, position):
        cache.index_copy_(1, position, self.key(x))
        return (x @ cache.transpose(1, 2)).softmax(-1) @ cache


class Totals(nn.Module):
    def forward(self, x, state):
        state["total"] += x.sum(1)
        state["recent"][:, :2] = x[:, 0, :2]
        return state["total"] + state["recent"]


@pytest.mark.parametrize("format", ["onnx", "ts-trace", "ts-script", "pt2"])
def test_a_cache_that_the_model_writes_into_is_written_by_the_loaded_one(format, tmp_path):
    model = Step().eval()
    samples = [
        {"x": torch.randn(rows, 1, 6), "cache": torch.randn(rows, 8, 6), "position": torch.tensor([place])}
        for rows, place in ((1, 0), (2, 3), (1, 5))
    ]
    report = export(model, samples, tmp_path / "out", to=format)
    assert any("writes into its input cache" in warning for warning in report.warnings)
    assert json.loads((tmp_path / "out/manifest.json").read_text())["format_version"] == 5
    loaded, theirs, ours = modelport.load(tmp_path / "out"), torch.zeros(1, 8, 6), np.zeros((1, 8, 6), np.float32)
    for place in range(4):
        x, position = torch.randn(1, 1, 6), torch.tensor([place])
        (got,) = loaded(x=x, cache=ours, position=position).values()
        np.testing.assert_allclose(got, model(x, theirs, position).detach(), atol=1e-5)
    np.testing.assert_allclose(ours, theirs.detach(), atol=1e-5)


def test_nested_inputs_are_written_too(tmp_path):
    def state():
        return {"total": torch.zeros(2, 3), "recent": torch.ones(2, 3)}

    export(Totals().eval(), [{"x": torch.randn(2, n, 3), "state": state()} for n in (4, 7)], tmp_path / "out")
    loaded, theirs, ours = modelport.load(tmp_path / "out"), state(), state()
    for x in torch.randn(3, 2, 5, 3):
        np.testing.assert_allclose(loaded(x=x, state=ours)["output_0"], Totals()(x, theirs), atol=1e-5)


class Recurrent(nn.Module):
    def __init__(self, has_default):
        super().__init__()
        self.cell, self.has_default = nn.GRUCell(3, 5), has_default

    def forward(self, x, hidden=None):
        assert self.has_default or hidden is not None
        hidden = self.cell(x, hidden)
        return hidden.sum(1), hidden


@pytest.mark.parametrize("has_default", [True, False])
def test_the_first_samples_state_is_not_every_streams(has_default, tmp_path):
    model, private = Recurrent(has_default).eval(), torch.rand(1, 5)
    samples = [{"x": torch.randn(1, 3), "hidden": private}, *({"x": torch.randn(1, 3)} for _ in range(4))]
    export(model, samples, tmp_path / "out", state={"output_1": "hidden"})
    stored = [array for file in (tmp_path / "out").rglob("*.npz") for array in np.load(file).values()]
    assert not any(np.array_equal(array, private) for array in stored)
    stream, x = modelport.load(tmp_path / "out").stream(), torch.randn(1, 3)
    if has_default:
        np.testing.assert_allclose(stream(x)["output_0"], model(x)[0].detach(), atol=1e-5)
    else:
        with pytest.raises(modelport.InputError, match='Give "hidden" in the first call'):
            stream(x)
        stream(x, hidden=private)
        np.testing.assert_allclose(stream(x)["output_0"], model(x, model(x, private)[1])[0].detach(), atol=1e-5)
