"""Each model is exported from its samples, and then called as its source is, on inputs that came later."""

import numpy as np
import pytest
import torch

import modelport
from modelport.runtime.core.nesting import flatten_outputs
from tests.backends.torch.torch_models import MODELS
from tests.driving import assert_same_answers, export
from tests.tiers import mostly_slow

DRAWS = 300
pytestmark = pytest.mark.filterwarnings("ignore")


def of_kind(*kinds):
    return [name for name, each in MODELS.items() if each.kind in kinds]


def exported(name, folder):
    case = MODELS[name]
    export(case.model(), case.samples(), folder / "out")
    return modelport.load(folder / "out")


@pytest.mark.parametrize("name", mostly_slow(sorted(MODELS.keys() - set(of_kind("noise", "state"))), 4))
def test_gives_the_answers_of_its_source(name, tmp_path):
    assert_same_answers(exported(name, tmp_path), MODELS[name].model(), MODELS[name].checks())


@pytest.mark.parametrize("name", of_kind("noise"))
def test_draws_noise_of_its_own_from_the_same_distribution(name, tmp_path):
    loaded, model, inputs = exported(name, tmp_path), MODELS[name].model(), MODELS[name].checks()[0]
    ours = np.stack([loaded(**inputs)["output_0"] for _ in range(DRAWS)])
    theirs = np.stack([model(**inputs).detach().numpy() for _ in range(DRAWS)])
    spread = theirs.std(0)
    assert np.all(np.abs(ours.mean(0) - theirs.mean(0)) < 0.6 * spread)
    assert np.all(np.abs(ours.std(0) / spread - 1) < 0.4)


@pytest.mark.parametrize("name", of_kind("state"))
def test_a_stream_carries_the_state_that_the_source_kept(name, tmp_path):
    stream = exported(name, tmp_path).stream()
    for _ in range(2):
        model = MODELS[name].model()
        for inputs in MODELS[name].checks():
            with torch.no_grad():
                expected = flatten_outputs(model(**inputs))
            got = stream(**inputs)
            assert list(got) == list(expected)
            for key, tensor in expected.items():
                np.testing.assert_allclose(got[key], tensor, rtol=1e-3, atol=1e-5)
        stream.reset()
