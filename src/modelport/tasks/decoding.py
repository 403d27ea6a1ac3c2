"""Greedy decoding, token by token. The source model and a loaded bundle both use this loop."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.core.tensors import Array

ENCODER, DECODER, TOKENS, LOGITS = "encoder", "decoder", "tokens", "logits"
CONSTANT = "decoding"  # The constant of a bundle that holds the fields of Decoding.

_IN_FORMAT_1 = {"prompt", "stop", "pad", "max_length", "suppress", "suppress_first"}


@dataclass(frozen=True)
class Decoding:
    """Each place of `prompt` lists the tokens allowed there: one, or several to choose among, such as languages.

    Both lengths count the prompt. `suppress_first` holds for the first token after it, and `last` are the tokens
    allowed at the length limit. Each of `biases` is added to the score of its sequence's last token, where the others
    came just before; `banned` sequences are never completed. The other fields are transformers' own.
    """

    prompt: Sequence[Sequence[int]]
    stop: Sequence[int]
    pad: int
    max_length: int
    suppress: Sequence[int] = ()
    suppress_first: Sequence[int] = ()
    min_length: int = 0
    last: Sequence[int] = ()
    biases: Sequence[tuple[Sequence[int], float]] = ()
    banned: Sequence[Sequence[int]] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def as_constant(self) -> dict[str, Any]:
        """A later rule is written only if it does something, so that older readers can still read most bundles."""
        idle = {field.name: field.default for field in dataclasses.fields(self) if field.name not in _IN_FORMAT_1}
        return {name: value for name, value in dataclasses.asdict(self).items() if value != idle.get(name)}


def needs_newer_reader(constants: Mapping[str, Any]) -> bool:
    rules = constants.get(CONSTANT)
    return isinstance(rules, Mapping) and rules.keys() > _IN_FORMAT_1


def generates(entries: Container[str], constants: Container[str]) -> bool:
    return ENCODER in entries and DECODER in entries and CONSTANT in constants


def decode_greedily(step: Callable[[Array], Array], rows: int, rules: Decoding, max_tokens: int | None = None) -> Array:
    """`step` takes one token a row, `[rows, 1]`, and gives the next one's scores. Returns all the tokens."""
    tokens = np.full((rows, 1), rules.prompt[0][0], np.int64)
    done = np.zeros(rows, bool)
    length = rules.max_length if max_tokens is None else len(rules.prompt) + max_tokens
    while (place := tokens.shape[1]) < length and not done.all():
        scores = step(np.ascontiguousarray(tokens[:, -1:]))
        if place < len(rules.prompt):
            allowed = np.array(rules.prompt[place], np.int64)
            chosen = allowed[scores[:, allowed].argmax(-1)]
        else:
            scores = _by_the_rules(scores, tokens, rules)
            best = min(rules.last) if rules.last and place == length - 1 else scores.argmax(-1)
            chosen = np.where(done, rules.pad, best)
            done |= np.isin(chosen, rules.stop)
        tokens = np.column_stack([tokens, chosen])
    return tokens


def _by_the_rules(scores: Array, tokens: Array, rules: Decoding) -> Array:
    scores, place = scores.copy(), tokens.shape[1]
    for row, before in zip(scores, tokens.tolist(), strict=True):
        for sequence, bias in rules.biases:
            row[sequence[-1]] += bias * _would_complete(before, sequence)
        if rules.repetition_penalty != 1:
            seen = row[before]
            row[before] = np.where(seen < 0, seen * rules.repetition_penalty, seen / rules.repetition_penalty)
        size = rules.no_repeat_ngram_size
        earlier = [before[start : start + size] for start in range(place - size + 1)] if size else []
        row[[each[-1] for each in (*rules.banned, *earlier) if _would_complete(before, each)]] = -np.inf
    scores[:, [*rules.suppress, *(rules.suppress_first if place == len(rules.prompt) else ())]] = -np.inf
    scores[:, [*rules.stop] if place < rules.min_length else []] = -np.inf
    return scores


def _would_complete(before: list[int], sequence: Sequence[int]) -> bool:
    start = list(sequence[:-1])
    return len(sequence) <= len(before) and before[len(before) - len(start) :] == start
