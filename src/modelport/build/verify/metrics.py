"""Task metrics on the hold-out, for the source and for an artifact."""

import contextlib
import dataclasses
import re
from collections import UserDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, cast

import numpy as np

from modelport.build.core.fidelity import Meaning
from modelport.build.core.report import TaskMetric
from modelport.build.encoders.encoder import Encoder
from modelport.build.reference.outputs.answers import as_rows, is_real
from modelport.build.samples.label_classes import as_classes, count_hits
from modelport.build.sources.source import Metric
from modelport.build.verify.agreement import COUNTS, count_kept
from modelport.build.verify.neighbours import pooled_vectors
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case
from modelport.runtime.tasks.record import TaskRecord

ScoreOfCall: TypeAlias = Callable[[Case, Tensors, Any], tuple[float, float]]


@dataclass(frozen=True)
class Scorer:
    """`score(case, outputs, label)` is one sample's sum and weight: errors and words, or hits and rows.

    `outputs` are those that it describes. For the user's own metric, they are known once it has read them.
    """

    name: str
    score: ScoreOfCall
    outputs: set[str]
    higher_is_better: bool = True
    is_agreement: bool = False
    is_own: bool = False


class _Watched(UserDict[str, Array]):
    """Outputs that note which of them are read."""

    def __init__(self, outputs: Tensors, read: set[str]) -> None:
        super().__init__(outputs)
        self._read = read

    def __getitem__(self, name: str) -> Array:
        self._read.add(name)
        return super().__getitem__(name)


def choose_scorers(
    outputs: Tensors,
    labels: Sequence[Any],
    meanings: Mapping[str, Meaning],
    encoder: Encoder,
    hook: Metric | None,
    task: TaskRecord | None = None,
) -> list[Scorer]:
    """The task metrics to compute. The user's own comes first, and takes no other's place."""
    usual = _usual_scorer(outputs, labels, meanings, encoder, task)
    return [each for each in (hook and _own_scorer(hook), usual) if each]


def _usual_scorer(
    outputs: Tensors, labels: Sequence[Any], meanings: Mapping[str, Meaning], encoder: Encoder, task: TaskRecord | None
) -> Scorer | None:
    if task is not None and task.name in COUNTS:
        return Scorer(
            COUNTS[task.name][0], lambda case, got, _: count_kept(task, case, got), set(task.outputs), is_agreement=True
        )
    labels = [label for label in labels if label is not None]
    for name, meaning in meanings.items():
        has_classes = meaning.is_certain and "class" in meaning.decisions and meaning.axis == outputs[name].ndim - 1
        if labels and has_classes and (scorer := _by_labels(name, outputs[name], labels, encoder)):
            return scorer
    embeddings = [name for name, meaning in meanings.items() if meaning.decisions == ("neighbours",)]
    if embeddings and not any(meaning.is_certain for meaning in meanings.values()):
        name = embeddings[0]
        return Scorer("embedding cosine", lambda case, got, _: _cosine(case, got, name, meanings[name]), {name})
    return None


def _own_scorer(hook: Metric) -> Scorer:
    read: set[str] = set()

    def score(_: Case, got: Tensors, label: Any) -> tuple[float, float]:
        with contextlib.suppress(Exception):  # It may insist on a real dict.
            return float(hook(cast(Tensors, _Watched(got, read)), label)), 1.0
        read.update(got)
        return float(hook(got, label)), 1.0

    return Scorer(getattr(hook, "__name__", "metric"), score, read, is_own=True)


def _by_labels(name: str, scores: Array, labels: Sequence[Any], encoder: Encoder) -> Scorer | None:
    if scores.ndim == 3 and isinstance(labels[0], str) and encoder.transcribe([]) is not None:
        errors = _if_labelled(lambda got, said: _word_errors(got[name], said, encoder))
        return Scorer("word error rate", errors, {name}, higher_is_better=False)
    classes = [as_classes(label, encoder.labels) for label in labels]
    if scores.ndim == 2 and all(each is not None and each.max() < scores.shape[1] for each in classes):
        hits = _if_labelled(lambda got, label: count_hits(got[name], as_classes(label, encoder.labels)))
        return Scorer("accuracy", hits, {name})
    return None


