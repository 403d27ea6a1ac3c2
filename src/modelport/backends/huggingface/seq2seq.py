"""A Hugging Face encoder-decoder model as two entries with a KV cache, and the loop that joins them."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, MoEModelOutput

from modelport.backends.huggingface.alignment import alignment_heads, keeping_queries
from modelport.backends.huggingface.generation import (
    check_generation,
    describe_differences,
    generation_constants,
    rules_of,
)
from modelport.build.core.model import Model
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.loop import decode_greedily
from modelport.runtime.generation.rules import DECODER, ENCODER, Decoding

Cache = tuple[dict[str, torch.Tensor], ...]  # A key and a value for each layer.

_SAME = 1e-3
_COMPARED_RUNS = 3


def as_entries(model: Any) -> tuple[Model, list[str]]:
    """The model's parts, and warnings."""
    whole = Seq2Seq(model, rules_of(model))
    entries = {ENCODER: whole.encode, DECODER: whole.decode}
    constants = generation_constants(model, whole.rules)
    parts = Model(entries, constants, state={DECODER: {"present": "past"}}, whole=whole)
    return parts, describe_differences(model, whole.rules)


class Seq2Seq(torch.nn.Module):
    """The encoder ends in each layer's keys and values for cross-attention, so that no step computes them again.

    If the model has alignment heads, the KV cache has one layer more, whose keys and values are those heads' queries.
    """

    def __init__(self, model: Any, rules: Decoding) -> None:
        super().__init__()
        self.model, self.rules = model, rules
        self.train(model.training)
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._encoded_as = MoEModelOutput if _routes_to_experts(model) else BaseModelOutput
        self._is_to_be_compared = _first_few()
        self._width = model.config.get_text_config(decoder=True).hidden_size
        self._alignment_heads = alignment_heads(model)

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        input_features: torch.Tensor | None = None,
        input_values: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        cross = self.encode(input_ids, input_features, input_values, pixel_values, attention_mask)["cross"]
        last: dict[str, Any] = {}  # The outputs of the latest step.

        def step(tokens: Array) -> Array:
            last.update(self.decode(torch.from_numpy(tokens), cross, last.get("present"), attention_mask))
            scores: Array = last["logits"].numpy()
            return scores

        tokens = torch.from_numpy(decode_greedily(step, len(cross[0]["key"]), self.rules))
        main = _given(input_ids, input_features, input_values, pixel_values)
        if last and self._is_to_be_compared(main):
            self._compare(main, attention_mask, tokens[:, :-1], last["logits"])
            check_generation(self.model, self.rules, main, _masking(attention_mask), tokens)
        return {"tokens": tokens}

    def _compare(self, main: torch.Tensor, mask: torch.Tensor | None, tokens: torch.Tensor, got: torch.Tensor) -> None:
        """These entries are the reference for every artifact, so they are held to the model's own call, uncached."""
        expected = self.model(main, decoder_input_ids=tokens, use_cache=False, **_masking(mask)).logits[:, -1]
        if (got - expected).norm() > _SAME * expected.norm():
            raise self._unsplittable("gives other scores")

    def _unsplittable(self, problem: str) -> InputError:
        return InputError(
            f"{type(self.model).__name__} {problem} when it is split into an encoder and a decoder. "
            "Write those as a modelport.Model, or pick one part, as in --entry encoder."
        )

    def encode(
        self,
        input_ids: torch.Tensor | None = None,
        input_features: torch.Tensor | None = None,
        input_values: torch.Tensor | None = None,
        pixel_values: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
    ) -> dict[str, Cache]:
        main = _given(input_ids, input_features, input_values, pixel_values)
        encoded = self.model.get_encoder()(main, **_masking(attention_mask))[0]
        # One step fills the cache. Exporters drop the rest of that step, on which no output depends.
        start = torch.full_like(encoded[:, :1, 0], self.rules.prompt[0][0], dtype=torch.int64)
        cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
        try:
            self._step(start, encoded, cache, attention_mask)
        except (AttributeError, TypeError) as error:  # Its decoder wants more of the encoder than its last states.
            raise self._unsplittable(f"fails ({first_line(error, 120)})") from error
        return {"cross": as_tensors(cache.cross_attention_cache)}

    def decode(
        self, tokens: torch.Tensor, cross: Cache, past: Cache | None = None, attention_mask: torch.Tensor | None = None
    ) -> dict[str, Any]:
        cache = EncoderDecoderCache(
            as_cache((past or ())[: len(cross) if self._alignment_heads else None]), as_cache(cross)
        )
        # With that cache filled, only the shape of the encoder's output is read.
        encoded = cross[0]["key"][:, 0, :, :1].expand(-1, -1, self._width)
        with keeping_queries(self.model, self._alignment_heads) as queries:
            logits = self._step(tokens, encoded, cache, attention_mask)
        present = as_tensors(cache.self_attention_cache)
        if queries:
            new = torch.stack(queries, 1)
            present += ({name: torch.cat([past[-1][name], new], 2) if past else new for name in ("key", "value")},)
        return {"logits": logits[:, -1], "present": present}

    def _step(self, tokens: torch.Tensor, encoded: torch.Tensor, cache: Any, mask: torch.Tensor | None) -> Any:
        given = {self._cache_name: cache} | _masking(mask)
        outputs = self._encoded_as(last_hidden_state=encoded)
        return self.model(encoder_outputs=outputs, decoder_input_ids=tokens, use_cache=True, **given).logits


def _routes_to_experts(model: Any) -> bool:
    """Such a model reads its encoder's router scores, if only to pass them on."""
    return "MoE" in str(inspect.signature(model.forward).return_annotation)


def _first_few() -> Callable[[torch.Tensor], bool]:
    """True once for each of the first few inputs. Copies of the module share the function, and so its memory."""
    seen: set[int] = set()

    def is_new(main: torch.Tensor) -> bool:
        if len(seen) >= _COMPARED_RUNS or (key := zlib.crc32(main.contiguous().numpy().tobytes())) in seen:
            return False
        seen.add(key)
        return True

    return is_new


def _given(*inputs: torch.Tensor | None) -> torch.Tensor:
    return next(each for each in inputs if each is not None)


def _masking(mask: torch.Tensor | None) -> dict[str, Any]:
    return {} if mask is None else {"attention_mask": mask}


def as_tensors(cache: Any) -> Cache:
    return tuple({"key": layer.keys, "value": layer.values} for layer in cache.layers)


def as_cache(tensors: Cache) -> Any:
    cache = DynamicCache()
    for index, pair in enumerate(tensors):
        cache.update(pair["key"][:, :, :0], pair["value"][:, :, :0], index)
        # Set, not appended: appending would copy them at every step.
        cache.layers[index].keys, cache.layers[index].values = pair["key"], pair["value"]
    return cache
