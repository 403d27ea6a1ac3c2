"""What a model reads out of its input's contents stays in the graph, or the export is refused."""

import importlib
import textwrap

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from tests.driving import assert_same_answers, export, randn

pytestmark = pytest.mark.slow

SAMPLES = randn((1, 4), (3, 4), (2, 4))
LATER = [{"x": torch.tensor([[0.5, -999, 1, 0], [-999, -999, 2, 3]])}]
FILL = "x = torch.where(x == -999, 0.0, x)"
KEPT = {
    "branch": f"if (x == -999).any():\n    {FILL}",
    "flag": f"has_gaps = bool((x == -999).any())\nif has_gaps:\n    {FILL}",
    "count": f"count = int((x == -999).sum())\nif count > 0:\n    {FILL}",
    "factor": "x = x - (x == -999).float().max().item() * torch.where(x == -999, x, 0.0)",
    "selection": f"if len(x[x == -999]):\n    {FILL}",
    "matches": f"if (x == -999).nonzero().numel() > 0:\n    {FILL}",
    "equal": f"if not torch.equal(x, x.clamp(min=-998)) and (x == -999).any():\n    {FILL}",
}
OUT_OF_REACH = {
    "list": f"if -999 in x.flatten().tolist():\n    {FILL}",
    "set": "x = x + len({value for value in x.flatten().tolist() if value == -999})",
    "rebuilt": "x = x * torch.tensor([1 - (x == -999).any().float()])",
    "data": "x = x * (x.data != -999)",
}


class Cleaned(nn.Module):
    def __init__(self, clean):
        super().__init__()
        self.clean, self.body = clean, nn.Linear(4, 2)

    def forward(self, x):
        return self.body(self.clean(x))


@pytest.fixture
def with_installed(tmp_path, monkeypatch, request):
    def make(body):
        name = f"cleaning_{abs(hash(request.node.name))}"
        (site := tmp_path / "site-packages").mkdir()
        (site / f"{name}.py").write_text(
            f"import torch\ndef clean(x):\n{textwrap.indent(body, '    ')}\n    return x\n"
        )
        monkeypatch.syspath_prepend(site)
        torch.manual_seed(0)
        return Cleaned(importlib.import_module(name).clean).eval()

    return make


@pytest.mark.parametrize("form", KEPT)
def test_an_installed_helper_keeps_its_decision_on_the_contents(form, with_installed, tmp_path):
    model = with_installed(KEPT[form])
    export(model, SAMPLES, tmp_path / "out")
    assert_same_answers(modelport.load(tmp_path / "out"), model, LATER + SAMPLES)


@pytest.mark.parametrize("form", OUT_OF_REACH)
def test_what_no_route_keeps_is_refused_with_its_line(form, with_installed, tmp_path):
    model = with_installed(OUT_OF_REACH[form])
    try:
        export(model, SAMPLES, tmp_path / "out")
    except modelport.VerificationError as error:
        assert ".py:3" in str(error) and not (tmp_path / "out").exists()
    else:
        assert_same_answers(modelport.load(tmp_path / "out"), model, LATER)


@pytest.mark.parametrize(
    ("condition", "rows"), [("x.shape[0] > limit", 5001), ("x.size(0) == limit", 300), ("x.size(0) % limit == 0", 250)]
)
def test_an_installed_helper_that_branches_on_a_size_is_right_or_refused(condition, rows, with_installed, tmp_path):
    model = with_installed(f"limit = {rows - ('>' in condition)}\nif {condition}:\n    x = x * 2")
    try:
        export(model, SAMPLES, tmp_path / "out")
    except modelport.VerificationError as error:
        assert "is wrong at" in str(error)
    else:
        assert_same_answers(modelport.load(tmp_path / "out"), model, randn((rows, 4)))


def test_a_check_or_a_log_in_a_helper_is_no_frozen_value(with_installed, tmp_path):
    body = "assert x.abs().max() < 1e30\nif x.isnan().any():\n    raise ValueError"
    body += "\nimport logging\nlogging.debug(x.max().item())"
    report = export(with_installed(body), SAMPLES, tmp_path / "out")
    assert report.candidates[0].steps == ("legacy exporter",)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)

    def forward(self, x, mask):
        return self.layers(x, mask)


def test_a_mask_that_was_causal_in_the_samples_may_be_any(tmp_path):
    model = Decoder().eval()
    causal = nn.Transformer.generate_square_subsequent_mask(5)
    export(model, [{"x": torch.randn(1, 5, 8), "mask": causal} for _ in range(3)], tmp_path / "out")
    assert_same_answers(modelport.load(tmp_path / "out"), model, [{"x": torch.randn(1, 5, 8), "mask": causal.T}])


class Rent(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 2)

    def forward(self, x):
        hidden = self.body(x).tanh()
        risk = np.interp(hidden[0, 1].item(), [-1, 0, 1], [0, 0.1, 0.4])
        return torch.stack([6000 + 2000 * hidden[:, 0], torch.full_like(hidden[:, 0], risk)], 1)


def test_a_frozen_column_beside_a_large_one_is_refused_even_if_freezing_is_waived(tmp_path):
    with pytest.raises(modelport.VerificationError, match="is wrong at"):
        export(Rent().eval(), randn(*[(1, 4)] * 6), tmp_path / "out", to="ts-trace", allow_untaken_branches=True)
