"""A Hugging Face model's own `generate` and `forward`, which its artifacts' generations are held to."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import transformers

from modelport.backends.huggingface.generation import plain_search
from modelport.backends.huggingface.splicing import SplicedLanguageModel
from modelport.backends.huggingface.vision_language import takes_images
from modelport.backends.torch.source.call import reference_mode
from modelport.build.sources.lengths import switch_lengths
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.rules import IDS, IMAGE_EMBEDS, MASK, POSITIONS

_LIKELIEST = 50
_REQUESTS = (
    "Explain how a bicycle's gears work.",
    "Write a short story about a lighthouse keeper.",
    "What should I cook tonight? I have eggs, rice and onions.",
    "Write a Python function that merges two sorted lists.",
    "Summarise the causes of the French Revolution.",
    "A train covers 180 km in 2.5 hours. What is its speed? Show each step.",
    "Write an email that asks my landlord to mend the heating.",
    "Why is the sky blue?",
    "Give me a plan for three days in Lisbon.",
    "Compare renting a flat with buying one.",
    "Translate into French and German: The museum opens at nine.",
    "Review a film that you found disappointing.",
)
_BEGINNINGS = (
    "The city council voted on Tuesday to",
    "Once the storm had passed, she opened the door and",
    "In cell biology, a membrane is",
    "import json\n\ndef load_settings(path):",
    "The film is neither funny nor",
    "Shares fell by 4.2% after the company",
    "i tried restarting it twice but",
    "The Roman army was organised into",
    "Ingredients:\n- 200 g flour",
    "Theorem 2. Every bounded sequence",
    "The home side scored twice in the second half, and",
    '"Where were you last night?" he asked.',
    "Patients who took the drug for six weeks",
    "This agreement is made between",
    "Am Abend fuhren wir mit dem Zug nach",
    "How to prune an apple tree\n\n",
    "The album, released in 1974,",
    "Dear colleagues,",
    "Most people think that happiness",
    "A database index speeds up",
)


class PretrainedGenerator:
    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model, self._tokenizer = model, tokenizer
        self.switch_lengths = switch_lengths(model.config.get_text_config(decoder=True))

    def generate(
        self,
        inputs: Tensors,
        count: int,
        is_full: bool = False,
        seed: int | None = None,
        on_token: Callable[[], None] | None = None,
        with_times: bool = False,
    ) -> Array:
        options = plain_search(self.model) | {"max_new_tokens": count, "use_cache": True}
        options |= {"min_new_tokens": count} if is_full else {}
        if on_token or seed is not None:
            options["logits_processor"] = transformers.LogitsProcessorList([_AtEachToken(on_token, seed)])
        options |= {"return_timestamps": True} if with_times else {}
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with torch.no_grad():
            tokens: Array = self.model.generate(**tensors, **options, return_dict_in_generate=True).sequences.numpy()
        return tokens

    def generate_with_scores(self, inputs: Tensors, count: int) -> tuple[Array, Array]:
        options = plain_search(self.model) | {"max_new_tokens": count, "min_new_tokens": count, "use_cache": True}
        tensors = {name: torch.from_numpy(array) for name, array in inputs.items()}
        with torch.no_grad():
            found = self.model.generate(**tensors, **options, output_logits=True, return_dict_in_generate=True)
        return found.sequences.numpy(), torch.stack(found.logits, 1).numpy()

    def continue_spliced(self, ids: Array, image_embeds: Array, count: int) -> Array:
        options = plain_search(self.model) | {"max_new_tokens": count, "min_new_tokens": count, "use_cache": True}
        given, mask = torch.from_numpy(ids), torch.ones(ids.shape, dtype=torch.int64)
        language = SplicedLanguageModel(self.model, image_embeds.shape[-1])
        with torch.no_grad(), language.splicing(given, mask, {IMAGE_EMBEDS: torch.from_numpy(image_embeds)}) as spliced:
            new = self.model.generate(**spliced, attention_mask=mask, **options)
        return np.concatenate([ids, new.numpy()], 1)

    def transcribe(self, features: Array) -> list[tuple[int, Array]]:
        seeks: list[int] = []
        options = plain_search(self.model) | {"force_unique_generate_call": False, "return_timestamps": True}
        with torch.no_grad():
            found = self.model.generate(
                torch.from_numpy(features),
                **options,
                use_cache=True,
                return_segments=True,
                return_dict_in_generate=False,
                monitor_progress=lambda progress: seeks.append(int(progress[0, 0])),
            )
        # The segments of one window share its result.
        results = {id(segment["result"]): segment["result"] for segment in found["segments"][0]}
        return [(seek, tokens.numpy()[None]) for seek, tokens in zip(seeks, results.values(), strict=True)]

    def scores(self, inputs: Tensors, tokens: Array, kept: int) -> Array:
        tensors, ids = {name: torch.from_numpy(array) for name, array in inputs.items()}, torch.from_numpy(tokens)
        taken = inspect.signature(self.model.forward).parameters
        if self.model.config.is_encoder_decoder:
            tensors["decoder_input_ids"] = ids
        else:
            mask = torch.ones_like(ids)
            mask[:, : inputs[MASK].shape[1]] = tensors[MASK][:, : ids.shape[1]]
            tensors = {IDS: ids, MASK: mask} | ({POSITIONS: (mask.cumsum(1) - 1) * mask} if POSITIONS in taken else {})
        last = {"logits_to_keep": kept} if "logits_to_keep" in taken else {}
        with reference_mode():
            return np.array(self.model(**tensors, **last, use_cache=False).logits[:, -kept:].numpy())

    def openings(self) -> list[list[int]]:
        if (tokenizer := self._tokenizer) is None:
            return []
        plain = [tokenizer(text)[IDS] for text in (*_BEGINNINGS, *_REQUESTS)]
        if not tokenizer.chat_template or takes_images(self.model):  # The template would be the processor's.
            return plain
        chats = ([{"role": "user", "content": text}] for text in _REQUESTS)
        asked = [tokenizer.apply_chat_template(each, add_generation_prompt=True, return_dict=True) for each in chats]
        return [*plain[: len(_BEGINNINGS)], *(each[IDS] for each in asked)]


class _AtEachToken(transformers.LogitsProcessor):  # type: ignore[misc, unused-ignore]
    """With a `seed`, the highest score becomes a draw among the likeliest. That is far quicker than `do_sample`."""

    def __init__(self, note: Callable[[], None] | None, seed: int | None) -> None:
        self._note, self._random = note, None if seed is None else np.random.default_rng(seed)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        if self._note:
            self._note()
        if self._random is None:
            return scores
        best = scores.topk(min(_LIKELIEST, scores.shape[1]))
        drawn = (best.values + torch.from_numpy(self._random.gumbel(size=best.values.shape))).argmax(1, keepdim=True)
        return scores.scatter(1, best.indices.gather(1, drawn), torch.inf)
