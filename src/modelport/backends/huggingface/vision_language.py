"""A vision-language model as two entries: an image encoder, and a language model that takes features."""

import dataclasses
import math
from typing import Any

import numpy as np
import torch

from modelport.backends.huggingface.any_size_encoders import AnySizeEncoder, PatchEncoder
from modelport.backends.huggingface.image_encoders import ImageEncoder, ListedImageEncoder
from modelport.backends.huggingface.pruning import without_unused
from modelport.backends.huggingface.splicing import MropeLanguageModel, SplicedLanguageModel
from modelport.build.core.model import Model
from modelport.build.encoders.drawings import drawing
from modelport.build.encoders.processor import SENTENCES
from modelport.build.encoders.vision_language import VisionLanguageEncoder, is_image, is_text
from modelport.build.samples.read import Sample
from modelport.build.sources.source import EntrySamples
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.anyres import Grid
from modelport.runtime.generation.image_inputs import encoder_inputs, images_of
from modelport.runtime.generation.images import PromptImages
from modelport.runtime.generation.rules import (
    FORWARD,
    IDS,
    IMAGE_EMBEDS,
    IMAGE_ENCODER,
    IMAGE_GRID,
    IMAGE_SIZES,
    LOGITS,
    MASK,
    PIXELS,
    ROPE_AXES,
    ROPE_DELTAS,
    ImageTokens,
)
from modelport.runtime.tasks.processor import try_loading, why_not_loaded

_EXAMPLE_SIZE = 130, 517  # A wide image has few tiles, and padding where there is any.
_OTHER_SIZES = (31, 31), (421, 97)
_PROBED_SIZES = (90, 400), (330, 170), (200, 260)
_DOES_MORE = "it does more with an image than to put its features in the place of tokens"
_SAME = 1e-3  # This only picks the way to split. The gate holds each artifact to the model's own generate().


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
    encoder.tokens = tokens
    return Model({FORWARD: language, IMAGE_ENCODER: vision}), encoder, tokens


def _split(model: Any, encoder: VisionLanguageEncoder) -> tuple[SplicedLanguageModel, torch.nn.Module, ImageTokens]:
    """Raises unless the two entries give the scores of the model's own `forward` for an image."""
    inputs = encoder.prompt([drawing(0, *_EXAMPLE_SIZE)], "What is this?")
    vision, tokens = _image_encoder(model, inputs, encoder)
    pixels = torch.from_numpy(encoder_inputs(tokens, inputs)[0][None])
    vision.model = _lighter(vision, 1, pixels)
    _, features, width = vision(pixels)[IMAGE_EMBEDS].shape
    tokens = dataclasses.replace(tokens, features=1 if tokens.takes_any_size else features, width=width)
    if sum(image.tokens for image in images_of(tokens, inputs)) != (inputs[IDS] == tokens.token).sum():
        raise InputError(_DOES_MORE)
    language = (MropeLanguageModel if tokens.has_mrope else SplicedLanguageModel)(model, width)

    def encode(given: Tensors) -> Tensors:
        return {IMAGE_EMBEDS: vision(torch.from_numpy(given[PIXELS]))[IMAGE_EMBEDS].numpy()}

    images = PromptImages(encode, tokens, inputs[IDS], inputs).inputs_at(np.arange(1), 0, inputs[IDS].shape[1])
    spliced = [torch.from_numpy(each) for each in (inputs[IDS], inputs[MASK], *images.values())]
    language.model = _lighter(language, 2, *(each[:, :1] for each in spliced))
    own = model(**{name: torch.from_numpy(array) for name, array in inputs.items()}, use_cache=False).logits
    for name in (None, *(name for name in inputs if name.endswith("token_type_ids"))):
        language.token_types = name
        if (language(*spliced)[LOGITS] - own).norm() <= _SAME * own.norm():
            return language, vision, dataclasses.replace(tokens, is_bidirectional=name is not None)
    raise InputError(_DOES_MORE)


