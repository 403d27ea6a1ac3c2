"""Task metrics on the hold-out, for the source and for an artifact."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from modelport.core.fidelity import real_positions
from modelport.core.gate import Gate
from modelport.core.report import TaskMetric
from modelport.core.tensors import Case, Tensors, is_float
from modelport.sources.source import Metric
from modelport.tasks.encode import Encoder

ScoreOfCall: TypeAlias = Callable[[Case, Tensors, Any], tuple[float, float]]


@dataclass(frozen=True)
class Scorer:
    """`score(case, outputs, label)` is one sample's sum and weight: errors and words, or hits and rows."""

    name: str
    score: ScoreOfCall
    higher_is_better: bool = True


def choose_scorer(
    outputs: Tensors, labels: Sequence[Any], gate: Gate, encoder: Encoder, hook: Metric | None
) -> Scorer | None:
    if hook is not None:
        return Scorer(getattr(hook, "__name__", "metric"), lambda _, got, label: (float(hook(got, label)), 1.0))
    floats = [name for name, array in outputs.items() if is_float(array) and array.ndim >= 2]
    scores = [name for name in floats if gate.is_score(name)]
    labels = [label for label in labels if label is not None]
    if labels and (scores or len(floats) == 1):
        name = (scores or floats)[0]
        if outputs[name].ndim == 3 and isinstance(labels[0], str) and encoder.transcribe([]) is not None:
            return Scorer(
                "word error rate", _if_labelled(lambda got, said: _word_errors(got[name], said, encoder)), False
            )
        classes = [_classes(label, encoder.labels) for label in labels]
        size = outputs[name].shape[-1]
        if outputs[name].ndim == 2 and all(each is not None and each.max() < size for each in classes) and size > 1:
            return Scorer(
                "accuracy", _if_labelled(lambda got, label: _hits(got[name], _classes(label, encoder.labels)))
            )
    if floats and not scores and outputs[floats[0]].ndim <= 3 and outputs[floats[0]].shape[-1] >= 16:
        return Scorer("embedding cosine", lambda case, got, _: _cosine(case, got, floats[0]))
    return None


def _if_labelled(score: Callable[[Tensors, Any], tuple[float, float]]) -> ScoreOfCall:
    """A sample with no label has no weight."""
    return lambda _, got, label: (0.0, 0.0) if label is None else score(got, label)


def measure(task: Scorer, calls: Iterable[tuple[Case, Tensors, Any]]) -> TaskMetric:
    """The interval is a percentile bootstrap over samples, seeded."""
    pairs = [(task.score(case, got, label), task.score(case, case.outputs, label)) for case, got, label in calls]
    ours, theirs = (np.array(side, np.float64) for side in zip(*pairs, strict=True))
    resampled = ours[np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))].sum(1)
    low, high = np.percentile(resampled[:, 0] / np.maximum(resampled[:, 1], 1), (2.5, 97.5))
    value, source = (float(side[:, 0].sum() / max(side[:, 1].sum(), 1)) for side in (ours, theirs))
    return TaskMetric(
        task.name, value, float(low), float(high), source, int(np.count_nonzero(ours[:, 1])), task.higher_is_better
    )


def relative_drop(metric: TaskMetric) -> float:
    """An error rate counts by its complement, the share that is right: it is often zero for the source."""
    if metric.higher_is_better:
        return (metric.source - metric.value) / max(abs(metric.source), 1e-12)
    return (metric.value - metric.source) / max(1 - metric.source, 1e-12)


def _classes(label: Any, names: Sequence[str]) -> Any:
    if isinstance(label, str):
        folded = [name.casefold() for name in names]
        if label.strip().casefold() in folded and not label.strip().isdigit():
            return np.array([folded.index(label.strip().casefold())])
        return np.array([int(float(label))]) if re.fullmatch(r"\s*\d+(\.0*)?\s*", label) else None
    array = np.asarray(label)
    return array.ravel() if array.dtype.kind in "iu" and array.size else None


def _hits(scores: Any, classes: Any) -> tuple[float, float]:
    if classes.size not in (1, len(scores)):
        return 0.0, 0.0
    return float((scores.argmax(-1) == classes).sum()), float(len(scores))


def _word_errors(scores: Any, label: str, encoder: Encoder) -> tuple[float, float]:
    return count_word_errors(label, encoder.transcribe(scores[0].argmax(-1)) or "")


def count_word_errors(label: str, transcript: str) -> tuple[float, float]:
    """The edit distance in words, and the label's length. Letter case and punctuation do not count."""
    said, heard = (re.findall(r"[\w']+", text.casefold()) for text in (label, transcript))
    distances = list(range(len(heard) + 1))
    for row, word in enumerate(said, 1):
        previous, distances = distances, [row]
        for column, other in enumerate(heard):
            distances.append(min(previous[column] + (word != other), previous[column + 1] + 1, distances[-1] + 1))
    return float(distances[-1]), float(len(said))


def _cosine(case: Case, got: Tensors, name: str) -> tuple[float, float]:
    """Between each row's embedding and the source's; a sequence is first averaged over its real positions."""
    pair = [np.asarray(outputs[name], np.float64) for outputs in (case.outputs, got)]
    if pair[0].ndim == 3:
        pair = [(array * real_positions(case.inputs, array.shape[:2])[..., None]).sum(1) for array in pair]
    norms = np.linalg.norm(pair[0], axis=-1) * np.linalg.norm(pair[1], axis=-1)
    return float(((pair[0] * pair[1]).sum(-1) / np.maximum(norms, 1e-30)).sum()), float(len(norms))
