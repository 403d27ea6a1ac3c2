"""From a model's scores for the next token to those that a token is chosen by."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.rules import Decoding, Speech


@dataclass(frozen=True)
class DecodingState:
    """All that decides one generation but the model. The prompt has `start` tokens, and each row's `padding` is first.

    With `times`, it generates timestamps. `is_finished` tells of a row's tokens whether they end in a stop string.
    `constrain` takes the scores, the new tokens and which rows have ended, and rules out what a grammar forbids.
    """

    rules: Decoding
    options: GenerationOptions
    start: int
    padding: Array
    forced: int = 0
    times: Speech | None = None
    is_finished: Callable[[Sequence[int]], bool] | None = None
    constrain: Callable[[Array, Array, Array], None] | None = None

    def ends(self, tokens: Array) -> Array:
        """For each row, whether its last token ends it."""
        ended: Array = (tokens[:, -1:] == np.array(self.rules.stop, np.int64)).any(1)
        if self.is_finished:
            ended |= [self.is_finished(row) for row in tokens.tolist()]
        return ended


def by_the_rules(scores: Array, tokens: Array, state: DecodingState) -> Array:
    """Apply the logits processors, in transformers' order. The rows of one input follow each other."""
    rules, place = state.rules, tokens.shape[1]
    scores = scores.copy()
    if rules.biases or rules.banned or rules.repetition_penalty != 1 or rules.no_repeat_ngram_size:
        paddings = state.padding.repeat(len(tokens) // len(state.padding))
        for row, before, padding in zip(scores, tokens, paddings, strict=True):
            _by_what_came_before(row, before, padding, rules)
    if state.options.presence_penalty or state.options.frequency_penalty:
        for row, generated in zip(scores, tokens[:, state.start :], strict=True):
            seen, counts = np.unique(generated, return_counts=True)
            row[seen] -= state.options.presence_penalty + state.options.frequency_penalty * counts
    scores[:, [*rules.suppress, *(rules.suppress_first if place == state.start else ())]] = -np.inf
    scores[:, [*rules.stop] if place < rules.min_length else []] = -np.inf
    if state.times:
        for row, generated in zip(scores, tokens[:, state.start :].tolist(), strict=True):
            _keep_times_in_order(row, generated, state.times, min(rules.stop, default=state.times.untimed))
    if rules.last and place == rules.max_length - 1:
        scores[:] = -np.inf
        scores[:, rules.last] = 0
    return scores


def _by_what_came_before(row: Array, before: Array, padding: int, rules: Decoding) -> None:
    for sequence, bias in rules.biases:
        row[sequence[-1]] += bias * _would_complete(before, sequence)
    if rules.repetition_penalty != 1:
        seen = row[before[padding:]]
        row[before[padding:]] = np.where(seen < 0, seen * rules.repetition_penalty, seen / rules.repetition_penalty)
    if 0 < (size := rules.no_repeat_ngram_size) <= len(before):
        runs = np.lib.stride_tricks.sliding_window_view(before, size)
        row[runs[(runs[:, :-1] == before[len(before) - size + 1 :]).all(1), -1]] = -np.inf
    row[[each[-1] for each in rules.banned if _would_complete(before, each)]] = -np.inf


def _would_complete(before: Array, sequence: Sequence[int]) -> bool:
    start = list(sequence[:-1])
    return len(sequence) <= len(before) and before[len(before) - len(start) :].tolist() == start


def _keep_times_in_order(row: Array, generated: list[int], speech: Speech, end: int) -> None:
    """The timestamp rules: one opens each segment and another closes it, and time never runs back."""
    zero = speech.untimed + 1
    times = [token for token in generated if token >= zero]
    row[speech.untimed] = -np.inf
    if not generated:
        row[:zero] = -np.inf
        row[len(row) if speech.latest_start is None else zero + speech.latest_start + 1 :] = -np.inf
    elif generated[-1] < zero:
        row[zero : times[-1] + 1 if times else zero] = -np.inf
    elif len(generated) > 1 and generated[-2] < zero:
        row[:end] = row[zero : times[-1]] = -np.inf
    else:
        row[zero:] = -np.inf
    if np.logaddexp.reduce(row[zero:]) > row[:zero].max():
        row[:zero] = -np.inf


def narrowed(scores: Array, options: GenerationOptions, least: int = 1) -> Array:
    """The scores after temperature, top-k and top-p filtering. At `least` so many tokens stay."""
    scores = scores / np.float32(max(options.temperature, 1e-6))
    width, floor = scores.shape[1], np.full((len(scores), 1), -np.inf)
    if not (options.top_k or options.top_p < 1 or options.min_p):
        return scores
    count = min(max(options.top_k or width, least), width)
    best = np.sort(np.partition(scores, width - count)[:, width - count :])
    if options.top_p < 1:
        mass = np.cumsum(np.exp(best - best[:, -1:]), 1, np.float64)
        dropped = (mass <= (1 - options.top_p) * mass[:, -1:]).sum(1, keepdims=True)
        floor = np.take_along_axis(best, np.minimum(dropped, count - 1), 1)
    if options.min_p:
        floor = np.maximum(floor, best[:, -1:] + np.log(options.min_p))
    floor = np.clip(floor, best[:, :1], best[:, -min(least, count), None]).astype(scores.dtype)
    return np.where(scores < floor, np.float32(-np.inf), scores)


def draw(scores: Array, random: np.random.Generator) -> Array:
    """A token for each row, by the softmax of its scores."""
    tokens = []
    for row in scores:
        possible = np.flatnonzero(row > -np.inf)
        mass = np.cumsum(np.exp(row[possible] - row.max()), dtype=np.float64)
        tokens.append(possible[np.searchsorted(mass, random.random() * mass[-1])] if possible.size else 0)
    return np.array(tokens)


def log_softmax(scores: Array) -> Array:
    """The log-softmax along the last axis."""
    below = scores - scores.max(-1, keepdims=True)
    below -= np.log(np.exp(below).sum(-1, keepdims=True))
    return np.asarray(below)
