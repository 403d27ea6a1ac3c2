"""A Hugging Face encoder-decoder model as two entries with a key-value cache, and the loop that joins them."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
from typing import Any

import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput

from modelport.core.errors import InputError, first_line
from modelport.core.model import Model
from modelport.core.tensors import Array
from modelport.tasks.decoding import CONSTANT, DECODER, ENCODER, Decoding, decode_greedily

Cache = tuple[dict[str, torch.Tensor], ...]  # A key and a value for each layer.

_DEFAULT_LENGTH = 256
_SAME = 1e-3
# Settings that change what transformers generates, with the value at which each does nothing.
_NOT_FOLLOWED = {
    "num_beams": 1,
    "do_sample": False,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "repetition_penalty": 1.0,
    "bad_words_ids": None,
    "return_timestamps": False,
}


def as_entries(model: Any) -> tuple[Model, list[str]]:
    """The model's parts, and warnings."""
    whole = Seq2Seq(model, _read_rules(model))
    settings = model.generation_config
    ignored = [name for name, idle in _NOT_FOLLOWED.items() if getattr(settings, name, None) not in (None, idle)]
    parts = Model(
        {ENCODER: whole.encode, DECODER: whole.decode},
        {CONSTANT: dataclasses.asdict(whole.rules)},
        state={DECODER: {"present": "past"}},
        whole=whole,
    )
    return parts, [f"generate() decodes greedily, without the model's own {', '.join(ignored)}."] * bool(ignored)


class Seq2Seq(torch.nn.Module):
    """The encoder ends in each layer's keys and values for cross-attention, so that no step computes them again."""

    def __init__(self, model: Any, rules: Decoding) -> None:
        super().__init__()
        self.model, self.rules = model, rules
        self.train(model.training)
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        self._is_compared = itertools.count().__next__  # False on the first run only.
        self._width = model.config.get_text_config(decoder=True).hidden_size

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
        if last and not self._is_compared():
            main = _given(input_ids, input_features, input_values, pixel_values)
            self._compare(main, attention_mask, tokens[:, :-1], last["logits"])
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
        return {"cross": _as_tensors(cache.cross_attention_cache)}

    def decode(
        self, tokens: torch.Tensor, cross: Cache, past: Cache | None = None, attention_mask: torch.Tensor | None = None
    ) -> dict[str, Any]:
        cache = EncoderDecoderCache(_as_cache(past or ()), _as_cache(cross))
        # With that cache filled, only the shape of the encoder's output is read.
        encoded = cross[0]["key"][:, 0, :, :1].expand(-1, -1, self._width)
        logits = self._step(tokens, encoded, cache, attention_mask)
        return {"logits": logits[:, -1], "present": _as_tensors(cache.self_attention_cache)}

    def _step(self, tokens: torch.Tensor, encoded: torch.Tensor, cache: Any, mask: torch.Tensor | None) -> Any:
        given = {self._cache_name: cache} | _masking(mask)
        outputs = BaseModelOutput(last_hidden_state=encoded)
        return self.model(encoder_outputs=outputs, decoder_input_ids=tokens, use_cache=True, **given).logits


def _given(*inputs: torch.Tensor | None) -> torch.Tensor:
    return next(each for each in inputs if each is not None)


def _masking(mask: torch.Tensor | None) -> dict[str, Any]:
    return {} if mask is None else {"attention_mask": mask}


def _as_tensors(cache: Any) -> Cache:
    return tuple({"key": layer.keys, "value": layer.values} for layer in cache.layers)


def _as_cache(tensors: Cache) -> Any:
    cache = DynamicCache()
    for index, pair in enumerate(tensors):
        cache.update(pair["key"][:, :, :0], pair["value"][:, :, :0], index)
        # Set, not appended: appending would copy them at every step.
        cache.layers[index].keys, cache.layers[index].values = pair["key"], pair["value"]
    return cache


def _read_rules(model: Any) -> Decoding:
    settings = getattr(model, "generation_config", None)

    def setting(name: str) -> Any:
        return getattr(settings, name, None)

    start = next((each for each in map(setting, ("decoder_start_token_id", "bos_token_id")) if each is not None), None)
    if start is None or setting("eos_token_id") is None:
        raise InputError("The encoder-decoder model generates no text. Pick the part to export, as in --entry encoder.")
    prompt = [[start]]
    if languages := setting("lang_to_id"):
        language = setting("language")
        if language and not (chosen := languages.get(language, languages.get(f"<|{language}|>"))):
            raise InputError(f'The generation config has the language "{language}". Write its code, such as "en".')
        prompt.append([chosen] if language else sorted(languages.values()))
    if tasks := setting("task_to_id"):
        prompt.append([tasks[setting("task") or "transcribe"]])
    prompt += [
        [token] for token in map(setting, ("no_timestamps_token_id", "forced_bos_token_id")) if token is not None
    ]
    stop = stop if isinstance(stop := setting("eos_token_id"), list) else [stop]
    # Unless the model states it, max_length is a default of 20 tokens, which would cut most answers short.
    length = setting("max_length") if (setting("max_length") or 0) > 20 else _DEFAULT_LENGTH
    config = model.config.get_text_config(decoder=True)
    places = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
    length = min(len(prompt) + setting("max_new_tokens") if setting("max_new_tokens") else length, places or 1 << 30)
    pad = stop[0] if setting("pad_token_id") is None else setting("pad_token_id")
    return Decoding(prompt, stop, pad, length, setting("suppress_tokens") or [], setting("begin_suppress_tokens") or [])