def entry_samples(encoder: VisionLanguageEncoder, tokens: ImageTokens) -> dict[str, EntrySamples]:
    """The made-up sentences have a few image tokens, with noise for their features and positions."""
    random, sentences = np.random.default_rng(0), []
    for sentence in SENTENCES:
        ids = np.insert(encoder.parts["text"](sentence)[IDS], 1, [tokens.token] * 2)[None]
        embeds = random.standard_normal((*ids.shape, tokens.width), np.float32) * (ids == tokens.token)[..., None]
        deltas = {ROPE_DELTAS: random.integers(-8, 8, (*ids.shape, ROPE_AXES))} if tokens.has_mrope else {}
        sentences.append(Sample("a built-in sentence", "arrays", {IDS: ids, IMAGE_EMBEDS: embeds, **deltas}))
    drawings = [Sample("a drawing", "image", drawing(seed, *size)) for seed, size in enumerate(_PROBED_SIZES)]
    return {FORWARD: EntrySamples(is_text, sentences), IMAGE_ENCODER: EntrySamples(is_image, drawings, len(drawings))}


def size_axes(tokens: ImageTokens) -> frozenset[tuple[str, int]]:
    """Those of the encoder's input that vary with an image's size, even if all samples have the same."""
    axes = {"tiles": (), "padded": (2, 3), "patches": (1, 2)}[tokens.layout]
    return frozenset((PIXELS, axis) for axis in axes)


def _image_encoder(model: Any, inputs: Tensors, encoder: VisionLanguageEncoder) -> tuple[Any, ImageTokens]:
    """By what the processor gives. The number and the width of its features are left open."""
    base, shape, token = model.base_model, inputs[PIXELS].shape, model.config.image_token_id
    if IMAGE_GRID in inputs:
        merge = math.isqrt(shape[0] // (inputs[IDS] == token).sum())
        tile = merge, merge, math.prod(shape[1:])
        tokens = ImageTokens(token, tile, 1, 0, layout="patches", has_mrope=hasattr(base, "get_rope_index"))
        return PatchEncoder(base, merge, shape[1:]), tokens
    others = (encoder.for_text([drawing(0, *size)], encoder.marker)[PIXELS] for size in _OTHER_SIZES)
    if len(shape) > 3 and all(each.shape[-3:] == shape[-3:] for each in others):
        vision, grids = _tile_encoder(base, inputs, encoder)
        most = getattr(model.config, "vision_aspect_ratio", "0").removeprefix("anyres_max_") if grids else 0
        return vision, ImageTokens(token, shape[-3:], 0, 0, grids, most_tiles=int(most))
    if len(shape) == 4 and IMAGE_SIZES in inputs:
        side = model.config.vision_config.patch_size * getattr(model.config, "spatial_merge_size", 1)
        return AnySizeEncoder(base), ImageTokens(token, (shape[1], side, side), 1, 0, layout="padded")
    raise InputError(f'its processor gives neither tiles of one size, nor "{IMAGE_GRID}", nor "{IMAGE_SIZES}"')


def _tile_encoder(base: Any, inputs: Tensors, encoder: VisionLanguageEncoder) -> tuple[ImageEncoder, tuple[Grid, ...]]:
    """With the grids of a model that packs its features."""
    pixels = torch.from_numpy(inputs[PIXELS])
    if pixels.ndim == 4:
        return ImageEncoder(base), ()
    if getattr(base, "image_newline", None) is None:
        return ListedImageEncoder(base, {PIXELS: torch.ones_like(pixels[:1, :1])}), ()
    high, wide = pixels.shape[-2:]
    grids = tuple((height // high, width // wide) for height, width in base.config.image_grid_pinpoints)
    smallest = torch.from_numpy(encoder.for_text([drawing(0, 1, 1)], encoder.marker)[PIXELS])
    return ListedImageEncoder(base, {PIXELS: torch.ones_like(smallest), IMAGE_SIZES: [[1, 1]]}), grids


def _lighter(entry: Any, depth: int, *inputs: torch.Tensor) -> Any:
    """The entry's model with only what it uses, unless its code also looks at the rest."""
    whole = entry.model
    try:
        entry.model = without_unused(whole, lambda: entry(*inputs), depth)
        entry(*inputs)
    except AttributeError:
        return whole
    return entry.model
