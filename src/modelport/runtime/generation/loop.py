"""The autoregressive decoding loop. It gives all tokens so far after each step, so a caller can stop at any."""

from collections import deque
from collections.abc import Callable, Iterator

import numpy as np

from modelport.runtime.core.errors import VerificationError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.beams import Beams
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.rules import Decoding
from modelport.runtime.generation.scores import DecodingState, by_the_rules, draw, narrowed
from modelport.runtime.generation.steppers import Stepper


def decode_greedily(step: Callable[[Array], Array], rows: int, rules: Decoding) -> Array:
    """Greedy decoding of a source. `step` takes one token a row, `[rows, 1]`, and gives the next one's scores."""
    stepper = _Stepping(step)
    prompt = follow_prompt(stepper, rows, rules)
    state = DecodingState(rules, GenerationOptions(), prompt.shape[1], np.zeros(rows, np.int64))
    return deque(generate_tokens(stepper, prompt, 1, state), 1)[0]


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


def generate_tokens(stepper: Stepper, prompt: Array, unseen: int, state: DecodingState) -> Iterator[Array]:
    """Prefill the prompt's last `unseen` tokens, then decode. Beams give the bare prompt until their end."""
    options, seed = state.options, state.options.seed
    random = np.random.default_rng(None if seed is None else seed % 2**64)
    if prompt.shape[1] >= state.rules.max_length:
        yield prompt
        return
    scores, tokens = _next_scores(stepper, prompt[:, -unseen:]), prompt
    copies = options.num_beams if options.num_beams > 1 else options.num_return_sequences
    if copies > 1:
        rows = np.arange(len(prompt)).repeat(copies)
        scores, tokens = scores[rows], prompt[rows]
        stepper.reorder(rows)
    if options.num_beams == 1:
        yield from _one_by_one(stepper, scores, tokens, state, random)
        return
    beams = Beams(tokens, state, random)
    while (parents := beams.extend(scores)) is not None:
        yield prompt
        stepper.reorder(parents)
        scores = _next_scores(stepper, beams.tokens[:, -1:])
    yield beams.best()


def _one_by_one(
    stepper: Stepper, scores: Array, tokens: Array, state: DecodingState, random: np.random.Generator
) -> Iterator[Array]:
    is_done = np.zeros(len(tokens), bool)
    while True:
        scores = by_the_rules(scores, tokens, state)
        chosen = draw(narrowed(scores, state.options), random) if state.options.do_sample else scores.argmax(-1)
        tokens = np.concatenate([tokens, np.where(is_done, state.rules.pad, chosen)[:, None]], 1)
        is_done |= state.ends(tokens)
        yield tokens
        if is_done.all() or tokens.shape[1] >= state.rules.max_length:
            return
        scores = _next_scores(stepper, tokens[:, -1:])


def _next_scores(stepper: Stepper, tokens: Array) -> Array:
    check_wanted()
    scores = stepper.advance(tokens)[:, 0]
    if np.isnan(scores.max()):
        raise VerificationError("The model's scores are NaN for this input. Check it, or load the exact artifact.")
    return scores
