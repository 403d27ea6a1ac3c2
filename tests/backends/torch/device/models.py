"""Small models for the tests of devices. MODELPORT_TEST_DEVICE says where they run: `cpu` by default, or `cuda`."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from modelport.backends.torch.export import pt2
from modelport.backends.torch.source.module import open_module
from modelport.build.core.job import Job
from modelport.build.sources.source import Context
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from modelport.runtime.engines.runner import Artifact, open_runner

DEVICE = os.environ.get("MODELPORT_TEST_DEVICE", "cpu")
ON_DEVICE = {} if DEVICE == "cpu" else {"device": DEVICE}
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs an NVIDIA GPU, and MODELPORT_TEST_DEVICE=cuda")


class Tagger(nn.Module):
    """It makes tensors of its own, has two tables, and ignores what its mask hides."""

    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 16), nn.Embedding(40, 16)
        self.project, self.head = nn.Linear(16, 48), nn.Linear(16, 5)

    def forward(self, ids, mask):
        x = self.words(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        query, key, value = self.project(x)[:, None].chunk(3, -1)
        hidden = (1 - mask[:, None, None].to(x.dtype)) * torch.finfo(x.dtype).min
        x = x + nn.functional.scaled_dot_product_attention(query, key, value, hidden)[:, 0]
        return {"states": x, "first": self.head(x[:, 0])}


def tokens(rows, length, seed=0):
    """The last of several rows is padded."""
    ids = np.random.default_rng(seed).integers(50, size=(rows, length))
    mask = np.ones_like(ids)
    mask[1:][-1:, (length + 1) // 2 :] = 0
    return {"ids": ids, "mask": mask}


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.front, self.head = nn.Conv1d(4, 8, 3, padding=1), nn.Linear(6, 3)
        self.lstm, self.gru = nn.LSTM(8, 8, batch_first=True, bidirectional=True), nn.GRU(16, 6, batch_first=True)

    def forward(self, x):
        states = self.gru(self.lstm(self.front(x).relu_().transpose(1, 2))[0])[0]
        return self.head(states.contiguous().view(-1, 6)).view(x.shape[0], -1, 3)


class Making(nn.Module):
    """Each way in which a model comes by a tensor of its own."""

    def __init__(self):
        super().__init__()
        self.layer, self.plain = nn.Linear(4, 4), torch.ones(4)
        self.register_buffer("kept", torch.ones(4), persistent=False)

    def forward(self, x):
        made = torch.arange(x.shape[0], device=x.device)[:, None] + torch.ones(4).to(x.device) + x.new_ones(4)
        return self.layer(x) + made + torch.tensor([1.0, 2, 3, 4], device=x.device) + self.kept + self.plain.to(x)


def noise(*shape, seed=0):
    return {"x": np.random.default_rng(seed).standard_normal(shape, np.float32)}


def answers(model, inputs):
    with torch.no_grad():
        result = model(**{name: torch.tensor(array) for name, array in inputs.items()})
    return [each.numpy() for each in (result.values() if isinstance(result, dict) else [result])]


def assert_answers(outputs, model, inputs, tolerance=1e-4):
    for got, wanted in zip(outputs, answers(model, inputs), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=0))


def signature_of(model, inputs, axes):
    """Each size of the example that is among `axes` stands for that axis."""

    def specs(arrays):
        shapes = {name: tuple(axes.get(size, size) for size in array.shape) for name, array in arrays.items()}
        return tuple(TensorSpec(name, array.dtype.name, shapes[name]) for name, array in arrays.items())

    entry = open_module(model.eval(), "model", Context(threads=2)).entries["forward"]
    outputs = entry(next(iter(entry.bind([("", inputs)]))))
    return entry, Signature(specs(inputs), specs(outputs), dict.fromkeys(axes.values(), Axis(probed=(1, 2, 9))))


def program(model, inputs, axes, folder):
    """The job that has exported the model."""
    entry, signature = signature_of(model, inputs, axes)
    write_case(folder / "example.npz", Case(inputs))
    job = Job("forward", signature, folder / "forward.pt2", examples=(folder / "example.npz",))
    pt2.run(job, entry)
    return job


def opened(job, **options):
    return open_runner(Artifact("pt2", {"forward": job.target}, ON_DEVICE | options), "forward", job.signature, 2)
