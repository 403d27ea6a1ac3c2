"""Tell from the source's answers which decisions a user may take from each output.

Where that cannot be told, every decision that fits is kept: one too many costs speed, one too few a wrong model.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Mapping

import numpy as np

from modelport.build.core.fidelity import Decision, Hint, Meaning
from modelport.build.reference.outputs.answers import Answers, gather_answers
from modelport.build.reference.outputs.missing import quietly
from modelport.runtime.core.tensors import Array, Case

_SCORE_WORDS = re.compile(r"logit|(?<![a-z])prob(?!e|lem)|(?<![a-z])(class|classes|label|labels)(?![a-z])")
_EMBEDDING_WORDS = re.compile(r"(?<![a-z])(emb|hidden|feat|pool|vec|latent|encoding|encoded|repr)")
_OTHER_WORDS = re.compile(r"box|(?<![a-z])(attn|attentions?|keys?|values?|cache|present|past)(?![a-z])")
_LEAST_EMBEDDING = 16
_FEW_CLASSES = 32
_MOST_LABELS = 2000  # More channels than this are a vocabulary.
_MOST_MIXED = 256
_SMOOTH = 0.8  # The correlation of neighbouring values along time or space.
_STANDS_OUT = 2.5  # Times the lead that the largest of so many random values has.


def find_meanings(cases: Iterable[Case], hints: Mapping[str, Hint]) -> dict[str, Meaning]:
    """Outputs that are left out have no meaning but their values."""
    meanings = {name: Meaning(is_state=True) for name, hint in hints.items() if hint == "state"}
    with quietly():
        for name, answers in gather_answers(cases).items():
            if hints.get(name) not in ("state", "values") and not np.isnan(answers.by_channel(None)).all():
                meaning = _meaning(name.lower(), answers, hints.get(name))
                meanings[name] = dataclasses.replace(meaning, has_rows=answers.has_rows)
    return meanings


def _meaning(name: str, answers: Answers, hint: Hint | None) -> Meaning:
    is_named = hint in ("scores", "classes", "labels") or bool(_SCORE_WORDS.search(name))
    if all(array[0].size == 1 for array in answers.arrays):
        return _single_score(answers, is_named, hint)
    if hint == "embedding" or (_EMBEDDING_WORDS.search(name) and not is_named):
        return _embedding(answers)
    if _OTHER_WORDS.search(name) and not is_named:
        return Meaning()
    if hint != "labels" and (normalized := _normalized(answers)):
        return normalized
    if hint == "scores":
        return Meaning((_choice(answers, answers.rank - 1),), answers.rank - 1, is_certain=True)
    axis = _class_axis(answers, is_named)
    if hint != "classes" and (probabilities := _probabilities(answers, axis, is_named)):
        return probabilities
    if axis is None:
        return _map_of_scores(answers, is_named)
    if not is_named:
        return _unnamed(answers, axis)
    decisions = () if hint == "labels" else (_choice(answers, axis),)
    return Meaning(decisions + (() if hint == "classes" else _threshold(answers, axis)), axis, is_certain=True)


def _single_score(answers: Answers, is_named: bool, hint: Hint | None) -> Meaning:
    values = answers.by_channel(None)
    if hint == "ranking":
        return Meaning(("order",), is_probability=_is_within_one(values))
    if is_named or _is_within_one(values) or np.nanmin(values) < 0:
        return Meaning(("threshold", "order"), is_certain=is_named, is_probability=_is_within_one(values))
    return Meaning(("order",))


def _is_within_one(values: Array) -> bool:
    return bool(np.nanmin(values) >= 0 and np.nanmax(values) <= 1)


def _embedding(answers: Answers) -> Meaning:
    """A sequence of vectors counts by their mean."""
    axes = answers.channel_axes
    if not axes or (answers.rank > 3 and len(axes) > 1) or (answers.size(axes[-1]) or 0) < _LEAST_EMBEDDING:
        return Meaning()
    return Meaning(("neighbours",), axes[-1])


def _normalized(answers: Answers) -> Meaning | None:
    """The result of a softmax, or its logarithm."""
    for axis in answers.channel_axes[::-1] if answers.rank > 2 else [1]:
        for is_probability in (True, False):
            probabilities = (array if is_probability else np.exp(array) for array in answers.arrays)
            if all(_sums_to_one(each, axis) for each in probabilities):
                return Meaning((_choice(answers, axis),), axis, is_certain=True, is_probability=is_probability)
    return None


def _sums_to_one(probabilities: Array, axis: int) -> bool:
    totals = np.nansum(probabilities, axis)[~np.isnan(probabilities).all(axis)]
    return not (probabilities < 0).any() and bool(np.allclose(totals, 1, atol=2e-3))


def _choice(answers: Answers, axis: int) -> Decision:
    """Start and end scores choose a place in the input."""
    is_along_input = answers.size(axis) is None or (answers.rank == 2 and answers.is_shaped_like(floats=False))
    return "position" if is_along_input else "class"


def _class_axis(answers: Answers, is_named: bool) -> int | None:
    last, axes = answers.rank - 1, answers.channel_axes
    if answers.rank == 2:
        is_choice = is_named or answers.is_shaped_like(floats=False) or (axes and not _is_smooth(answers, 1))
        return 1 if is_choice else None
    if 1 in (answers.size(1), answers.size(last)) and not (answers.rank == 3 and is_named and last in axes):
        return None  # One value for each place.
    ends = [axis for axis in (last, 1) if axis in axes]
    if answers.rank > 3:
        return min(ends, key=lambda axis: answers.size(axis) or 0, default=None)
    rough = [axis for axis in ends if not _is_smooth(answers, axis)]
    return next(iter(rough or ends * is_named), None)


def _is_smooth(answers: Answers, axis: int) -> bool:
    values = answers.by_channel(axis)
    if values.shape[1] < _LEAST_EMBEDDING:
        return False
    values = values - np.nanmean(values, 1, keepdims=True)
    return bool(np.nansum(values[:, 1:] * values[:, :-1]) > _SMOOTH * np.nansum(np.square(values[:, 1:])))


def _probabilities(answers: Answers, axis: int | None, is_named: bool) -> Meaning | None:
    """All of the output, or some channels beside larger ones, as a detector's confidence is beside its boxes."""
    if _is_within_one(answers.by_channel(None)):
        if not is_named and answers.is_shaped_like(floats=True):
            return Meaning()  # An image, or a mask to multiply the input with.
        if _has_unit_length(answers):
            return _embedding(answers)
        has_labels = axis is not None and answers.size(axis) is not None
        return Meaning(("threshold",), axis if axis and has_labels else 0, is_named, is_probability=True)
    for each in sorted(answers.channel_axes, key=lambda each: answers.size(each) or 0)[:1]:
        values = answers.by_channel(each)
        within = np.flatnonzero((np.nanmin(values, 0) > 0) & (np.nanmax(values, 0) <= 1))
        if len(within) and values.shape[1] <= _MOST_MIXED and len(values) >= _LEAST_EMBEDDING and not is_named:
            return Meaning(("threshold",), each, is_probability=True, channels=tuple(within.tolist()))
    return None


