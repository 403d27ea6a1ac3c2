"""A vision-language model as two entries: an image encoder for one tile, and a language model that takes features."""

import dataclasses
from typing import Any

import numpy as np
import torch

from modelport.backends.huggingface.image_encoders import ImageEncoder, ListedImageEncoder
from modelport.backends.huggingface.pruning import without_unused
from modelport.build.core.model import Model
from modelport.build.encoders.drawings import drawing
from modelport.build.encoders.processor import SENTENCES
from modelport.build.encoders.vision_language import VisionLanguageEncoder, is_image, is_text
from modelport.build.samples.read import Sample
from modelport.build.sources.source import EntrySamples
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.images import PromptImages, tiles_of
from modelport.runtime.generation.rules import (
    FORWARD,
    IDS,
    IMAGE_EMBEDS,
    IMAGE_ENCODER,
    IMAGE_SIZES,
    LOGITS,
    MASK,
    PIXELS,
    ImageTokens,
)
from modelport.runtime.tasks.processor import try_loading, why_not_loaded

_EXAMPLE_SIZE = 130, 517  # A wide image has few tiles, and padding where there is any.
_OTHER_SIZES = (31, 31), (421, 97)
_PROBED_IMAGES = 3
_SAME = 1e-3  # This only picks the way to split. The gate holds each artifact to the model's own generate().


class SplicedLanguageModel(torch.nn.Module):
    """An image token whose `image_embeds` are all zeros keeps its own embedding, as one that is generated does.

    `token_types` names the model's input that tells images from text, if its attention has to be told.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.config, self.training = model, model.config, False
        self.token_types: str | None = None

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, image_embeds: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        spliced = self.splice(input_ids, attention_mask, image_embeds)
        return {LOGITS: self.model(**spliced, attention_mask=attention_mask, use_cache=False).logits}

    def splice(self, ids: torch.Tensor, mask: torch.Tensor, image_embeds: torch.Tensor) -> dict[str, torch.Tensor]:
        """What the model is given in place of these ids, which are the last positions of the mask."""
        is_image = (ids == self.config.image_token_id).unsqueeze(-1) & (image_embeds != 0).any(-1, keepdim=True)
        spliced = {"inputs_embeds": torch.where(is_image, image_embeds, self.model.get_input_embeddings()(ids))}
        if self.token_types:
            seen = torch.zeros_like(mask[:, ids.shape[1] :])
            spliced[self.token_types] = torch.cat([seen, is_image[..., 0].to(mask.dtype)], 1)
        return spliced


def takes_images(model: Any) -> bool:
    """Whether it is a language model whose prompts have tokens that stand for images."""
    has_features = hasattr(model.base_model, "get_image_features") and not model.config.is_encoder_decoder
    return has_features and getattr(model.config, "image_token_id", None) is not None


def as_entries(model: Any, location: str, limit: int | None) -> tuple[Model, VisionLanguageEncoder, ImageTokens]:
    """`location` has its processor, and `limit` counts its context. Raises InputError if it cannot be split."""
    processor, failure = try_loading("AutoProcessor", location)
    encoder = VisionLanguageEncoder(processor, max_tokens=limit, location=location)
    refusal = f"{type(model).__name__} cannot be exported with its images"
    if encoder.parts.keys() != {"text", "image"}:
        raise InputError(f"{refusal}. {why_not_loaded('processor', [failure] if failure else [])}")
    try:
        with torch.no_grad():
            language, vision, tokens = _split(model, encoder)
    except Exception as error:  # The model's own code may raise anything for a call that it was not written for.
        raise InputError(f"{refusal}: {first_line(error, 300).rstrip('.')}.") from error
    return Model({FORWARD: language, IMAGE_ENCODER: vision}), encoder, tokens


def _split(model: Any, encoder: VisionLanguageEncoder) -> tuple[SplicedLanguageModel, ImageEncoder, ImageTokens]:
    """Raises unless the two entries give the scores of the model's own `forward` for an image."""
    inputs = encoder.prompt([drawing(0, *_EXAMPLE_SIZE)], "What is this?")
    shapes = {encoder.tiles(drawing(0, *size)).shape[1:] for size in _OTHER_SIZES} if inputs[PIXELS].ndim > 3 else {}
    if shapes != {tile_shape := inputs[PIXELS].shape[-3:]}:
        raise InputError("its processor does not cut images into tiles of one size")
    language, (vision, grids) = SplicedLanguageModel(model), _image_encoder(model.base_model, inputs, encoder)
    tile = torch.from_numpy(tiles_of(inputs[PIXELS], tile_shape)[:1])
    vision.model = _lighter(vision, 1, tile)
    _, features, width = vision(tile)[IMAGE_EMBEDS].shape
    tokens = ImageTokens(model.config.image_token_id, tile_shape, features, width, grids)

    def encode(given: Tensors) -> Tensors:
        return {IMAGE_EMBEDS: vision(torch.from_numpy(given[PIXELS]))[IMAGE_EMBEDS].numpy()}

    embeds = PromptImages(encode, tokens, inputs[IDS], inputs).embeds(np.arange(1), 0, inputs[IDS].shape[1])
    spliced = [torch.from_numpy(each) for each in (inputs[IDS], inputs[MASK], embeds)]
    language.model = _lighter(language, 2, *(each[:, :1] for each in spliced))
    own = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}, use_cache=False).logits
    encoder.width = width
    for name in (None, *(name for name in inputs if name.endswith("token_type_ids"))):
        language.token_types = name
        if (language(*spliced)[LOGITS] - own).norm() <= _SAME * own.norm():
            return language, vision, dataclasses.replace(tokens, is_bidirectional=name is not None)
    raise InputError("it does more with an image than to put each tile's features in the place of tokens")


