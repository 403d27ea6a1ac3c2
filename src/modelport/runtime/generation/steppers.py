"""The ways to get a model's scores for the next token, and to remember the tokens before it."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.state import Pairs, fit_state, next_state
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import JoinableRun, KvCacheRun
from modelport.runtime.generation.images import PromptImages
from modelport.runtime.generation.rules import IDS, LOGITS, MASK, POSITIONS, SPLICED_INPUTS, TOKENS, GenerationConfig

EntryCall: TypeAlias = Callable[[Tensors], Tensors]

_MOST_AT_ONCE = 512  # Tokens of a prompt. Its mask grows with their square.


class Stepper(Protocol):
    def advance(self, tokens: Array, kept: int = 1) -> Array:
        """Takes the next `[rows, count]` tokens, and gives the scores that follow each of the last `kept`."""

    def reorder(self, rows: Array) -> None:
        """Each row becomes a copy of the one at that index. If their number stays, so must the input of each."""


class Cached:
    """A language model whose runtime keeps the KV cache. `start` makes one for so many rows; `mask` is the prompt's."""

    def __init__(
        self, start: Callable[[int], KvCacheRun], mask: Array, config: GenerationConfig, images: PromptImages | None
    ) -> None:
        self._start, self._mask, self._config = start, mask, config
        self._images, self._prompts = images, np.arange(len(mask))  # The prompt that each row goes on from.
        self.run, self.seen = start(len(mask)), 0
        self._tokens = np.empty((len(mask), 0), np.int64)  # Kept only if they may have to be read again.

    def advance(self, tokens: Array, kept: int = 1) -> Array:
        end, scores = self.seen + tokens.shape[1], []
        if any(0 < self.seen <= length < end for length in self._config.cache_resets):
            tokens = np.concatenate([self._tokens, tokens], 1)
            self.run, self.seen, self._tokens = self._start(len(tokens)), 0, tokens[:, :0]
        while True:
            count = self.first_chunk(tokens.shape[1], _MOST_AT_ONCE)
            chunk, tokens = tokens[:, :count], tokens[:, count:]
            wanted = max(0, min(count, kept - tokens.shape[1]))
            scores.append(self.run(self.take(chunk), count, max(wanted, 1))[:, :wanted])
            if not tokens.size:
                return scores[0] if len(scores) == 1 else np.concatenate(scores, 1)
            check_wanted()

    def take(self, tokens: Array) -> Tensors:
        """Count these tokens as seen, and give the inputs of the call that reads them."""
        self._count_as_seen(tokens)
        mask, count = self._mask[:, : self.seen], tokens.shape[1]
        inputs = {IDS: tokens, MASK: mask, POSITIONS: (mask.cumsum(1)[:, -count:] - 1) * mask[:, -count:]}
        if self._images:
            inputs |= self._images.inputs_at(self._prompts, self.seen - count, self.seen)
        return inputs

    def _count_as_seen(self, tokens: Array) -> None:
        self.seen += tokens.shape[1]
        self._mask = _with_ones(self._mask, self.seen)
        if self._config.cache_resets:
            self._tokens = np.concatenate([self._tokens, tokens], 1)

    def resume(self, run: KvCacheRun, tokens: Array) -> None:
        """Go on from a run that has read these first tokens."""
        self.run = run
        self._count_as_seen(tokens)

    def cache_keys(self, tokens: Array) -> Array:
        """What the prompt cache knows these first tokens of the first row by."""
        return self._images.cache_keys(tokens) if self._images else tokens

    def side_at(self, length: int) -> int:
        """How many rotary switches a text of this length has passed."""
        return sum(switch < length for switch in self._config.rope_switches)

    @property
    def is_at_reset(self) -> bool:
        return self.seen in self._config.cache_resets

    def first_chunk(self, count: int, most: int) -> int:
        """How many of the next `count` tokens to read at once."""
        if count <= most:
            return count
        end = self.seen + max(most, self._up_to_last_switch(self.seen + count))
        return min(count, (self._images.next_break(end) if self._images else end) - self.seen)

    def _up_to_last_switch(self, end: int) -> int:
        """The new tokens that a prefill's first chunk needs, so that all have the RoPE frequencies of the whole."""
        if not self._config.rope_switches:
            return 0
        lengths = _with_ones(self._mask, end)[:, :end].cumsum(1).max(0)
        passed = [length for length in self._config.rope_switches if length < lengths[-1]]
        return int(np.argmax(lengths > max(passed))) + 1 - self.seen if passed else 0

    def reorder(self, rows: Array) -> None:
        self._mask, self._tokens, self._prompts = self._mask[rows], self._tokens[rows], self._prompts[rows]
        self.run.reorder(rows)


