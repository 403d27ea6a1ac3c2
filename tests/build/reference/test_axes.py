import numpy as np
import pytest

from modelport.build.reference.axes import infer_signature, parse_overrides
from modelport.build.reference.generate import Generator, ProbeDesign
from modelport.build.reference.roles import assign_roles
from modelport.runtime.core.errors import InputError


def noise(**shapes):
    return {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in shapes.items()}


def infer(samples, accepts=lambda inputs: True, dynamic=(), static=()):
    shapes = [{name: array.shape for name, array in sample.items()} for sample in samples]
    return infer_signature(shapes, samples, accepts, parse_overrides(dynamic, static, samples[0]))


def shapes_of(signature):
    return {spec.name: spec.shape for spec in signature.inputs}


def test_the_batch_and_axes_that_differ_are_dynamic():
    assert shapes_of(infer([noise(x=(1, 5, 8)), noise(x=(1, 7, 8))])) == {"x": ("batch", "x_1", 8)}


def test_the_batch_is_fixed_where_the_model_refuses_another():
    assert shapes_of(infer([noise(x=(1, 5))], lambda inputs: len(inputs["x"]) == 1)) == {"x": (1, 5)}


def test_equal_axes_share_a_name_unless_the_model_takes_them_apart():
    samples = [noise(a=(1, n), b=(1, n)) for n in (4, 6)]
    together = infer(samples, lambda inputs: inputs["a"].shape == inputs["b"].shape)
    apart = infer(samples, lambda inputs: len(inputs["a"]) == len(inputs["b"]))
    assert shapes_of(together) == {"a": ("batch", "a_1"), "b": ("batch", "a_1")}
    assert shapes_of(apart) == {"a": ("batch", "a_1"), "b": ("batch", "b_1")}


def test_a_recurrent_state_has_its_batch_on_the_second_axis():
    signature = infer([noise(x=(1, 4), h=(1, 1, 3))], lambda i: i["h"].shape[:2] == (1, len(i["x"])))
    assert shapes_of(signature) == {"x": ("batch", 4), "h": (1, "batch", 3)}


def test_flags_override_what_is_inferred():
    signature = infer([noise(x=(1, 5))], dynamic=["x:1=2..9"], static=["x:0"])
    assert shapes_of(signature) == {"x": (1, "x_1")}
    assert (signature.axes["x_1"].min, signature.axes["x_1"].max) == (2, 9)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"dynamic": ["y:0"]}, 'no input "y"'),
        ({"dynamic": ["x:2"]}, "has 2 axes"),
        ({"dynamic": ["x"]}, "NAME:AXIS"),
        ({"dynamic": ["x:1=6..9"]}, "a sample has size 5"),
        ({"static": ["x:1"]}, "runs from 5 to 7"),
    ],
)
def test_flags_that_contradict_the_samples_are_refused(flags, message):
    with pytest.raises(InputError, match=message):
        infer([noise(x=(1, 5)), noise(x=(1, 7))], **flags)


@pytest.mark.parametrize("padding", ["none", "right", "left"])
def test_generated_inputs_keep_ids_masks_and_lengths_valid(padding):
    samples = [
        {"ids": np.arange(3, 3 + n)[None], "mask": np.ones((1, n), np.int64), "lengths": np.array([n])} for n in (4, 9)
    ]
    signature = infer(samples, lambda inputs: len({len(array) for array in inputs.values()}) == 1)
    made = Generator(samples, signature).make(ProbeDesign({"batch": 3, "ids_1": 20}, padding=padding))
    assert made["ids"].shape == made["mask"].shape == (3, 20)
    assert made["ids"].min() >= 3 and made["ids"].max() <= 11
    assert made["mask"].sum(1).tolist() == made["lengths"].tolist()
    assert made["mask"].all() == (padding == "none")


def test_no_sample_has_two_roles_and_the_holdout_gets_enough_rows():
    roles = assign_roles([1] * 70)
    assert sorted((*roles.calibration, *roles.search, *roles.holdout)) == list(range(70))
    assert (len(roles.calibration), len(roles.search), len(roles.holdout)) == (10, 10, 50)
