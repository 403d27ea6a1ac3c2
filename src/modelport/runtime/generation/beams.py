"""Beam search, which keeps and ranks its hypotheses as transformers does."""

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.scores import DecodingState, by_the_rules, log_softmax, narrowed

_NEVER = np.float32(-1e9)  # The score of a beam that only fills a place.


class Beams:
    """`tokens` has a row for each beam of each input."""

    def __init__(self, tokens: Array, course: DecodingState, random: np.random.Generator) -> None:
        self.tokens, self._course, self._random = tokens, course, random
        self._width = course.options.num_beams
        inputs = len(tokens) // self._width
        self._totals = np.full((inputs, self._width), _NEVER)
        self._totals[:, 0] = 0
        self._finished: list[list[tuple[float, Array]]] = [[] for _ in range(inputs)]
        self._is_open = np.ones(inputs, bool)

    def extend(self, scores: Array) -> Array | None:
        """By one token. Gives the row that each new beam continues, or None at the end."""
        course, width = self._course, self._width
        rows, chosen, totals = self._continuations(scores)
        longer = np.concatenate([self.tokens[rows.ravel()], chosen.reshape(-1, 1)], 1)
        is_last = longer.shape[1] >= course.rules.max_length
        ended = course.ends(longer).reshape(rows.shape) | is_last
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
        course, inputs, vocabulary = self._course, len(self._totals), scores.shape[1]
        each = max(2, 1 + len(course.rules.stop))
        scores = by_the_rules(log_softmax(scores), self.tokens, course)
        if course.options.do_sample:
            scores = narrowed(scores, course.options, each)
        if course.options.renormalize_logits:
            scores = log_softmax(scores)
        totals = (scores + self._totals.reshape(-1, 1)).reshape(inputs, -1)
        # The highest after Gumbel noise are a draw without replacement.
        keys = totals + self._random.gumbel(size=totals.shape) if course.options.do_sample else totals
        count = min(each * self._width, totals.shape[1])
        places = np.sort(np.argpartition(keys, -count)[:, -count:])
        order = np.argsort(-np.take_along_axis(totals, places, 1), kind="stable")
        places = np.take_along_axis(places, order, 1)
        rows = places // vocabulary + self._width * np.arange(inputs)[:, None]
        return rows, places % vocabulary, np.take_along_axis(totals, places, 1)

    def _rank(self, total: float, length: int) -> float:
        course = self._course
        return float(total / np.float32((length - course.start + course.forced) ** course.options.length_penalty))

    def _could_improve(self, number: int) -> bool:
        finished, options = self._finished[number], self._course.options
        if len(finished) < self._width:
            return True
        hopes_for_length = options.early_stopping == "never" and options.length_penalty > 0
        length = self._course.rules.max_length if hopes_for_length else self.tokens.shape[1]
        return options.early_stopping is not True and self._rank(self._totals[number, 0], length) > finished[-1][0]

    def best(self) -> Array:
        """Where the padding token is 0, transformers fills with the stop token here."""
        rules, count = self._course.rules, self._course.options.num_return_sequences
        rows = [tokens for finished in self._finished for _, tokens in finished[:count]]
        result = np.full((len(rows), max(map(len, rows))), rules.pad or next(iter(rules.stop), 0), np.int64)
        for target, tokens in zip(result, rows, strict=True):
            target[: len(tokens)] = tokens
        return result
