"""Packaging of real exports."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from modelport.runtime.core.errors import InputError
from tests.build.deploy.served_bundle import package, parse, ports, read_config, write_bundle
from tests.driving import export, randn


class Pair(nn.Module):
    def forward(self, x):
        return x.relu(), x.sum(1)


class Named(nn.Module):
    def forward(self, x):
        return {"y": x.relu()}


class AlongTime(nn.Module):
    def forward(self, x):
        return x.cumsum(0)


def test_independent_rows_are_batched_and_torchscript_is_named_by_position(tmp_path):
    export(Pair().eval(), randn((2, 4)), tmp_path / "b", to=["onnx", "ts-trace"])
    for name in ("onnx", "ts-trace"):
        (model,) = package(tmp_path / "b", tmp_path / "models", "--artifact", name, "--name", name)
        assert model["max_batch_size"] == 32
    config = read_config(tmp_path / "models/ts-trace")
    assert ports(config.input) == [("x__0", "TYPE_FP32", [4])]
    assert [port.name for port in config.output] == ["output_0__0", "output_1__1"]
    assert len(torch.jit.load(tmp_path / "models/ts-trace/1/model.pt")(torch.ones(3, 4))) == 2


def test_an_axis_0_that_is_time_is_not_batched(tmp_path):
    export(AlongTime().eval(), randn((5, 4), (3, 4)), tmp_path / "b")
    (model,) = package(tmp_path / "b", tmp_path / "models")
    assert model["max_batch_size"] == 0 and "depends on the other rows" in model["notes"][0]


def test_torchscript_that_returns_a_dict_is_refused(tmp_path):
    export(Named().eval(), randn((2, 4)), tmp_path / "b", to="ts-trace")
    with pytest.raises(InputError, match="returns Dict"):
        package(tmp_path / "b", tmp_path / "models")


def test_a_graph_whose_scalars_were_given_an_axis_computes_the_same(tmp_path):
    graph = parse("(float[4] x, int64 at) => (float y) { y = Gather(x, at) }")
    package(write_bundle(tmp_path / "b", graph), tmp_path / "models")
    session = onnxruntime.InferenceSession(tmp_path / "models/net/1/model.onnx")
    assert session.run(["y"], {"x": np.float32([5, 6, 7, 8]), "at": np.array([2])})[0].tolist() == [7]
