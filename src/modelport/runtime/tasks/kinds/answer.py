"""The span of a context that answers a question. A long context is read in overlapping windows."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, check_count, squashed
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import as_text

# The sizes that such models are trained with, and that transformers' pipeline had.
_WINDOW, _OVERLAP = 384, 128
LONGEST_ANSWER = 15
_SPECIAL_TOKENS = 4

Span = tuple[int, int, float]


def best_spans(starts: Array, ends: Array, is_context: Array, count: int, longest: int = LONGEST_ANSWER) -> list[Span]:
    """The first and last tokens, and the probability. The first position means "no answer", and takes its share."""
    competes = is_context | (np.arange(len(is_context)) == 0)
    starts, ends = (squashed(np.where(competes, each, -np.inf), "softmax") * is_context for each in (starts, ends))
    longest = min(longest, len(ends))
    probabilities = starts[:, None] * np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    firsts, lengths = np.unravel_index(np.argsort(-probabilities, None, kind="stable")[:count], probabilities.shape)
    spans = [
        (int(first), int(first + more), float(probabilities[first, more]))
        for first, more in zip(firsts, lengths, strict=True)
    ]
    return [span for span in spans if span[2] > 0]


def answer(
    context: TaskContext, items: Sequence[Any], top_k: int = 1, max_answer_len: int = LONGEST_ANSWER
) -> list[Answer]:
    top_k, max_answer_len = top_k or 1, max_answer_len or LONGEST_ANSWER
    check_count("top_k", top_k)
    check_count("max_answer_len", max_answer_len)
    limit = min(context.texts.preprocessing.limit or _WINDOW, _WINDOW)
    overlap = min(limit // 2, _OVERLAP)
    pairs = [_checked(context, item, limit - overlap - _SPECIAL_TOKENS) for item in items]
    windows = context.texts.windows(pairs, limit, overlap)

    def finish(row: Row, outputs: Tensors) -> list[Span]:
        """In characters, and widened to whole words. Several spans of tokens may then be one answer."""
        encoding = row.origin
        is_context = np.array([part == 1 for part in encoding.sequence_ids])
        starts, ends = (outputs[name][: len(encoding)] for name in context.record.outputs)
        spans = best_spans(starts, ends, is_context, 2 * top_k + 10, max_answer_len)
        words = [[encoding.word_to_chars(encoding.token_to_word(token), 1) for token in span[:2]] for span in spans]
        return [(first[0], last[1], span[2]) for (first, last), span in zip(words, spans, strict=True)]

    found = iter(context.batches.run([row for rows in windows for row in rows], finish))
    answers = []
    for (_, text), rows in zip(pairs, windows, strict=True):
        ranked = _merged(text, [span for _ in rows for span in next(found)])[:top_k]
        answers.append(Answer(ranked[0] if top_k == 1 else ranked))
    return answers


def _checked(context: TaskContext, item: Any, room: int) -> tuple[str, str]:
    pair = as_text(item)
    if isinstance(pair, str) or not pair[0].strip() or not pair[1].strip():
        raise InputError(f"This model takes (question, context), neither empty, and was given {reprlib.repr(item)}.")
    if (length := context.texts.count_tokens(pair[0])) >= room:
        raise InputError(
            f"A question has {length} tokens, and may have {room - 1}. The question comes first in the pair."
        )
    return pair


def _merged(text: str, spans: Sequence[Span]) -> list[dict[str, Any]]:
    """Spans with the same words add up their probabilities."""
    by_words: dict[str, dict[str, Any]] = {}
    for start, end, probability in spans:
        words = text[start:end]
        found = by_words.setdefault(words.lower(), {"score": 0.0, "start": start, "end": end, "answer": words})
        found["score"] += probability
    nothing = {"score": 0.0, "start": 0, "end": 0, "answer": ""}
    return sorted(by_words.values(), key=lambda each: -each["score"]) or [nothing]
