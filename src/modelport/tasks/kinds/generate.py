"""The text that an encoder-decoder model writes for each input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from modelport.tasks.decoding import TOKENS
from modelport.tasks.kinds.means import Answer, Means, answers_of, check_count


def generate(
    means: Means, items: Sequence[Any], max_new_tokens: int | None = None, *, key: str = "generated_text"
) -> list[Answer]:
    check_count("max_new_tokens", max_new_tokens)
    rows, tokenizer = means.reader.read(items), means.texts.tokenizer
    tokens = means.batches.run(rows, lambda _, outputs: outputs[TOKENS].tolist(), max_tokens=max_new_tokens)
    return answers_of(rows, [{key: tokenizer.decode(each, skip_special_tokens=True)} for each in tokens])
