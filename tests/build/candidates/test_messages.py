"""Advice fits the evidence, and a call that a bundle was not built for is refused."""

import json

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import modelport
from modelport.build.candidates.advice import advise
from modelport.build.reference.probes import Probe
from modelport.build.verify.gates import Mismatch, repeats_draws
from modelport.runtime.core.signature import Axis, Signature, TensorSpec
from modelport.runtime.core.tensors import Case, write_case
from tests.driving import assert_same_answers, command, export, randn, write_model

pytestmark = pytest.mark.slow

SIGNATURE = Signature((TensorSpec("x", "float32", ("batch", "time")),), (), {"batch": Axis(), "time": Axis()})
SIZES = {"sample": [(1, 8), (1, 12)], "shape": [(2, 1), (2, 8), (2, 40), (2, 99)], "value": [(2, 8)], "gap": [(2, 8)]}


@pytest.fixture
def probes(tmp_path):
    found = {}
    for kind, shape in ((kind, shape) for kind, shapes in SIZES.items() for shape in shapes):
        write_case(path := tmp_path / f"{len(found)}.npz", Case({"x": np.zeros(shape, "f4")}))
        found[kind, shape[1]] = Probe(path, kind, kind)
    return found


@pytest.mark.parametrize(
    ("missed", "said", "unsaid"),
    [
        ([("gap", 8)], "NaNs", "--"),
        ([("value", 8)], "underflows", "--"),
        ([("shape", 99)], "--dynamic x:1=1..40.", "NaN"),
        ([("shape", 1)], "--dynamic x:1=8...", "underflows"),
        ([("sample", 12), ("shape", 99)], "", "--"),
    ],
)
def test_advice_follows_the_kind_of_miss(missed, said, unsaid, probes):
    misses = {probes[each]: Mismatch(probes[each], "") for each in missed}
    text = " ".join(advise(misses, list(probes.values()), SIGNATURE, "", lambda: None))
    assert said in text
    assert unsaid not in text
    assert "Keep sizes" not in text


def test_an_artifact_whose_own_noise_never_changes_is_found_out(probes):
    signature = Signature(SIGNATURE.inputs, (TensorSpec("y", "float32", ()),), SIGNATURE.axes)
    random, checks = np.random.default_rng(0), list(probes.values())
    assert repeats_draws(lambda given: [np.float32(given["modelport_seed"])], signature, checks)
    assert not repeats_draws(lambda given: [np.float32(given["modelport_seed"] or random.random())], signature, checks)


class Warp(nn.Module):
    def forward(self, x):
        return F.grid_sample(x, x[:, :3].permute(0, 2, 3, 4, 1).tanh(), align_corners=False)


@pytest.mark.parametrize(("options", "written"), [({}, 20), ({"opset": 18}, 18)])
def test_a_newer_opset_is_used_unless_the_user_fixed_one(options, written, tmp_path):
    samples = randn((1, 3, 2, 3, 4))
    export(Warp().eval(), samples, tmp_path / "out", static="all", **options)
    assert_same_answers(modelport.load(tmp_path / "out"), Warp(), samples)
    assert onnx.load(tmp_path / "out/onnx-fp32/forward.onnx").opset_import[0].version == written


class Switched(nn.Module):
    def forward(self, x, mode="sum", first=None):
        y = x.sum(1) if mode == "sum" else x.amax(1)
        return y if first is None else y - first


def test_a_switch_picks_its_variant_and_an_unsampled_one_is_refused(tmp_path):
    calls = [{"x": torch.randn(2, 3), "mode": "sum"}, {"x": torch.randn(1, 5), "mode": "max"}]
    export(Switched().eval(), calls, tmp_path / "out")
    model = modelport.load(tmp_path / "out")
    assert model.entries == ("forward",)
    assert_same_answers(model, Switched(), [{"x": torch.randn(4, 9), "mode": mode} for mode in ("max", "sum")])
    for other in ({"mode": "mean"}, {"mode": "sum", "first": torch.ones(2)}):
        with pytest.raises(modelport.InputError, match=r"not built for a call with x.*mode='max'"):
            model(torch.ones(2, 3), **other)


def test_the_command_exports_a_noisy_model_with_state_and_runs_it(tmp_path):
    source = write_model(
        tmp_path / "walk.py",
        """
        class Walk(nn.Module):
            place = None

            def forward(self, x):
                self.place = x if self.place is None else 0.5 * self.place + x
                return self.place + 1e-3 * torch.randn_like(x)

        def get_model():
            return Walk().eval()

        def get_samples():
            return [torch.randn(1, 3) for _ in range(4)]
        """,
    )
    said = command("export", source, "--to", "onnx", "-o", tmp_path / "out", "--budget", 1).stdout
    assert "outputs = stream(x=...)" in said
    (tmp_path / "chunks").mkdir()
    for number in range(2):
        np.save(tmp_path / f"chunks/{number}.npy", np.ones((1, 3), "f4"))
    answers = json.loads(command("run", tmp_path / "out", "--samples", tmp_path / "chunks", "--json").stdout)
    assert [each["outputs"]["output_0"][0][0] for each in answers] == pytest.approx([1, 1.5], abs=0.01)
    with pytest.raises(modelport.InputError, match=r"remembers its earlier calls.*stream\(\)"):
        modelport.load(tmp_path / "out")(np.ones((1, 3), "f4"))
