"""Greedy decoding, token by token. The source model and a loaded bundle both use this loop."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

import numpy as np

from modelport.core.tensors import Array

ENCODER, DECODER, TOKENS, LOGITS = "encoder", "decoder", "tokens", "logits"
CONSTANT = "decoding"  # The constant of a bundle that holds the fields of Decoding.


@dataclass(frozen=True)
class Decoding:
    """Each place of `prompt` lists the tokens allowed there: one, or several to choose among, such as languages.

    `max_length` counts the prompt. `suppress_first` holds for the first token after it.
    """

    prompt: Sequence[Sequence[int]]
    stop: Sequence[int]
    pad: int
    max_length: int
    suppress: Sequence[int] = ()
    suppress_first: Sequence[int] = ()


def generates(entries: Container[str], constants: Container[str]) -> bool:
    return ENCODER in entries and DECODER in entries and CONSTANT in constants


def decode_greedily(step: Callable[[Array], Array], rows: int, rules: Decoding, max_tokens: int | None = None) -> Array:
    """`step` takes one token a row, `[rows, 1]`, and gives the next one's scores. Returns all the tokens."""
    tokens = [np.full(rows, rules.prompt[0][0], np.int64)]
    done = np.zeros(rows, bool)
    length = rules.max_length if max_tokens is None else len(rules.prompt) + max_tokens
    while len(tokens) < length and not done.all():
        scores = step(tokens[-1][:, None])
        if len(tokens) < len(rules.prompt):
            allowed = np.array(rules.prompt[len(tokens)], np.int64)
            tokens.append(allowed[scores[:, allowed].argmax(-1)])
            continue
        scores = scores.copy()
        scores[:, [*rules.suppress, *(rules.suppress_first if len(tokens) == len(rules.prompt) else ())]] = -np.inf
        tokens.append(np.where(done, rules.pad, scores.argmax(-1)))
        done |= np.isin(tokens[-1], rules.stop)
    return np.stack(tokens, 1)