def _has_unit_length(answers: Answers) -> bool:
    if answers.rank > 2 or answers.size(1) is None:
        return False
    return bool(np.allclose(np.nansum(np.square(answers.by_channel(1)), 1), 1, atol=2e-3))


def _map_of_scores(answers: Answers, is_named: bool) -> Meaning:
    """One logit for each pixel or frame."""
    is_signal = answers.rank == 2 or answers.is_shaped_like(floats=True) or np.nanmin(answers.by_channel(None)) >= 0
    return Meaning(("threshold",), 0, is_named) if is_named or not is_signal else Meaning()


def _threshold(answers: Answers, axis: int) -> tuple[Decision, ...]:
    """Each logit may be a label of its own, which is given above zero."""
    is_possible = _choice(answers, axis) == "class" and (answers.size(axis) or 0) <= _MOST_LABELS
    return ("threshold",) if is_possible and np.nanmin(answers.by_channel(None)) < 0 else ()


def _unnamed(answers: Answers, axis: int) -> Meaning:
    scores = Meaning((_choice(answers, axis), *_threshold(answers, axis)), axis)
    if scores.decisions[0] == "position":
        return scores
    values = answers.by_channel(axis)
    if _has_unit_length(answers) or (values.shape[1] >= _LEAST_EMBEDDING and np.nanmin(values) >= 0):
        return _embedding(answers)
    if _winner_stands_out(values):
        return scores
    if values.shape[1] > _FEW_CLASSES and answers.is_shaped_like(floats=True):
        return Meaning()
    if answers.rank > 2:
        return scores if values.shape[1] <= _FEW_CLASSES else _embedding(answers)
    return dataclasses.replace(scores, decisions=scores.decisions + _embedding(answers).decisions)


def _winner_stands_out(values: Array) -> bool:
    """As a trained classifier's does, and in many places. An embedding's large channels are few."""
    values = values[~np.isnan(values).any(1)]
    if len(np.unique(values.argmax(1))) <= min(values.shape) / 3:
        return False
    top = np.partition(values, -2, axis=1)
    leads = (top[:, -1] - top[:, -2]) / np.maximum(values.std(1), 1e-30)
    by_chance = math.log(2) / math.sqrt(2 * math.log(values.shape[1]))
    return bool(np.median(leads) > _STANDS_OUT * by_chance)
