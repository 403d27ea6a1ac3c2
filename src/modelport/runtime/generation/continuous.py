"""Continuous batching: each prompt is a generation of its own, and those that are decoding share the model's calls.

An answer must not depend on its company, nor on what the prompt cache holds. So both are used only as far as a trial on
this machine shows that they change no bit of the scores.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from modelport.runtime.core.errors import ModelportError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.runner import JoinableRun, ReusableRun
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.prompt_cache import PromptCache
from modelport.runtime.generation.rules import GenerationConfig
from modelport.runtime.generation.scores import DecodingState
from modelport.runtime.generation.steppers import Cached, advance_together

MOST_ROWS = 32  # Of one call. More would gain little, and slow each of them down.
_FIXED_CHUNK = 128  # Tokens of a prompt, for a model whose scores depend on how many it reads at a time.
_LONGEST_CHUNK = 256
_TRIAL_LENGTHS, _TRIAL_STEPS = (7, 38), 3
_LONGEST_TRIED = 1 << 16


class Continuation(Generation):
    """A language model's answer to one prompt. It reads that in chunks, from where the prompt cache leaves off.

    `cached_tokens` counts those that it did not have to read.
    """

    def __init__(
        self, start: Callable[[], Cached], prompt: Array, state: DecodingState, is_invariant: bool, cache: PromptCache
    ) -> None:
        self._start, self._cached, self._cache = start, start(), cache
        super().__init__(self._cached, prompt, prompt.shape[1], state)
        self.is_invariant, self.cached_tokens = is_invariant, 0
        self._side = self._cached.side_at(prompt.shape[1])

    @property
    def batch_key(self) -> Hashable | None:
        """Those with the same key may take their next step in one call. None has to take it alone."""
        stepper = self._cached
        if not (self.is_invariant and self.has_begun and self.unread.shape[1] == 1) or stepper.is_at_reset:
            return None
        assert isinstance(stepper.run, JoinableRun)
        return stepper.run.pool, stepper.side_at(stepper.seen + 1)

    def step(self) -> None:
        while not self.read(_LONGEST_CHUNK):
            check_wanted()

    def read(self, most: int) -> bool:
        """Read a chunk of about `most` unread tokens. After the last, choose the next token, and return True."""
        stepper = self._cached
        if not stepper.seen and (found := self._cache.find(stepper.cache_keys(self.unread[0, :-1]), self._side)):
            run, length = found
            stepper.resume(run, self.unread[:, :length])
            self.unread = self.unread[:, length:]
            self.cached_tokens = self.cached_tokens if self.has_begun else length
        count = stepper.first_chunk(self.unread.shape[1], most if self.is_invariant else _FIXED_CHUNK)
        if count < self.unread.shape[1]:
            stepper.advance(self.unread[:, :count], kept=0)
            self.unread = self.unread[:, count:]
            return False
        scores = stepper.advance(self.unread)[:, 0]
        if not self.has_begun:
            self._keep()
        self.choose(scores)
        return True

    def choose(self, scores: Array) -> None:
        super().choose(scores)
        if self.is_done:
            self.forget()

    def forget(self) -> None:
        """Give the KV cache up, to the prompt cache if that has room."""
        if self.state.options.rows == 1:
            self._keep()
        self.stepper = self._cached = self._start()
        self.unread = self.tokens

    def _keep(self) -> None:
        stepper = self._cached
        if isinstance(stepper.run, ReusableRun) and stepper.side_at(stepper.seen) == self._side:
            self._cache.keep(stepper.cache_keys(self.tokens[0, : stepper.seen]), self._side, stepper.run)


def step_together(generations: Sequence[Continuation]) -> list[Array]:
    """One call for generations with the same `batch_key`. Each has yet to `choose` from its scores."""
    return advance_together([each._cached for each in generations], [each.unread for each in generations])


def finish_together(generations: Iterable[Generation], most: int) -> list[Generation]:
    """Run them all to their ends, at `most` so many at a time. The next begins as soon as one has ended."""
    begun, running = list[Generation](), list[Generation]()
    for each in generations:
        begun.append(each)
        if not isinstance(each, Continuation) or not each.is_invariant:
            each.finish()
            continue
        while running and len(running) >= min(most, MOST_ROWS // each.state.options.rows):
            running = _step_all(running)
        running.append(each)
    while running:
        running = _step_all(running)
    return begun


def _step_all(generations: Sequence[Generation]) -> list[Generation]:
    """Returns those that go on."""
    groups: dict[Hashable, list[Continuation]] = {}
    for each in generations:
        check_wanted()
        if isinstance(each, Continuation) and not each.is_done and (key := each.batch_key):
            groups.setdefault(key, []).append(each)
        elif not each.is_done:
            each.step()
    for group in groups.values():
        for member, scores in zip(group, step_together(group), strict=True):
            member.choose(scores)
    return [each for each in generations if not each.is_done]


def try_invariance(start: Callable[[], Cached], config: GenerationConfig) -> bool:
    """Whether two texts get the very same scores read whole, a token at a time, and in each other's company."""
    if not isinstance(start().run, JoinableRun) or (config.context or np.inf) < max(_TRIAL_LENGTHS):
        return False
    random = np.random.default_rng(0)
    texts = [random.integers(config.vocabulary or 2, size=(1, length)) for length in _TRIAL_LENGTHS]
    steppers, found = [start() for _ in texts], []
    try:
        whole = [start().advance(text, _TRIAL_STEPS + 1) for text in texts]
        for stepper, text in zip(steppers, texts, strict=True):
            stepper.advance(text[:, : -_TRIAL_STEPS - 1], kept=0)
            found.append([stepper.advance(text[:, [place]])[:, 0] for place in range(-_TRIAL_STEPS - 1, -1)])
        # As if beside the longest text that there can be. A model may count positions by its KV cache.
        last = advance_together(steppers, [text[:, -1:] for text in texts], config.context or _LONGEST_TRIED)
    except ModelportError:
        return False
    return all(
        np.array_equal(wanted, np.stack([*steps, end], 1))
        for wanted, steps, end in zip(whole, found, last, strict=True)
    )
