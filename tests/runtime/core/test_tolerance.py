import numpy as np
import pytest

from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.outputs.statistics import make_statistics
from modelport.build.verify.tally import Fidelity
from modelport.runtime.core.channels import scales_among
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.nesting import flatten_outputs, nest
from modelport.runtime.core.tensors import Case
from modelport.runtime.core.tolerance import compare_exactly


def f32(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e6])
def test_the_tolerance_follows_the_size_of_the_output(scale):
    expected = f32(0, 1) * scale
    assert compare_exactly(expected, f32(0.9e-4, 1.001) * scale, Gate()) is None
    assert compare_exactly(expected, f32(1.1e-4, 1) * scale, Gate())
    assert compare_exactly(expected, f32(0, 1.0012) * scale, Gate())


@pytest.mark.parametrize("fill", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf])
def test_a_masked_score_does_not_widen_the_tolerance(fill):
    assert compare_exactly(f32(fill, 1, 2), f32(fill, 1, 2), Gate()) is None
    assert compare_exactly(f32(fill, 1, 2), f32(fill, 1.01, 2), Gate())


@pytest.mark.parametrize(
    ("expected", "got"),
    [
        (f32(1, 2), f32(1, 2)[None]),
        (f32(1, 2), f32(1, 2).astype(np.float64)),
        (f32(1, np.nan), f32(1, 0)),
        (f32(1, 0), f32(1, np.nan)),
        (f32(np.inf), f32(-np.inf)),
        (np.array([100_000]), np.array([100_001])),
    ],
)
def test_shape_dtype_integers_and_special_values_must_match(expected, got):
    assert compare_exactly(expected, expected, Gate()) is None
    assert compare_exactly(expected, got, Gate(rtol=10, atol=10))


def test_rtol_and_atol_override():
    assert compare_exactly(f32(1), f32(1.05), Gate(rtol=0.1)) is None
    assert compare_exactly(f32(1), f32(1.0001), Gate(rtol=0, atol=1e-5))


def judged(expected, got, inputs=None, name="logits", **gate):
    return judged_together([(Case(inputs or {}, {name: expected}), {name: got})], Gate(**gate))


def judged_together(calls, gate):
    cases = [case for case, _ in calls]
    fidelity = Fidelity(gate, make_statistics(cases, find_meanings(cases, dict.fromkeys(gate.scores, "scores"))))
    for case, got in calls:
        fidelity.add(case, got)
    return fidelity


def test_snr_is_in_decibels():
    assert judged(f32(10, 10), f32(11, 9), name="y").snr_db() == pytest.approx(20)
    assert "SNR" in judged(f32(10, 10), f32(11.1, 8.9), name="y").shortfall()


def test_a_flipped_label_counts_also_at_a_near_tie_and_under_a_mask():
    expected = np.tile(f32(5, -5, -5, 5).reshape(2, 2), (1, 5, 1))
    flipped, gate = expected.copy(), {"min_snr": -30}
    flipped[0, -1] = 5, -5
    ids = {"input_ids": np.zeros((1, 10), int)}
    assert judged(expected, flipped, ids, scores=("logits",), **gate).outputs()[0].agreement == 0.9
    assert judged(expected, flipped, ids, **gate).shortfall()
    assert judged(expected, flipped, ids, name="hidden", **gate).shortfall() is None
    assert judged(expected, flipped, ids, name="hidden", scores=("hidden",), **gate).shortfall()
    assert judged(expected, flipped, {"attention_mask": np.array([[1] * 9 + [0]])}, **gate).shortfall()
    expected[0, -1], flipped[0, -1] = (0.1, 0), (0, 0.1)
    assert judged(expected, flipped, ids, scores=("logits",)).outputs()[0].agreement == 0.9


def test_near_ties_count_in_the_agreement():
    pairs = [((4, -4), (4, -4)), ((-4, 4), (-4, 4))] * 5 + [((0.1, -0.1), (-0.1, 0.1))]
    calls = [(Case({}, {"logits": f32(*scores)}), {"logits": f32(*got)}) for scores, got in pairs]
    assert judged_together(calls, Gate(min_snr=0, scores=("logits",))).outputs()[0].agreement == pytest.approx(10 / 11)


def test_nested_values_get_stable_names():
    flat = flatten_outputs((1, None, {"a": (2, 3), "b": None}))
    assert flat == {"output_0": 1, "output_2.a.0": 2, "output_2.a.1": 3}
    assert nest({"x": 1, "state.0": 2, "state.1": 3, "extra.mask": 4}) == {
        "x": 1,
        "state": (2, 3),
        "extra": {"mask": 4},
    }


@pytest.mark.parametrize("shape", [(2,), (1, 2), (7, 2, 5), (3, 2, 2)], ids=str)
def test_each_channel_is_held_to_its_own_scale(shape):
    """The small one lies along the first axis of size 2, or in a table of four in one cell."""
    random = np.random.default_rng(0)
    scales = np.full(shape, 1e6)
    small = (..., 0, 1) if shape == (3, 2, 2) else (slice(None),) * shape.index(2) + (slice(1, 2),)
    scales[small] = 1e-3
    answers = [{"y": (scales * random.uniform(0.5, 1, shape)).astype(np.float32)} for _ in range(4)]
    usual, expected = scales_among(answers)["y"], answers[0]["y"]
    wrong = expected.copy()
    wrong[small] *= 1.01
    assert compare_exactly(expected, expected + np.float32(1e-5 * scales), Gate(), usual) is None
    assert compare_exactly(expected, wrong, Gate(), usual)


def test_a_modest_fill_does_not_widen_the_tolerance_either():
    assert compare_exactly(f32(-900, -900, 1, 2), f32(-900, -900, 1.01, 2), Gate())