def _if_labelled(score: Callable[[Tensors, Any], tuple[float, float]]) -> ScoreOfCall:
    """A sample with no label has no weight."""
    return lambda _, got, label: (0.0, 0.0) if label is None else score(got, label)


def measure_files(task: Scorer, cases: Sequence[Path], answers: Sequence[Path], labels: Sequence[Any]) -> TaskMetric:
    """`answers` are Case files with the artifact's outputs."""
    got = (read_case(path).outputs for path in answers)
    return measure(task, zip(map(read_case, cases), got, labels, strict=True))


def measure(task: Scorer, calls: Iterable[tuple[Case, Tensors, Any]]) -> TaskMetric:
    """The interval is a percentile bootstrap over samples, seeded."""
    pairs = [(task.score(case, got, label), task.score(case, case.outputs, label)) for case, got, label in calls]
    ours, theirs = (np.array(side, np.float64) for side in zip(*pairs, strict=True))
    resampled = ours[np.random.default_rng(0).integers(len(ours), size=(2000, len(ours)))].sum(1)
    low, high = np.percentile(resampled[:, 0] / np.maximum(resampled[:, 1], 1), (2.5, 97.5))
    value, source = (float(side[:, 0].sum() / max(side[:, 1].sum(), 1)) for side in (ours, theirs))
    samples, outputs = int(np.count_nonzero(ours[:, 1])), tuple(sorted(task.outputs))
    metric = TaskMetric(task.name, value, float(low), float(high), source, samples, task.higher_is_better, outputs)
    losses = (theirs[:, 0] - ours[:, 0]) * (1 if task.higher_is_better else -1)
    is_count = bool((ours[:, 0] == ours[:, 0].round()).all())
    margin = _margin(losses, is_count) / max(ours[:, 1].sum(), 1) / _base(metric)
    return dataclasses.replace(
        metric, drop_at_most=relative_drop(metric) + margin, is_agreement=task.is_agreement, is_own=task.is_own
    )


def _margin(losses: Array, is_count: bool) -> float:
    """How far the sum of the losses may lie under its expected value, with 95% confidence.

    Where nothing was lost, the samples' own spread is zero. But a loss that comes three times in so many samples is
    missed altogether one time in twenty.
    """
    unseen = 3 * (1.0 if is_count else float(np.abs(losses).max()))
    return float(np.sqrt(1.96**2 * losses.var() * len(losses) + unseen**2))


def relative_drop(metric: TaskMetric) -> float:
    return (metric.source - metric.value) * (1 if metric.higher_is_better else -1) / _base(metric)


def _base(metric: TaskMetric) -> float:
    """An error rate counts by its complement, the share that is right: it is often zero for the source."""
    return max(abs(metric.source) if metric.higher_is_better else 1 - metric.source, 1e-12)


def _word_errors(scores: Any, label: str, encoder: Encoder) -> tuple[float, float]:
    return count_word_errors(label, encoder.transcribe(scores[0].argmax(-1)) or "")


def count_word_errors(label: str, transcript: str) -> tuple[float, float]:
    """The edit distance in words, and the label's length. Letter case and punctuation do not count."""
    said, transcribed = (re.findall(r"[\w']+", text.casefold()) for text in (label, transcript))
    distances = list(range(len(transcribed) + 1))
    for row, word in enumerate(said, 1):
        previous, distances = distances, [row]
        for column, other in enumerate(transcribed):
            distances.append(min(previous[column] + (word != other), previous[column + 1] + 1, distances[-1] + 1))
    return float(distances[-1]), float(len(said))


def _cosine(case: Case, got: Tensors, name: str, meaning: Meaning) -> tuple[float, float]:
    """The cosine similarity between each row's embedding and the source's."""
    rows = [as_rows(outputs[name], meaning.has_rows) for outputs in (case.outputs, got)]
    pair = [pooled_vectors(each, is_real(rows[0], case.inputs), meaning.axis) for each in rows]
    norms = np.linalg.norm(pair[0], axis=-1) * np.linalg.norm(pair[1], axis=-1)
    return float(((pair[0] * pair[1]).sum(-1) / np.maximum(norms, 1e-30)).sum()), float(len(norms))
