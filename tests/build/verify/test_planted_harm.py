"""Harm of each kind is planted under a pooled SNR that looks good. The gate has to catch it, and pass mild noise."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.outputs.statistics import make_statistics
from modelport.build.verify.tally import Fidelity
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case

ROWS = 160
seeds = given(st.integers(0, 2**32 - 1).map(np.random.default_rng))
few = settings(max_examples=4)


def judge(expected, got, name="y", inputs=None, hints=None, **gate):
    inputs = inputs or {"x": np.zeros((len(expected), 3), np.float32)}
    cases = [
        Case({key: array[[row]] for key, array in inputs.items()}, {name: expected[[row]].astype(np.float32)})
        for row in range(len(expected))
    ]
    fidelity = Fidelity(Gate(**gate), make_statistics(cases, find_meanings(cases, hints or {})))
    for row, case in enumerate(cases):
        fidelity.add(case, {name: got[[row]].astype(np.float32)}, f"sample {row}")
    return fidelity


def assert_caught(expected, got, words, **options):
    assert np.square(expected).sum() > 100 * np.square(got - expected).sum(), "the harm has to be hidden"
    assert words in " ".join(each.text for each in judge(expected, got, **options).shortfalls())
    assert judge(expected, expected + (got - expected) / 300, **options).shortfall() is None


def noise(random, like, size=1.0):
    return size * random.standard_normal(like.shape)


def confident(random, classes, count):
    scores = random.standard_normal((len(classes), count))
    scores[np.arange(len(classes)), classes] += 8
    return scores


@pytest.mark.parametrize("shape", [(1,), (5,), (24, 3), (3, 6, 6)])
@few
@seeds
def test_an_offset_hides_nothing(shape, random):
    """With more than one value in a row, each has an offset of its own."""
    expected = random.uniform(300, 3000, shape) + random.standard_normal((ROWS, *shape))
    assert_caught(expected, expected + noise(random, expected, 0.4), "dB SNR")


@pytest.mark.parametrize("axis", [1, 2])
@few
@seeds
def test_large_channels_do_not_hide_a_small_one(axis, random):
    count = int(random.choice([5, 40]))
    expected = random.standard_normal((ROWS, 30, count)) * 200
    small = int(random.integers(count))
    expected[..., small] /= 100
    got = expected + noise(random, expected, 0.6)
    assert_caught(*(np.moveaxis(each, 2, axis) for each in (expected, got)), f"in channel {small} of axis {axis}")


@few
@seeds
def test_loud_samples_do_not_hide_quiet_ones_and_the_worst_is_named(random):
    gains = 10 ** random.uniform(-2.2, 0, (ROWS, 1, 1))
    gains[quietest := int(random.integers(ROWS))] = 0.002
    expected = gains * np.sin(np.arange(300) * random.uniform(0.05, 0.2, (ROWS, 1, 1)))
    got = expected + noise(random, expected, 0.004)
    assert_caught(expected, got, f"the worst is sample {quietest},")
    assert judge(expected, got).outputs()[0].worst[0].name == f"sample {quietest}"


@few
@seeds
def test_large_prices_do_not_hide_small_ones(random):
    expected = 10 ** random.uniform(0, 4, (ROWS, 1))
    assert_caught(expected, expected + noise(random, expected, 2.0), "samples; the worst")


@few
@seeds
def test_one_ruined_sample_is_enough(random):
    expected = random.standard_normal((400, 64, 40))
    got = expected.copy()
    got[int(random.integers(400))] *= 0.3
    assert_caught(expected, got, "on 1 of 400 samples")


def as_probabilities(scores):
    return np.exp(scores) / np.exp(scores).sum(1, keepdims=True)


@pytest.mark.parametrize("form", [lambda scores: scores, as_probabilities, lambda s: np.log(as_probabilities(s))])
@pytest.mark.parametrize("name", ["output_0", "y_hat"])
@few
@seeds
def test_class_scores_are_found_under_any_name(name, form, random):
    scores = confident(random, random.integers(1, 12, ROWS), 12)
    scores[:6, 0] = scores[:6].max(1) - 0.4
    got = scores.copy()
    got[:6, 0] += 0.45
    assert_caught(form(scores), form(got), "agrees with the source on 96.2% of rows", name=name)


@few
@seeds
def test_classes_are_found_along_the_channels_of_an_image(random):
    scores = confident(random, random.integers(1, 4, ROWS * 64), 4).reshape(ROWS, 8, 8, 4).transpose(0, 3, 1, 2)
    scores[:, 0, 0, :3] = scores[:, :, 0, :3].max(1) - 0.5
    got = scores.copy()
    got[:, 0, 0, :3] += 0.6
    assert_caught(scores, got, "of rows", name="logits")


@pytest.mark.parametrize("name", ["start_logits", "output_1"])
@few
@seeds
def test_start_and_end_scores_keep_their_position_among_the_real_tokens(name, random):
    scores = confident(random, random.integers(1, 20, ROWS), 30)
    scores[:, 20:] = 12  # Padding, which outscores every real token.
    scores[:6, 0] = scores[:6, :20].max(1) - 0.3
    got = scores.copy()
    got[:6, 0] += 0.4
    inputs = {"attention_mask": np.tile(np.arange(30) < 20, (ROWS, 1)).astype(np.int64)}
    assert_caught(scores, got, "of the positions", name=name, inputs=inputs)


@pytest.mark.parametrize("form", [lambda scores: scores, lambda scores: 1 / (1 + np.exp(-scores))])
@few
@seeds
def test_labels_keep_their_side_of_the_threshold(form, random):
    scores = np.where(random.random((ROWS, 8)) < 0.25, 1, -1) * random.uniform(2, 5, (ROWS, 8))
    scores[:9, 0], scores[:9, 1] = 0.4, 6
    got = scores.copy()
    got[:9, 0] = -0.05
    assert_caught(form(scores), form(got), "above the threshold")


@few
@seeds
def test_a_confidence_beside_boxes_keeps_its_side_of_the_threshold(random):
    expected = random.uniform(0, 640, (ROWS, 20, 5))
    expected[..., 4] = np.where(random.random((ROWS, 20)) < 0.1, 0.9, 0.05) + random.uniform(0, 0.02, (ROWS, 20))
    expected[:12, 0, 4] = 0.55
    got = expected.copy()
    got[:12, 0, 4] = 0.49
    assert_caught(expected, got, "above the threshold")


@few
@seeds
def test_a_ranking_keeps_its_order_where_a_few_scores_are_far_out(random):
    expected = random.standard_normal((ROWS, 1))
    expected[:30] += 40
    assert_caught(expected, expected + noise(random, expected, 0.6), "of the order", name="score")


@pytest.mark.parametrize("name", ["embedding", "output_0"])
@few
@seeds
def test_embeddings_keep_their_neighbours(name, random):
    topics = random.standard_normal((4, 64))[random.integers(4, size=ROWS)]
    expected = topics + noise(random, topics, 0.15)
    assert_caught(expected, expected + noise(random, expected, 0.05), "nearest neighbours", name=name)


@pytest.mark.parametrize("count", [2, 10])
@pytest.mark.parametrize("gate", [{}, {"max_drop": 0.02}])
@few
@seeds
def test_a_rare_class_is_held_whatever_the_total(gate, count, random):
    scores = confident(random, random.integers(1, count, 300), count)
    scores[0, 0] = scores[0].max() + 1
    got = scores.copy()
    got[0, 0] -= 1.5
    fidelity = judge(scores, got, **gate)
    assert fidelity.outputs()[0].agreement > 0.99
    assert fidelity.shortfalls()[0].overrides_metric and "loses class 0 in 1 of the 1 rows" in fidelity.shortfall()


@few
@seeds
def test_one_flip_among_many_classes_is_no_lost_class(random):
    scores = confident(random, np.arange(1, 201), 500)
    scores[0, 0] = scores[0].max() + 0.2
    got = scores.copy()
    got[0, 0] -= 0.25
    assert judge(scores, got, name="logits", hints={"logits": "classes"}).shortfall() is None


def test_a_class_that_is_never_given_does_not_make_every_lead_a_near_tie():
    scores = confident(np.random.default_rng(0), np.arange(ROWS) % 2, 3)
    scores[:, 2] = -3000
    assert judge(scores, scores[:, [1, 0, 2]], name="logits").outputs()[0].agreement == 0


def test_carried_state_is_left_to_its_effect_on_the_outputs():
    expected = np.random.default_rng(0).standard_normal((ROWS, 8))
    assert judge(expected, expected / 2).shortfall()
    assert judge(expected, expected / 2, hints={"y": "state"}).shortfall() is None


def test_an_output_that_never_varies_is_held_to_its_values():
    expected = np.tile(np.linspace(1, 640, 40), (ROWS, 1))
    assert judge(expected, expected.astype(np.float16)).shortfall() is None
    assert judge(expected, expected * 0.8).shortfall()


@pytest.mark.parametrize("spread", [50_000, 2_000])
@few
@seeds
def test_large_values_beside_small_ones_are_no_fill(spread, random):
    expected = np.array([400_000, 20]) + np.array([spread, 5]) * random.standard_normal((ROWS, 2))
    assert_caught(expected, expected + np.array([spread / 2, 0]) * noise(random, expected), "in channel 0")


@pytest.mark.parametrize("fill", [-100, -1e4, -1e9])
@pytest.mark.parametrize("is_added", [False, True])
@few
@seeds
def test_a_fill_hides_nothing_and_has_to_be_given_too(fill, is_added, random):
    scores, is_masked = random.standard_normal((ROWS, 30, 4)), random.random((ROWS, 30, 1)) < 0.3
    expected = np.where(is_masked, fill + scores * is_added * (fill < -100), scores)
    assert_caught(expected, expected + ~is_masked * noise(random, expected, 0.3), "dB SNR", hints={"y": "values"})
    assert judge(expected, np.where(is_masked, 0, expected), hints={"y": "values"}).shortfall()


@few
@seeds
def test_one_channel_among_many_like_it_is_held_by_itself(random):
    expected = random.standard_normal((ROWS, 300))
    got = expected.copy()
    got[:, 77] += 0.3 * random.standard_normal(ROWS)
    assert_caught(expected, got, "in channel 77", hints={"y": "values"})


@few
@seeds
def test_masked_positions_are_judged(random):
    mask = np.tile(np.arange(30) < 27, (ROWS, 1))
    expected = random.standard_normal((ROWS, 30, 8))
    assert judge(expected, expected * mask[..., None], inputs={"mask": mask}, hints={"y": "values"}).shortfall()


def test_errors_that_would_flip_close_calls_are_caught_though_none_of_these_flipped():
    random = np.random.default_rng(0)
    scores = random.standard_normal((ROWS, 2))
    got = scores + noise(random, scores, 0.08)
    got = np.where((got.argmax(1) == scores.argmax(1))[:, None], got, 2 * scores - got)
    fidelity = judge(scores, got, name="logits", hints={"logits": "classes"})
    assert fidelity.outputs()[0].agreement == 1 and "can be expected to agree" in fidelity.shortfall()


@pytest.mark.parametrize("change", [np.zeros_like, lambda flags: flags | np.roll(flags, 1)], ids=["lost", "invented"])
def test_a_rare_flag_is_held_whatever_the_total(change):
    flags = np.random.default_rng(0).random((ROWS, 200)) < 0.004
    fidelity = Fidelity(Gate())
    fidelity.add(Case({}, {"y": flags}), {"y": change(flags)})
    assert fidelity.outputs()[0].agreement > 0.99 and "the value True" in fidelity.shortfall()
