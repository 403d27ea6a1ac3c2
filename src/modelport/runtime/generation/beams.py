"""Beam search, which keeps and ranks its hypotheses as transformers does."""

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.scores import DecodingState, by_the_rules, log_softmax, narrowed

_BLOCKS = 8  # For each continuation that is wanted.
_NEVER = np.float32(-1e9)  # The score of a beam that only fills a place.


class Beams:
    """The hypotheses of a beam search. `tokens` has a row for each beam of each input."""

    def __init__(self, tokens: Array, state: DecodingState, random: np.random.Generator) -> None:
        self.tokens, self._state, self._random = tokens, state, random
        self._width = state.options.num_beams
        inputs = len(tokens) // self._width
        self._totals = np.full((inputs, self._width), _NEVER)
        self._totals[:, 0] = 0
        self._finished: list[list[tuple[float, Array]]] = [[] for _ in range(inputs)]
        self._is_open = np.ones(inputs, bool)

    def extend(self, scores: Array) -> Array | None:
        """Extend the beams by one token. Gives the row that each new beam continues, or None at the end."""
        state, width = self._state, self._width
        rows, chosen, totals = self._continuations(scores)
        longer = np.concatenate([self.tokens[rows.ravel()], chosen.reshape(-1, 1)], 1)
        is_last = longer.shape[1] >= state.rules.max_length
        ended = state.ends(longer).reshape(rows.shape) | is_last
        longer = longer.reshape(*rows.shape, -1)
        for number, place in zip(*np.nonzero(ended[:, :width] & self._is_open[:, None]), strict=True):
            found = self._rank(totals[number, place], longer.shape[-1]), longer[number, place]
            self._finished[number] = sorted([*self._finished[number], found], key=lambda each: -each[0])[:width]
        totals = totals + ended * _NEVER
        kept = np.arange(len(rows))[:, None], np.argsort(-totals, kind="stable")[:, :width]
        self.tokens, self._totals = longer[kept].reshape(len(self.tokens), -1), totals[kept]
        self._is_open &= [self._could_improve(number) for number in range(len(rows))]
        return None if is_last or not self._is_open.any() else rows[kept].ravel()

    def _continuations(self, scores: Array) -> tuple[Array, Array, Array]:
        """For each input, the best first: their rows, tokens and totals. Enough to fill the beams if some end."""
        state, inputs, vocabulary = self._state, len(self._totals), scores.shape[1]
        each = max(2, 1 + len(state.rules.stop))
        scores = by_the_rules(log_softmax(scores), self.tokens, state)
        if state.options.do_sample:
            scores = narrowed(scores, state.options, each)
        if state.options.renormalize_logits:
            scores = log_softmax(scores)
        totals = (scores + self._totals.reshape(-1, 1)).reshape(inputs, -1)
        # The highest after Gumbel noise are a draw without replacement.
        keys = totals + self._random.gumbel(size=totals.shape) if state.options.do_sample else totals
        count = min(each * self._width, totals.shape[1])
        places = np.stack([_highest(row, count) for row in keys])
        order = np.argsort(-np.take_along_axis(totals, places, 1), kind="stable")
        places = np.take_along_axis(places, order, 1)
        rows = places // vocabulary + self._width * np.arange(inputs)[:, None]
        return rows, places % vocabulary, np.take_along_axis(totals, places, 1)

    def _rank(self, total: float, length: int) -> float:
        state = self._state
        return float(total / np.float32((length - state.start + state.forced) ** state.options.length_penalty))

    def _could_improve(self, number: int) -> bool:
        finished, options = self._finished[number], self._state.options
        if len(finished) < self._width:
            return True
        hopes_for_length = options.early_stopping == "never" and options.length_penalty > 0
        length = self._state.rules.max_length if hopes_for_length else self.tokens.shape[1]
        return options.early_stopping is not True and self._rank(self._totals[number, 0], length) > finished[-1][0]

    @property
    def best_score(self) -> float:
        """That of the first input's best sequence, which transformers calls its sequence score."""
        return self._finished[0][0][0]

    def best(self) -> Array:
        """The best sequences. Where the padding token is 0, transformers fills with the stop token here."""
        rules, count = self._state.rules, self._state.options.num_return_sequences
        rows = [tokens for finished in self._finished for _, tokens in finished[:count]]
        result = np.full((len(rows), max(map(len, rows))), rules.pad or next(iter(rules.stop), 0), np.int64)
        for target, tokens in zip(result, rows, strict=True):
            target[: len(tokens)] = tokens
        return result


def _highest(keys: Array, count: int) -> Array:
    """Their places, in order. Blocks' maxima give a floor that `count` keys reach, and few others do."""
    blocks = keys[: len(keys) // (_BLOCKS * count) * _BLOCKS * count].reshape(_BLOCKS * count, -1)
    floor = np.sort(blocks.max(1))[-count] if blocks.size else -np.inf
    places = np.flatnonzero(~(keys < floor))
    return np.sort(places[np.argpartition(keys[places], -count)[-count:]])
