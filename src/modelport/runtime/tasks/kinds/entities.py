"""The names in a text: runs of tokens with one tag. A long text is read in overlapping windows."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, squashed
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import as_text

OUTSIDE = "O"


def runs_of(tags: Sequence[str]) -> Iterator[tuple[str, int, int]]:
    """Each entity's kind, its first token, and the token after its last."""
    kinds = [tag[2:] if tag.startswith(("B-", "I-")) else tag for tag in tags]
    starts = [n for n, tag in enumerate(tags) if n == 0 or tag.startswith("B-") or kinds[n] != kinds[n - 1]]
    for start, end in itertools.pairwise([*starts, len(tags)]):
        if (kind := tags[start].split("-", 1)[-1]) != OUTSIDE:
            yield kind, start, end


def entities(context: TaskContext, items: Sequence[Any]) -> list[Answer]:
    texts = [text for text in map(as_text, items) if isinstance(text, str)]
    if len(texts) < len(items):
        raise InputError("Entities are found in one text at a time, not in a pair.")
    limit = context.texts.preprocessing.limit
    windows = context.texts.windows(texts, limit, (limit or 0) // 4)

    def finish(row: Row, outputs: Tensors) -> Array:
        return squashed(outputs[context.record.outputs[0]][: len(row.origin)], context.record.squash)

    probabilities = iter(context.batches.run([row for rows in windows for row in rows], finish))
    return [Answer(_in_text(context, text, rows, probabilities)) for text, rows in zip(texts, windows, strict=True)]


def _in_text(
    context: TaskContext, text: str, rows: Sequence[Row], probabilities: Iterator[Array]
) -> list[dict[str, Any]]:
    """Where windows overlap, each has the half in which it sees more on both sides."""
    overlap, tokens = (context.texts.preprocessing.limit or 0) // 4, list[tuple[str, tuple[int, int], Array]]()
    for number, row in enumerate(rows):
        encoding = row.origin
        described = zip(encoding.tokens, encoding.offsets, next(probabilities), strict=True)
        own = [
            token for token, is_special in zip(described, encoding.special_tokens_mask, strict=True) if not is_special
        ]
        skipped = overlap // 2 if number else 0
        tokens[len(tokens) - (overlap - skipped if number else 0) :] = own[skipped:]
    tokenizer, found = context.texts.tokenizer, []
    unknown = getattr(tokenizer.model, "unk_token", None) or "<unk>"
    for kind, start, end in runs_of([context.label(int(scores.argmax())) for _, _, scores in tokens]):
        run = tokens[start:end]
        pieces = [text[slice(*place)] if piece == unknown else piece for piece, place, _ in run]
        word = tokenizer.decoder.decode(pieces) if tokenizer.decoder else " ".join(pieces)
        score = float(np.mean([scores.max() for _, _, scores in run]))
        found.append({"entity_group": kind, "score": score, "word": word, "start": run[0][1][0], "end": run[-1][1][1]})
    return found
