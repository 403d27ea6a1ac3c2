"""What is particular to ExecuTorch. test_conformance.py has what every format does."""

import numpy as np
import pytest
import torch
from torch import nn

import modelport
from modelport.backends.executorch import int8
from tests.driving import export, randn


def test_int8_of_a_convolutional_network_is_static_small_and_runs_on_xnnpack_alone(tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(8, 64, 3), nn.ReLU(), nn.Conv2d(64, 32, 3)).eval()
    samples = randn(*[(1, 8, 8, 8)] * 130, name="input")
    options = {"max_batch_size": 4, "threads": 1, "min_agreement": 0.95}  # An untrained model has many near ties.
    report = export(model, samples, tmp_path / "out", to="executorch", precision="int8", **options)
    (found,) = (each for each in report.candidates if each.path)
    assert (found.status, found.size_bytes < report.source.size_bytes / 2) == ("verified", True)
    assert found.steps[-1].startswith("static int8; ExecuTorch, with 1 part(s) on XNNPACK")
    loaded, x = modelport.load(tmp_path / "out"), torch.randn(4, 8, 8, 8)
    expected = model(x).detach().numpy()
    assert 0 < np.linalg.norm(loaded(x)["output_0"] - expected) < 0.05 * np.linalg.norm(expected)
    with pytest.raises(modelport.InputError, match=r"in 1\.\.4\. Build it again with --max-batch-size"):
        loaded(torch.randn(5, 8, 8, 8))


def test_the_layer_whose_input_has_outliers_is_the_first_to_stay_in_float(tmp_path):
    from modelport.build.core.job import Job
    from modelport.runtime.core.signature import Signature, TensorSpec
    from modelport.runtime.core.tensors import Case, write_case

    torch.manual_seed(0)
    model, x = nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))).eval(), torch.randn(8, 16)
    model[0].bias.data[0], model[1].weight.data[:, 0] = 300, 0
    write_case(case := tmp_path / "case.npz", Case({"x": x.numpy()}))
    job = Job("forward", Signature((TensorSpec("x", "float32", (8, 16)),), (), {}), tmp_path, calibration=(case,))
    module = torch.export.export(model, (x,)).module(check_guards=False)
    layers = int8._layers(module, "linear")
    assert int8._noisiest_first(module, layers, job)[0] is layers[1]
