"""When each word of a transcript is spoken, by dynamic time warping over cross-attention, as transformers does it."""

import string
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np

from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.generator import Encoded, TokenGenerator
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.rules import Speech
from modelport.runtime.generation.steppers import Decoded

_UNSPACED = ("zh", "ja", "th", "lo", "my", "yue")
_OPENING, _CLOSING = "\"'“¡¿([{-", "\"'.。,，!！?？:：”)]}、"  # noqa: RUF001
_BROKEN = "\ufffd"


@dataclass(frozen=True)
class Word:
    """It is spelt by the tokens from `first` to `last`."""

    text: str
    first: int
    last: int


@runtime_checkable
class _ReadableRun(Protocol):
    def read(self, name: str) -> Array:
        """The filled part of the KV cache of that name."""


class QueryKeeper:
    """A stepper that keeps each row's queries as it goes, since a beam's part of the KV cache is lost when it ends."""

    def __init__(self, generator: TokenGenerator, encoded: Encoded, generation: Generation) -> None:
        assert isinstance(generation.stepper, Decoded)
        self._stepper = generation.stepper
        if not isinstance(self._stepper.run, _ReadableRun):
            self._stepper = Decoded(generator.carried_kv_cache(encoded))
            self._stepper.advance(generation.tokens[:, :-1])
        self._name = f"past.{sum(name.endswith('.key') for name in encoded)}.key"
        self._read = np.empty((1, 0), np.int64)
        self._steps: list[tuple[Array, Array]] = []  # What each row had read, and the queries of its last token.

    def advance(self, tokens: Array, kept: int = 1) -> Array:
        scores, run = self._stepper.advance(tokens, kept), self._stepper.run
        assert isinstance(run, _ReadableRun)
        self._read = np.concatenate([self._read, tokens], 1)
        self._steps.append((self._read, run.read(self._name)[:, :, -1].astype(np.float32)))
        return scores

    def reorder(self, rows: Array) -> None:
        self._stepper.reorder(rows)
        self._read = self._read[rows]

    def queries(self, tokens: Sequence[int]) -> Array:
        """As [heads, tokens, size], for tokens that one row has read through this stepper."""
        steps = self._steps[: len(tokens)]
        return np.stack([own[(read == tokens[: read.shape[1]]).all(1).argmax()] for read, own in steps], 1)


def token_ticks(queries: Array, encoded: Tensors, speech: Speech, ticks: int) -> list[int]:
    """The tick at which each token ends. `queries` are [heads, tokens, size], and only so many `ticks` have audio."""
    if not queries.shape[1] or not ticks:
        return [0] * queries.shape[1]
    total = np.zeros((queries.shape[1], ticks), np.float32)
    for own, (layer, head) in zip(queries, speech.alignment_heads, strict=True):
        # einsum keeps to one thread. Those of BLAS would spin on, and slow the model's own.
        scores = np.einsum("ts,ps->tp", own, encoded[f"cross.{layer}.key"][0, head])
        powers = np.exp(scores - scores.max(1, keepdims=True))
        weights = powers[:, :ticks] / powers.sum(1, keepdims=True)
        standard = (weights - weights.mean(0)) / np.maximum(weights.std(0), np.finfo(np.float32).tiny)
        total += _median_filtered(standard, speech.median_filter_width)
    return _warped(-total.astype(np.float64))


def _median_filtered(rows: Array, width: int) -> Array:
    """Half a bubble sort of shifted copies, which is far faster than sorting each few values apart."""
    half, length = width // 2, rows.shape[1]
    if length <= half:
        return rows
    padded = np.pad(rows, [(0, 0), (half, half)], "reflect")
    shifted = [padded[:, start : start + length] for start in range(width)]
    for end in range(width - 1, half - 1, -1):
        for place in range(end):
            pair = shifted[place : place + 2]
            shifted[place : place + 2] = np.minimum(*pair), np.maximum(*pair)
    return shifted[half]


def _warped(costs: Array) -> list[int]:
    """The column at which the cheapest monotonic path from corner to corner enters each row."""
    sums = np.pad(costs.cumsum(1), [(0, 0), (1, 0)])
    least = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)  # To reach each cell, after a row and a column more.
    least[0, 0] = 0
    entering = np.empty_like(costs)
    for row in range(len(costs)):
        entering[row] = np.minimum(least[row, :-1], least[row, 1:]) - sums[row, :-1]
        least[row + 1, 1:] = sums[row, 1:] + np.minimum.accumulate(entering[row])
    columns, last = [], costs.shape[1] - 1
    for row in reversed(range(len(costs))):
        column = int(entering[row, : last + 1].argmin())
        columns.append(column)
        last = column - 1 if least[row, column] < least[row, column + 1] else column
    return columns[::-1]


def split_words(tokens: Sequence[int], tokenizer: Any, language: str | None) -> list[Word]:
    """Punctuation goes with the word beside it. In a language without spaces, each token is a word."""
    words: list[Word] = []
    for piece in _whole_characters(tokens, tokenizer):
        is_apart = language in _UNSPACED or piece.text.startswith(" ") or piece.text.strip() in string.punctuation
        words += [piece] if is_apart or not words else [_joined(words.pop(), piece)]
    opened: list[Word] = []
    for word in reversed(words):
        opens = word.text.startswith(" ") and word.text.strip() in _OPENING
        opened.append(_joined(word, opened.pop()) if opens and opened else word)
    closed: list[Word] = []
    for word in reversed(opened):
        closes = closed and word.text in _CLOSING and not closed[-1].text.endswith(" ")
        closed.append(_joined(closed.pop(), word) if closes else word)
    return closed


def _joined(first: Word, second: Word) -> Word:
    return Word(first.text + second.text, first.first, second.last)


def _whole_characters(tokens: Sequence[int], tokenizer: Any) -> Iterator[Word]:
    """A token may hold only some of a character's bytes."""
    whole, first, spelt = tokenizer.decode(list(tokens)), 0, 0
    for last in range(len(tokens)):
        text = tokenizer.decode(list(tokens[first : last + 1]))
        if _BROKEN not in text or whole.startswith(text, spelt):
            yield Word(text, first, last)
            first, spelt = last + 1, spelt + len(text)
