"""A score for each pair of a query and a passage."""

import reprlib
from collections.abc import Sequence
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of, squashed
from modelport.runtime.tasks.texts import as_text


def rerank(context: TaskContext, items: Sequence[Any], raw_scores: bool = False) -> list[Answer]:
    if lone := [text for text in map(as_text, items) if isinstance(text, str)]:
        raise InputError(f"A reranker takes pairs, as in (query, passage), and was given {reprlib.repr(lone[0])}.")
    record, rows = context.record, context.reader.read(items)
    name, squash = record.outputs[0], "none" if raw_scores else record.squash
    scores = context.batches.run(rows, lambda _, outputs: squashed(outputs[name].ravel(), squash)[0])
    return answers_of(rows, scores)
