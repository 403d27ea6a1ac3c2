"""Where the source's own answer hangs on a tie, any answer passes there, and only there."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import modelport
from modelport.backends.onnx.source import OnnxEntry
from modelport.build.verify.stability import measure_noise
from modelport.runtime.core.tensors import Case
from tests.build.verify.test_mutations import raise_limit, subject
from tests.driving import assert_same_answers, export


class Detector(nn.Module):
    """On a bright image all scores are 1, and which boxes suppress which follows their order."""

    def __init__(self):
        super().__init__()
        self.head = nn.Conv2d(3, 2, 8, 8)
        self.register_buffer("centres", torch.arange(64.0))

    def forward(self, image):
        scores, half = (6 * self.head(image - 0.4)[0].flatten(1)).sigmoid()
        spans = torch.stack([self.centres - 4 * half, self.centres + 4 * half], 1)[scores > 0.25]
        scores, order = scores[scores > 0.25].sort(descending=True)
        spans = spans[order]
        common = torch.minimum(spans[:, None, 1], spans[:, 1]) - torch.maximum(spans[:, None, 0], spans[:, 0])
        kept = (common.triu(1) > 2).sum(0) == 0
        return {"spans": spans[kept], "scores": scores[kept]}


def test_a_detector_whose_scores_tie_on_extreme_probes_is_exported(tmp_path):
    torch.manual_seed(0)
    model = Detector().eval()
    report = export(model, list(torch.rand(8, 1, 3, 64, 64)), tmp_path / "out")
    assert any("drawn in place of" in warning for warning in report.warnings)
    assert_same_answers(modelport.load(tmp_path / "out"), model, [{"image": x} for x in torch.rand(10, 1, 3, 64, 64)])


class Pairs(nn.Module):
    """Most scores are zero, so every probe has ties among its places."""

    def forward(self, x):
        values, places = (x - 1).relu().topk(6)
        return (torch.cat([values.clamp(max=50), places.float()], 1),)


def test_a_tie_in_one_part_of_an_output_excuses_nothing_in_another():
    torch.manual_seed(0)
    with subject(Pairs(), [{"x": torch.randn(8, 8)}]) as made:
        assert made.passes(made.mutated(lambda graph: None))
        assert not made.passes(made.mutated(raise_limit))


@pytest.mark.parametrize(
    ("body", "x", "is_unstable"),
    [
        ("v, i = TopK(x, k) y = Cast<to = 1>(i)", [[2.5, 2.5, 0.5], [0.5, 2.5, 1.5]], [True, False]),
        ("s = ReduceSum(x, k) d = Sub(s, one) y = Sign(d)", [[0.5, 0.25, 0.25], [0.5, 2.5, 1.5]], [True, False]),
    ],
    ids=["a tie", "a sum on a threshold"],
)
def test_an_onnx_source_is_disturbed_too(body, x, is_unstable, tmp_path):
    text = f"""<ir_version: 8, opset_import: ["" : 17]>
    g (float[n, 3] x) => (float[n, 1] y) <int64[1] k = {{1}}, float one = {{1}}> {{ {body} }}"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    entry, inputs = OnnxEntry(tmp_path / "model.onnx", 1), {"x": np.float32(x)}
    noise = measure_noise(entry, Case(inputs, entry(inputs)), {}, is_sample=True, thorough=True)["y"]
    assert (noise[:, 0] > 0.5).tolist() == is_unstable
