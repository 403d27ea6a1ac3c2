import numpy as np
import pytest
import torch

import modelport
from modelport.backends.torch.source.overrides import without_autocast
from modelport.backends.torch.source.weights import hash_module
from modelport.runtime.core.nesting import flatten_outputs
from tests.backends.torch.unusual_models import MODELS
from tests.driving import export
from tests.tiers import mostly_slow


@pytest.mark.parametrize("name", mostly_slow(MODELS, 3))
def test_it_reaches_a_correct_onnx_artifact(name, tmp_path):
    model, samples, checks = MODELS[name]()
    report = export(model, samples, tmp_path / "out")
    assert any("autocast" in warning for warning in report.warnings) == name.startswith("autocast")
    loaded = modelport.load(tmp_path / "out")
    for inputs in checks:
        with torch.no_grad(), without_autocast():
            wanted = flatten_outputs(model(**inputs))
        for got, tensor in zip(loaded(**inputs).values(), wanted.values(), strict=True):
            np.testing.assert_allclose(got, tensor.resolve_conj().numpy(), atol=1e-4, strict=True)
    with torch.autocast("cpu"):
        assert torch.is_autocast_enabled("cpu")


def test_a_model_with_other_sparse_weights_is_another_model():
    model = MODELS["sparse_in_csr"]()[0]
    before = hash_module(model, "", None)
    model.graph = model.graph * 2
    assert hash_module(model, "", None) != before