def entry_samples(encoder: VisionLanguageEncoder, tokens: ImageTokens) -> dict[str, EntrySamples]:
    """The made-up sentences have a few image tokens, with noise for features."""
    random, sentences = np.random.default_rng(0), []
    for sentence in SENTENCES:
        ids = np.insert(encoder.parts["text"](sentence)[IDS], 1, [tokens.token] * 2)[None]
        embeds = random.standard_normal((*ids.shape, tokens.width), np.float32) * (ids == tokens.token)[..., None]
        sentences.append(Sample("a built-in sentence", "arrays", {IDS: ids, IMAGE_EMBEDS: embeds}))
    drawings = [Sample("a drawing", "image", drawing(seed, 90, 400)) for seed in range(_PROBED_IMAGES)]
    return {FORWARD: EntrySamples(is_text, sentences), IMAGE_ENCODER: EntrySamples(is_image, drawings, _PROBED_IMAGES)}


def _image_encoder(
    base: Any, inputs: Tensors, encoder: VisionLanguageEncoder
) -> tuple[ImageEncoder, tuple[tuple[int, int], ...]]:
    """With the grids of a model that packs its features."""
    pixels = torch.from_numpy(inputs[PIXELS])
    if pixels.ndim == 4:
        return ImageEncoder(base), ()
    if getattr(base, "image_newline", None) is None:
        return ListedImageEncoder(base, {PIXELS: torch.ones_like(pixels[:1, :1])}), ()
    high, wide = pixels.shape[-2:]
    grids = tuple((height // high, width // wide) for height, width in base.config.image_grid_pinpoints)
    smallest = torch.from_numpy(encoder.tiles(drawing(0, 1, 1)))
    return ListedImageEncoder(base, {PIXELS: torch.ones_like(smallest)[None], IMAGE_SIZES: [[1, 1]]}), grids


def _lighter(entry: Any, depth: int, *inputs: torch.Tensor) -> Any:
    """The entry's model with only what it uses, unless its code also looks at the rest."""
    whole = entry.model
    try:
        entry.model = without_unused(whole, lambda: entry(*inputs), depth)
        entry(*inputs)
    except AttributeError:
        return whole
    return entry.model
