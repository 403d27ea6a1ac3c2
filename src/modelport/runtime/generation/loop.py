"""The autoregressive decoding loop, as an object that its caller moves on a step at a time."""

from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from modelport.runtime.core.errors import NanError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.beams import Beams
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.rules import Decoding
from modelport.runtime.generation.scores import DecodingState, by_the_rules, draw, narrowed
from modelport.runtime.generation.steppers import Stepper

# Is shown the model's scores, those after the logits processors, and the token chosen for each row.
Watch: TypeAlias = Callable[[Array, Array, Array], None]


class Generation:
    """A generation whose inputs have been checked. No token is generated until it is asked for.

    `tokens` are all so far, with the prompt, and the model has yet to read the last of them, `unread`. Beams keep the
    bare prompt there until their end, and call no `watch`.
    """

    def __init__(self, stepper: Stepper, prompt: Array, unseen: int, state: DecodingState) -> None:
        self.stepper, self.state = stepper, state
        self.tokens, self.unread = prompt, prompt[:, -unseen:]
        self.is_done = prompt.shape[1] >= state.rules.max_length
        self.has_begun = False
        self.watch: Watch | None = None
        seed = state.options.seed
        self._random = np.random.default_rng(None if seed is None else seed % 2**64)
        self.beams: Beams | None = None
        self._has_ended = np.zeros(len(prompt) * state.options.rows, bool)

    def step(self) -> None:
        """Read what is unread, and choose the next token."""
        self.choose(self.stepper.advance(self.unread)[:, 0])

    @property
    def steps(self) -> Iterator[Array]:
        """All tokens so far, after each step."""
        if self.is_done:
            yield self.tokens
        while not self.is_done:
            check_wanted()
            self.step()
            yield self.tokens

    def finish(self) -> Array:
        for _ in self.steps:
            pass
        return self.tokens

    def new_tokens(self) -> Iterator[Array]:
        shown = self.state.start
        for tokens in self.steps:
            if tokens.shape[1] > shown:
                yield tokens[:, shown:]
                shown = tokens.shape[1]

    def choose(self, scores: Array) -> None:
        """Go on from the scores that follow the unread tokens."""
        if np.isnan(scores.max()):
            raise NanError("The model's scores are NaN for this input. Check it, or load the exact artifact.")
        if not self.has_begun:
            scores = self._fan_out(scores)
        if self.beams:
            self._extend_beams(self.beams, scores)
        else:
            self._extend_rows(scores)

    def _fan_out(self, scores: Array) -> Array:
        """Give each input a row for each of its beams or sequences."""
        options, self.has_begun = self.state.options, True
        if options.rows == 1:
            return scores
        rows = np.arange(len(self.tokens)).repeat(options.rows)
        self.stepper.reorder(rows)
        if options.num_beams > 1:
            self.beams = Beams(self.tokens[rows], self.state, self._random)
        else:
            self.tokens = self.tokens[rows]
        return scores[rows]

    def _extend_beams(self, beams: Beams, scores: Array) -> None:
        if (parents := beams.extend(scores)) is None:
            self.tokens, self.is_done = beams.best(), True
            return
        self.stepper.reorder(parents)
        self.unread = beams.tokens[:, -1:]

    def _extend_rows(self, scores: Array) -> None:
        state = self.state
        ruled = by_the_rules(scores, self.tokens, state)
        if state.constrain:
            state.constrain(ruled, self.tokens[:, state.start :], self._has_ended)
        chosen = draw(narrowed(ruled, state.options), self._random) if state.options.do_sample else ruled.argmax(-1)
        if self.watch:
            self.watch(scores, ruled, chosen)
        self.unread = np.where(self._has_ended, state.rules.pad, chosen)[:, None]
        self.tokens = np.concatenate([self.tokens, self.unread], 1)
        self._has_ended |= state.ends(self.tokens)
        self.is_done = bool(self._has_ended.all()) or self.tokens.shape[1] >= state.rules.max_length


def decode_greedily(step: Callable[[Array], Array], rows: int, rules: Decoding) -> Array:
    """Greedy decoding of a source. `step` takes one token a row, `[rows, 1]`, and gives the next one's scores."""
    stepper = _Stepping(step)
    prompt = follow_prompt(stepper, rows, rules)
    state = DecodingState(rules, GenerationOptions(), prompt.shape[1], np.zeros(rows, np.int64))
    return Generation(stepper, prompt, 1, state).finish()


class _Stepping:
    def __init__(self, step: Callable[[Array], Array]) -> None:
        self._step = step

    def advance(self, tokens: Array, kept: int = 1) -> Array:
        return self._step(np.ascontiguousarray(tokens))[:, None]

    def reorder(self, rows: Array) -> None:
        raise TypeError("greedy decoding keeps its rows")


def follow_prompt(stepper: Stepper, rows: int, rules: Decoding) -> Array:
    """The tokens of the rules' own prompt. The stepper has then seen all but the last."""
    tokens = np.full((rows, 1), rules.prompt[0][0], np.int64)
    for place in rules.prompt[1 : rules.max_length]:
        scores, allowed = stepper.advance(tokens[:, -1:])[:, 0], np.array(place, np.int64)
        tokens = np.column_stack([tokens, allowed[scores[:, allowed].argmax(-1)]])
    return tokens
