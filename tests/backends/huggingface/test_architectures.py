"""A tiny model for each pattern that exporters stumble on: experts, a scan over time, and two kinds of window."""

import pytest

import modelport
from tests.driving import benchmark

pytestmark = pytest.mark.slow

tiny_architectures = benchmark("tiny_architectures")
CHANGES = {
    "mixtral": {"num_hidden_layers": 1},
    "mamba": {"num_hidden_layers": 1},
    "longformer": {"num_hidden_layers": 1, "attention_window": 8},
    "swin": {"depths": [2], "num_heads": [2], "window_size": 4, "image_size": 16},
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", CHANGES)
def test_is_right_at_other_sizes(kind, tmp_path):
    model, samples, checks = tiny_architectures.build(kind, **CHANGES[kind])
    model.save_pretrained(tmp_path / "model")

    class Unsendable(dict):
        pass

    # Whether any token has global attention hangs on the mask's values, and a trace freezes that.
    freezes, samples = kind == "longformer", list(map(Unsendable, samples))
    report = modelport.export(tmp_path / "model", samples, tmp_path / "out", budget=1, allow_untaken_branches=freezes)
    assert any("Waived" in each and "modeling_longformer.py" in each for each in report.warnings) == freezes
    loaded = modelport.load(tmp_path / "out")
    for inputs in checks:
        assert loaded(**inputs)["logits"] == pytest.approx(tiny_architectures.answer(model, inputs), abs=1e-3)
