"""What the samples show: copies, classes, and the roles that follow."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelport.build.reference.copies import number_rows
from modelport.build.reference.outputs.classes import classes_shown, find_lacks
from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.reference.roles import assign_roles
from modelport.runtime.core.tensors import Case

seeds = given(st.integers(0, 2**32 - 1).map(np.random.default_rng))


def distinct(inputs, answer=lambda x: np.ones((len(x), 1))):
    cases = [Case({"x": x}, {"y": answer(x)}) for x in inputs]
    return len({number for numbers in number_rows(cases, len(cases)) for number in numbers})


@settings(max_examples=10)
@seeds
def test_copies_with_a_little_noise_are_one_sample(random):
    originals = random.standard_normal((5, 1, 3, 20, 20))
    assert distinct([x + 0.02 * random.standard_normal(x.shape) for x in originals for _ in range(8)]) == 5
    assert distinct([np.repeat(originals[0], 30, 0)]) == 1


@settings(max_examples=10)
@seeds
def test_samples_that_only_share_an_offset_or_a_large_column_are_not_copies(random):
    rows = random.standard_normal((40, 1, 12))
    assert distinct(list(rows + 1013)) == 40
    assert distinct(list(rows + np.eye(12)[0] * 1e6)) == 40


def test_sentences_that_differ_in_one_word_of_many_are_one_sample_however_they_are_padded():
    words = np.arange(1, 31)
    assert distinct([words[None], np.where(words == 9, 77, words)[None], words[None, :-1]]) == 1
    assert distinct([np.pad(words[start : start + 4], (0, 60))[None] for start in range(0, 20, 4)]) == 5


def test_an_image_with_a_small_defect_is_no_copy_if_the_source_sees_it():
    clean = np.random.default_rng(0).random((1, 30, 30))
    spotted = clean.copy()
    spotted[0, 0, 0] = 1.2
    assert distinct([clean, spotted]) == 1
    assert distinct([clean, spotted], lambda x: np.array([[1.1, x.max()]])) == 2


def lacks(classes, count, name="logits"):
    noise = np.random.default_rng(0).standard_normal((len(classes), 1, count))
    cases = [
        Case({"x": np.zeros((1, 2))}, {name: row + 9 * np.eye(count)[kind]})
        for row, kind in zip(noise, classes, strict=True)
    ]
    meanings = find_meanings(cases, {})
    return [
        (each.extent, each.text) for each in find_lacks([classes_shown(each, meanings) for each in cases], meanings)
    ]


def test_the_classes_that_the_samples_lack_are_named():
    assert lacks([0, 1, 2, 3] * 20, 4) == []
    assert lacks([2] * 80, 4) == [("one", 'the samples show only class 2 of "logits"')]
    assert lacks([0, 1, 3] * 20, 4) == [("narrow", 'the samples show 3 of the 4 classes of "logits", and lack 2')]
    assert lacks([0] * 80 + [1], 2) == [("narrow", 'only one sample shows class 1 of "logits"')]
    assert [extent for extent, _ in lacks(range(200), 1000) + lacks([1, 2, 3] * 60, 1000)] == ["some", "narrow"]
    assert lacks([1] * 80, 2, "output_0")[0][0] == "narrow"  # It may as well be two measurements.


@pytest.mark.parametrize("first", range(0, 300, 23))
def test_a_rare_class_is_both_judged_and_calibrated_on(first):
    rare = {first, 299 - first}
    roles = assign_roles([1] * 300, [frozenset([index in rare]) for index in range(300)])
    assert rare & set(roles.holdout) and rare & set(roles.calibration)
    assert sorted((*roles.calibration, *roles.search, *roles.holdout)) == list(range(300))
