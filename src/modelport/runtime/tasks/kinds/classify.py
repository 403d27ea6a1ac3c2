"""Labels with scores for each text, image or audio clip. A model of entailment also takes labels that it never saw."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of, check_count, squashed
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import TextReader, as_text, in_parts

_USUAL_TOP = {"text": 1, "image": 5, "audio": None}
_PAIRS_AT_A_TIME, _CHARACTERS_AT_A_TIME = 512, 2_000_000


def classify(
    context: TaskContext,
    items: Sequence[Any],
    top_k: int | Literal["usual"] | None = "usual",
    candidate_labels: str | Sequence[str] | None = None,
    hypothesis_template: str = "This example is {}.",
    multi_label: bool = False,
) -> list[Answer]:
    if candidate_labels is not None:
        return _zero_shot(context, items, listed_labels(candidate_labels), hypothesis_template, multi_label)
    record, count = context.record, _USUAL_TOP[context.record.medium] if top_k == "usual" else top_k
    check_count("top_k", count)

    def finish(row: Row, outputs: Tensors) -> Any:
        scores = squashed(outputs[record.outputs[0]].ravel(), record.squash)
        best = np.argsort(-scores, kind="stable")[:count]
        ranked = [{"label": context.label(number), "score": float(scores[number])} for number in best]
        return ranked[0] if top_k == "usual" and record.medium == "text" else ranked

    rows = context.reader.read(items)
    return answers_of(rows, context.batches.run(rows, finish))


def listed_labels(labels: Any) -> list[str]:
    if isinstance(labels, str):
        labels = [label.strip() for label in labels.split(",") if label.strip()]
    if not isinstance(labels, list | tuple) or not labels or not all(isinstance(label, str) for label in labels):
        raise InputError("candidate_labels must be a list of one or more texts.")
    return list(labels)


def hypotheses(template: Any, labels: Sequence[str]) -> Iterator[str]:
    if not isinstance(template, str) or template.count("{}") != 1:
        raise InputError('hypothesis_template needs one "{}", where the label goes.')
    return (template.replace("{}", label) for label in labels)


def _zero_shot(
    context: TaskContext, items: Sequence[Any], labels: list[str], template: Any, is_multi: bool
) -> list[Answer]:
    """Each label makes a hypothesis, and scores by how far the text entails that."""
    record = context.record
    entails = next((number for number, name in enumerate(record.labels) if name.lower().startswith("entail")), None)
    if entails is None:
        raise InputError('candidate_labels needs a model of entailment, and this one has no label "entailment".')
    texts = [as_text(item) for item in items]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("With candidate_labels, each input is one text, not a pair.")
    pairs = ((text, hypothesis) for text in texts for hypothesis in hypotheses(template, labels))
    reader, found, notes = context.reader, list[Array](), list[str | None]()
    for part in in_parts(pairs, _PAIRS_AT_A_TIME, _CHARACTERS_AT_A_TIME):
        rows = reader.read(part, cuts="only_first") if isinstance(reader, TextReader) else reader.read(part)
        found += context.batches.run(rows, lambda _, outputs: outputs[record.outputs[0]].copy())
        notes += [row.note for row in rows]
    logits = np.array(found).reshape(len(texts), len(labels), -1)
    if is_multi or len(labels) == 1:
        scores = squashed(logits[..., [0 if entails else -1, entails]], "softmax")[..., 1]
    else:
        scores = squashed(logits[..., entails], "softmax")
    values = []
    for text, own in zip(texts, scores, strict=True):
        order = np.argsort(-own, kind="stable")
        values.append({"sequence": text, "labels": [labels[number] for number in order], "scores": own[order].tolist()})
    return [Answer(value, note) for value, note in zip(values, notes[:: len(labels)], strict=True)]
