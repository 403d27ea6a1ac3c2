"""Turn images and text into the inputs of a vision-language model, and of each of its two entries."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelport.build.encoders.processor import ProcessorEncoder
from modelport.build.samples.read import Sample
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors, as_array
from modelport.runtime.generation.image_inputs import encoder_inputs
from modelport.runtime.generation.rules import IDS, IMAGE_EMBEDS, MASK, PIXELS, ROPE_AXES, ROPE_DELTAS, ImageTokens
from modelport.runtime.tasks.image_chat import user_turn
from modelport.runtime.tasks.images import as_image
from modelport.runtime.tasks.processor import try_loading
from modelport.runtime.tasks.record import Medium

_TUNED_SIDE = 448


def is_image(sample: Sample) -> bool:
    """Also one of Pillow's that a Python caller gave."""
    return sample.kind == "image" or hasattr(sample.data, "getpixel")


def is_text(sample: Sample) -> bool:
    return not is_image(sample)


class TextOnlyEncoder(ProcessorEncoder):
    """For the language model alone. Its `problem` says why it takes no images."""

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        return self.dummy_samples() if is_image(sample) else super().encode(sample, parameters, declared)

    def dummy_samples(self) -> list[Sample]:
        raise InputError(f"{self.problem} To export its language model alone, give texts as --samples.")


def text_only(location: str, limit: int | None, problem: str) -> TextOnlyEncoder | None:
    """None for a model that was saved without its tokenizer."""
    tokenizer, _ = try_loading("AutoTokenizer", location)
    return TextOnlyEncoder(tokenizer, max_tokens=limit, problem=problem, location=location) if tokenizer else None


class VisionLanguageEncoder(ProcessorEncoder):
    """`tokens` is set once the model has been split. `input_names` are all that the processor has given so far."""

    tokens: ImageTokens
    input_names: frozenset[str] = frozenset()

    @property
    def medium(self) -> Medium:
        return "text"

    @property
    def marker(self) -> str:
        """What stands for an image in a text, until the processor expands it."""
        return str(getattr(self._processor, "image_placeholder_token", None) or self._processor.image_token)

    @property
    def has_chat_template(self) -> bool:
        return bool(self._processor.chat_template)

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        if PIXELS in parameters and is_image(sample):
            return {PIXELS: self.tiles(self.shrunk(as_image(sample.data)))[-1][None]}
        if PIXELS in parameters:
            return sample.data
        given = super().encode(sample, parameters, declared)
        if not isinstance(given, Mapping) or IDS not in given:
            raise InputError(f'{sample.name} has no "{IDS}". Give images, texts, or the tokenizer\'s outputs.')
        ids = as_array(given[IDS])
        plain = {IDS: ids, MASK: np.ones_like(ids), IMAGE_EMBEDS: np.zeros((*ids.shape, self.tokens.width), np.float32)}
        if self.tokens.has_mrope:
            plain[ROPE_DELTAS] = np.zeros((*ids.shape, ROPE_AXES), np.int64)
        return plain | {name: given[name] for name in plain if name in given and name != IDS}

    def shrunk(self, image: Any) -> Any:
        """For probing and tuning, which call the encoder many times. A tile is small enough as it is."""
        if self.tokens.takes_any_size:
            (image := image.copy()).thumbnail((_TUNED_SIDE, _TUNED_SIDE))
        return image

    def tiles(self, image: Any) -> list[Array]:
        """The image encoder's inputs for it."""
        return encoder_inputs(self.tokens, self.for_text([image], self.marker))

    def prompt(self, images: Sequence[Any], question: str) -> Tensors:
        if self.has_chat_template:
            return self.for_chat(user_turn(images, question))
        return self.for_text(images, f"{self.marker * len(images)} {question}")

    def for_chat(self, messages: Sequence[Any]) -> Tensors:
        options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
        return self._as_arrays(self._processor.apply_chat_template(messages, **options))

    def for_text(self, images: Sequence[Any], text: str, **options: Any) -> Tensors:
        return self._as_arrays(self._processor(images=list(images), text=[text], return_tensors="pt", **options))

    def _as_arrays(self, encoded: Mapping[str, Any]) -> Tensors:
        self.input_names |= set(encoded)
        return {name: as_array(value) for name, value in encoded.items()}
