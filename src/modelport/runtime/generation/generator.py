"""Generate with a model's entries, whoever runs them: a loaded bundle, or a candidate that is being verified."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
from pydantic import TypeAdapter, ValidationError

from modelport.runtime.core.errors import ContextError, InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.state import Pairs
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.runner import ReusableRun, StartKvCache
from modelport.runtime.generation.continuous import Continuation, try_invariance
from modelport.runtime.generation.images import PromptImages
from modelport.runtime.generation.loop import Generation, follow_prompt
from modelport.runtime.generation.options import GenerationOptions, read_options, rules_for
from modelport.runtime.generation.prompt_cache import PromptCache
from modelport.runtime.generation.rules import (
    GENERATION_CONFIG,
    IDS,
    IMAGE_INPUTS,
    MASK,
    RULES,
    Decoding,
    GenerationConfig,
)
from modelport.runtime.generation.scores import DecodingState
from modelport.runtime.generation.steppers import Cached, CarriedKvCache, Decoded, EntryCall, Recomputed, Stepper

StopTest: TypeAlias = Callable[[Sequence[int]], bool]

_CONFIG_KEYS = TypeAdapter(GenerationConfig)
_IMAGES = "images"  # Among the inputs, those of a prompt that has been through `with_images`.
_SCORE_COPIES = 8  # Of a row's scores, while a token is chosen.


@dataclass(frozen=True)
class DecoderEntry:
    """The entry that gives the scores. `start_kv_cache` is its runtime's, if that keeps one; `pairs` are its state."""

    call: EntryCall
    signature: Signature
    start_kv_cache: StartKvCache | None = None
    pairs: Pairs = field(default_factory=dict)
    initial: Tensors = field(default_factory=dict)


class Encoded(Tensors):
    """The decoder's inputs that never change. Given in place of the encoder's inputs, they spare another run of it."""


def read_rules(constants: Mapping[str, Any]) -> tuple[Decoding, GenerationConfig]:
    try:
        return Decoding(**constants[RULES]), _CONFIG_KEYS.validate_python(constants.get(GENERATION_CONFIG, {}))
    except (TypeError, ValidationError):
        raise InputError("The bundle's rules for decoding are damaged. Copy it again, or build it again.") from None