def advance_together(steppers: Sequence[Cached], tokens: Sequence[Array], width: int = 0) -> list[Array]:
    """One more token for each row of each stepper, in one call. Only the masks are padded, to at least `width`."""
    runs = [each.run for each in steppers if isinstance(each.run, JoinableRun)]
    taken = [stepper.take(own) for stepper, own in zip(steppers, tokens, strict=True)]
    inputs = {name: np.concatenate([each[name] for each in taken]) for name in taken[0] if name != MASK}
    inputs[MASK] = np.zeros((len(inputs[IDS]), max(width, *(each.seen for each in steppers))), np.int64)
    starts = np.cumsum([len(each) for each in tokens[:-1]], dtype=np.int64)
    for mask, each in zip(np.split(inputs[MASK], starts), taken, strict=True):
        mask[:, -each[MASK].shape[1] :] = each[MASK]
    return np.split(runs[0].call_together(runs, inputs, 1, 1)[:, 0], starts)


class Recomputed:
    """A language model with no KV cache, which reads the whole text again for each token, a row at a time."""

    def __init__(
        self, call: EntryCall, signature: Signature, mask: Array, config: GenerationConfig, images: PromptImages | None
    ) -> None:
        self._forward, self._signature, self._mask = call, signature, mask
        self._images, self._prompts = images, np.arange(len(mask))
        self._stale_past = set(config.rope_switches) - set(config.cache_resets)
        self._tokens = np.empty((len(mask), 0), np.int64)

    def advance(self, tokens: Array, kept: int = 1) -> Array:
        seen = self._tokens.shape[1]
        if crossed := [length for length in self._stale_past if 0 < seen <= length < seen + tokens.shape[1]]:
            raise InputError(
                f"The text grows past {min(crossed):,} tokens, where the model's answers depend on its KV cache, and "
                "this artifact has none. Lower max_new_tokens, or build the bundle with --to onnx."
            )
        self._tokens = np.concatenate([self._tokens, tokens], 1)
        self._mask = _with_ones(self._mask, self._tokens.shape[1])
        return np.stack([self._scores(row)[0, -kept:] for row in range(len(self._tokens))])

    def _scores(self, row: int) -> Array:
        length = self._tokens.shape[1]
        is_real = self._mask[row, :length] > 0
        spliced = self._images.inputs_at(self._prompts[[row]], 0, length) if self._images else {}
        spliced = {name: array[:, is_real] for name, array in spliced.items()}
        return self._forward(forward_inputs(self._tokens[row, is_real][None], self._signature, spliced))[LOGITS]

    def reorder(self, rows: Array) -> None:
        self._tokens, self._mask, self._prompts = self._tokens[rows], self._mask[rows], self._prompts[rows]


def forward_inputs(ids: Array, signature: Signature, spliced: Tensors | None = None) -> Tensors:
    """The inputs of `forward` for texts without padding. `spliced` are those for their images."""
    known = {IDS: ids, MASK: np.ones_like(ids), POSITIONS: np.indices(ids.shape)[1]}
    for spec in (spec for spec in signature.inputs if spec.name in SPLICED_INPUTS):
        known[spec.name] = spliced[spec.name] if spliced else np.zeros((*ids.shape, int(spec.shape[-1])))
    return {spec.name: known[spec.name].astype(spec.dtype) for spec in signature.inputs}


def _with_ones(mask: Array, length: int) -> Array:
    missing = length - mask.shape[1]
    return np.concatenate([mask, np.ones((len(mask), missing + 64), mask.dtype)], 1) if missing > 0 else mask


class Decoded:
    """The decoder of an encoder-decoder model, which takes one token at a time."""

    def __init__(self, run: KvCacheRun) -> None:
        self.run = run
        self.reorder = run.reorder

    def advance(self, tokens: Array, kept: int = 1) -> Array:
        scores = [self.run({TOKENS: np.ascontiguousarray(column[:, None])}, 1, 1) for column in tokens.T]
        return np.stack(scores[-kept:], 1)


class CarriedKvCache:
    """For a runtime that keeps no KV cache: the entry's state goes out with each call, and comes back with the next."""

    def __init__(self, entry: EntryCall, signature: Signature, pairs: Pairs, initial: Tensors, fixed: Tensors) -> None:
        self._entry, self._pairs, self._fixed = entry, pairs, fixed
        self._state = fit_state(initial, signature, fixed)

    def __call__(self, inputs: Tensors, count: int, kept: int) -> Array:
        outputs = self._entry(self._fixed | self._state | inputs)
        self._state = next_state(self._pairs, outputs)
        return outputs[LOGITS]

    def read(self, name: str) -> Array:
        return self._state[name]

    def reorder(self, rows: Array) -> None:
        if any(len(array) != len(rows) for array in self._fixed.values()):
            self._fixed = {name: array[rows] for name, array in self._fixed.items()}
        self._state = {name: array[rows] for name, array in self._state.items()}