class TokenGenerator:
    """Generates tokens with a model's decoder. A language model has no `encoder`, but may have an `image_encoder`.

    It keeps up to `prompt_cache_bytes` of recent answers' KV caches, if that changes no score, or if the model
    `is_exact`: its scores then move no more than they do in the source, between one way of reading a text and another.
    """

    def __init__(
        self,
        constants: Mapping[str, Any],
        decoder: DecoderEntry,
        encoder: EntryCall | None = None,
        prompt_cache_bytes: int = 0,
        is_exact: bool = False,
        image_encoder: EntryCall | None = None,
    ) -> None:
        self.rules, self.config = read_rules(constants)
        self._is_exact, self._image_encoder = is_exact, image_encoder
        self._decoder, self._encoder, self._prompt_cache_bytes = decoder, encoder, prompt_cache_bytes

    @functools.cached_property
    def is_invariant(self) -> bool:
        """Whether a text's scores are the same in any company, and however it is read."""
        has_kv_cache = self.continues_prompt and self._decoder.start_kv_cache is not None
        return has_kv_cache and try_invariance(self._unpadded, self.config)

    @property
    def can_read_again(self) -> bool:
        """Whether a text goes on the same way if its KV cache is dropped, and made again."""
        return self.is_invariant and not (self.config.rope_switches or self.config.cache_resets)

    @functools.cached_property
    def _prompt_cache(self) -> PromptCache:
        return PromptCache(self._prompt_cache_bytes if self.is_invariant or self._is_exact else 0)

    @property
    def continues_prompt(self) -> bool:
        return self._encoder is None

    def options(self, given: Mapping[str, Any], is_answer: bool = False) -> GenerationOptions:
        return read_options(given, self.config, is_answer)

    def begin(
        self,
        inputs: Mapping[str, Any],
        options: GenerationOptions,
        is_answer: bool = False,
        is_finished: StopTest | None = None,
        decoder_prompt: Sequence[int] = (),
    ) -> Generation:
        """Start a generation. A `decoder_prompt` settles what the rules leave to the model, such as the language."""
        rules, config = self._with_first_token(options.forced_bos_token_id)
        if self._encoder is None:
            prompt, mask = self._checked_prompt(inputs)
            rules = rules_for(rules, config, options, prompt.shape[1], is_answer)
            inputs = self.with_images({**inputs, IDS: prompt, MASK: mask})
            stepper, unseen, padding = self.stepper(inputs), prompt.shape[1], mask.argmax(1)
        else:
            rules = rules_for(rules, config, options, None, is_answer)
            if decoder_prompt:
                rules = dataclasses.replace(rules, prompt=[[token] for token in decoder_prompt])
            stepper, rows = self._start_decoder(inputs)
            prompt, unseen, padding = follow_prompt(stepper, rows, rules), 1, np.zeros(rows, np.int64)
        times = config.speech if options.return_timestamps else None
        state = DecodingState(rules, options, prompt.shape[1], padding, config.forced, times, is_finished)
        if is_answer and isinstance(stepper, Cached) and len(prompt) == 1 and mask.all():
            start = functools.partial(self._unpadded, inputs)
            return Continuation(start, prompt, state, self.is_invariant, self._prompt_cache)
        return Generation(stepper, prompt, unseen, state)

    def lengths(self, inputs: Mapping[str, Any], options: GenerationOptions) -> tuple[int, int]:
        """The most tokens that an answer can have in all, and how many of them are new. It checks the prompt."""
        given = self._checked_prompt(inputs)[0].shape[1] if self.continues_prompt else None
        longest = rules_for(*self._with_first_token(options.forced_bos_token_id), options, given, True).max_length
        return longest, longest - (given or 0)

    def _with_first_token(self, token: int | None) -> tuple[Decoding, GenerationConfig]:
        if token is None:
            return self.rules, self.config
        if self.continues_prompt or self.config.speech:
            raise InputError("Only an encoder-decoder model of text takes forced_bos_token_id. Leave it out.")
        rules = dataclasses.replace(self.rules, prompt=[self.rules.prompt[0], [token]])
        return rules, dataclasses.replace(self.config, forced=1)

    def count_bytes(self, rows: int, given: int, length: int) -> int:
        """About the most memory that a generation takes. Its input has `given` tokens, and it grows to `length`."""
        decoder, scores = self._decoder, 4 * (self.config.vocabulary or 1 << 16)
        choosing = rows * (_SCORE_COPIES * scores + 32 * length)
        if self._encoder is not None:  # The keys and values of the input are as wide as those of the new tokens.
            state = [spec for spec in decoder.signature.inputs if spec.name in decoder.pairs.values()]
            position = sum(4 * math.prod(size for size in spec.shape if isinstance(size, int)) for spec in state)
            return choosing + rows * position * (given + 2 * length)
        run = decoder.start_kv_cache({}, 1) if decoder.start_kv_cache else None
        if isinstance(run, ReusableRun):
            return choosing + run.count_bytes(rows, given, length)
        return choosing + (rows + 1) * scores * length

    def _unpadded(self, inputs: Mapping[str, Any] | None = None) -> Cached:
        stepper = self.stepper(inputs or dict.fromkeys((IDS, MASK), np.ones((1, 1), np.int64)))
        assert isinstance(stepper, Cached)
        return stepper

    def stepper(self, inputs: Mapping[str, Any]) -> Stepper:
        """A new stepper, before its prefill: it has read none of a language model's prompt."""
        decoder = self._decoder
        if self._encoder is not None:
            return self._start_decoder(inputs)[0]
        images = self.with_images(inputs).get(_IMAGES)
        if decoder.start_kv_cache is None:
            return Recomputed(decoder.call, decoder.signature, inputs[MASK], self.config, images)
        return Cached(functools.partial(decoder.start_kv_cache, {}), inputs[MASK], self.config, images)

    def with_images(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Inputs whose images are encoded at most once, however many generations they begin."""
        if self.config.images is None or _IMAGES in inputs:
            return dict(inputs)
        assert self._image_encoder is not None
        return {**inputs, _IMAGES: PromptImages(self._image_encoder, self.config.images, inputs[IDS], inputs)}

    def spliced(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of a vision-language model's `forward`, from those that its processor gives."""
        ids = _whole_numbers(IDS, inputs.get(IDS))
        spliced = self.with_images({**inputs, IDS: ids})[_IMAGES].inputs_at(np.arange(len(ids)), 0, ids.shape[1])
        others = {name: value for name, value in inputs.items() if name not in IMAGE_INPUTS}
        return {MASK: np.ones_like(ids), **others, IDS: ids, **spliced}

    def encode(self, inputs: Mapping[str, Any]) -> Encoded:
        assert self._encoder is not None
        if IDS in inputs:
            _check_ids(_whole_numbers(IDS, inputs[IDS]), self.config.input_vocabulary)
        decoder, known = self._decoder, {**inputs, **self._encoder(dict(inputs))}
        specs = [spec for spec in decoder.signature.inputs if spec.name in known]
        arrays = (_with_batch(np.asarray(known[spec.name], spec.dtype), len(spec.shape)) for spec in specs)
        return Encoded(zip((spec.name for spec in specs), arrays, strict=True))

    def carried_kv_cache(self, encoded: Encoded) -> CarriedKvCache:
        """A run of the decoder whose KV cache can be read, whatever its runtime."""
        decoder = self._decoder
        return CarriedKvCache(decoder.call, decoder.signature, decoder.pairs, decoder.initial, encoded)

    def _start_decoder(self, inputs: Mapping[str, Any]) -> tuple[Stepper, int]:
        encoded = inputs if isinstance(inputs, Encoded) else self.encode(inputs)
        rows, start = len(next(iter(encoded.values()))), self._decoder.start_kv_cache
        return Decoded(start(dict(encoded), rows) if start else self.carried_kv_cache(encoded)), rows

    def _checked_prompt(self, inputs: Mapping[str, Any]) -> tuple[Array, Array]:
        if IDS not in inputs:
            raise InputError(f'missing input "{IDS}". generate takes token ids; for text, use predict or chat.')
        ids = _whole_numbers(IDS, inputs[IDS])
        mask = np.ones_like(ids) if inputs.get(MASK) is None else _whole_numbers(MASK, inputs[MASK])
        context = self.config.context
        if mask.shape != ids.shape or not np.isin(mask, (0, 1)).all():
            raise InputError(f'"{MASK}" must hold zeros and ones, in the shape of "{IDS}", {list(ids.shape)}.')
        if not mask[:, -1].all():
            raise InputError('A prompt ends in padding. Pad on the left, with the tokenizer\'s padding_side="left".')
        _check_ids(ids, self.config.input_vocabulary or self.config.vocabulary)
        if context and ids.shape[1] >= context:
            raise ContextError(
                f"The prompt has {ids.shape[1]:,} tokens, and the model's context of {context:,} must also hold "
                "its answer. Shorten the prompt."
            )
        return ids, mask


def _check_ids(ids: Array, vocabulary: int | None) -> None:
    """Refuse ids outside the vocabulary. A runtime would count a negative id from the end of its table."""
    wrong = ids[(ids < 0) | (ids >= (vocabulary or np.inf))]
    if wrong.size:
        table = f"0 to {vocabulary - 1}" if vocabulary else "the vocabulary"
        raise InputError(f'"{IDS}" has a token outside {table}: {wrong[0]}. Use the model\'s own tokenizer.')


def _with_batch(array: Array, rank: int) -> Array:
    """Add the batch axis if need be: for one text, a tokenizer gives plain lists."""
    return array[None] if array.ndim == rank - 1 else array


def _whole_numbers(name: str, value: Any) -> Array:
    try:
        array = np.atleast_2d(value)
    except ValueError:
        raise InputError(f'The rows of "{name}" differ in length. Pad them on the left, and give "{MASK}".') from None
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biu":
        raise InputError(f'"{name}" is {array.dtype}{list(array.shape)}. Give whole numbers, as [rows, length].')
    return array.astype(np.int64)
