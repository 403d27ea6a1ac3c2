"""Preprocessing that may do what a Hugging Face processor does, going by its settings. Each is tried against it."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelport.build.encoders.processor import ProcessorEncoder
from modelport.runtime.core.tensors import Array
from modelport.runtime.tasks.record import AudioPreprocessing, ImagePreprocessing, TaskRecord, TextPreprocessing

_FILTERS = {"nearest": 0, "lanczos": 1, "bilinear": 2, "bicubic": 3}
_TORCH_FILTERS: dict[int | str, list[Any]] = {
    1: ["torch-lanczos", "torch-bicubic"],
    2: ["torch-bilinear"],
    3: ["torch-bicubic"],
}
# Pillow and torchvision round a resized pixel differently, by a level or two.
_MOST_LEVELS, _USUAL_LEVELS = 3.0, 0.3


def with_preprocessing(record: TaskRecord, encoder: ProcessorEncoder) -> Iterator[TaskRecord]:
    part = encoder.parts[record.medium]
    if record.medium == "text":
        rules, cuts_start = encoder.rules, part.truncation_side == "left"
        text = TextPreprocessing(
            encoder.token_limit, rules.prefix, rules.lower_case, part.pad_token_id or 0, cuts_start, rules.pads_to_limit
        )
        yield dataclasses.replace(record, text=text)
    elif record.medium == "image":
        proposals = exact_preprocessings(part) if record.name == "generate" else image_preprocessings(part)
        yield from (dataclasses.replace(record, picture=each) for each in proposals)
    else:
        audio = AudioPreprocessing(part.sampling_rate, bool(getattr(part, "do_normalize", False)))
        yield dataclasses.replace(record, sound=audio)
        if all(hasattr(part, name) for name in ("mel_filters", "n_fft", "hop_length", "n_samples")):
            audio = dataclasses.replace(audio, frame=part.n_fft, hop=part.hop_length, samples=part.n_samples)
            yield dataclasses.replace(record, sound=audio)


def exact_preprocessings(part: Any) -> Iterator[ImagePreprocessing]:
    """For a model that generates, where a level in a few pixels can change the text. torch's filters are the slower.

    An old torchvision has no Lanczos filter, and transformers then takes the bicubic one.
    """
    for each in image_preprocessings(part):
        filters = _TORCH_FILTERS.get(each.resample) if getattr(part, "backend", None) == "torchvision" else None
        yield from (dataclasses.replace(each, resample=name) for name in filters or [each.resample])


def image_preprocessings(part: Any) -> Iterator[ImagePreprocessing]:
    if config := getattr(part, "data_config", None):
        yield from _from_timm(config)
        return

    def setting(flag: str, name: str) -> Any:
        return getattr(part, name, None) if getattr(part, flag, None) else None

    size, crop = dict(setting("do_resize", "size") or {}), dict(setting("do_center_crop", "crop_size") or {})
    mean, std = setting("do_normalize", "image_mean"), setting("do_normalize", "image_std")
    plain = ImagePreprocessing(
        size=_both(size),
        short=size.get("shortest_edge"),
        long=size.get("longest_edge"),
        crop=_both(crop),
        resample=int(getattr(part, "resample", None) or 2),
        scale=float(setting("do_rescale", "rescale_factor") or 1),
        mean=_numbers(0.0 if mean is None else mean),
        std=_numbers(1.0 if std is None else std),
        channels="BGR" if getattr(part, "do_flip_channel_order", False) else "RGB",
    )
    variants = [plain, dataclasses.replace(plain, size=None, short=None, long=None)]
    if edge := plain.short:
        # The short side is what is left after the crop, or it is both sides.
        share = getattr(part, "crop_pct", None) or 224 / 256
        variants += [dataclasses.replace(plain, short=int(edge / share), crop=plain.crop or (edge, edge))]
        variants += [dataclasses.replace(plain, size=(edge, edge))]
    for variant in variants:
        yield variant
        yield dataclasses.replace(variant, rounds_crop=True)


def are_same_pixels(got: Array, wanted: Array, config: ImagePreprocessing) -> bool:
    level = config.scale / min(config.std)
    return is_within(got, wanted, _MOST_LEVELS * level, _USUAL_LEVELS * level)


def is_within(got: Array, wanted: Array, most: float, usual: float) -> bool:
    if got.shape != wanted.shape:
        return False
    error = np.abs(got.astype(np.float64) - wanted)
    return bool(error.max() <= most and error.mean() <= usual)


def _from_timm(config: dict[str, Any]) -> Iterator[ImagePreprocessing]:
    _, height, width = config["input_size"]
    larger = math.floor(height / config["crop_pct"]), math.floor(width / config["crop_pct"])
    resample, mean, std = _FILTERS.get(config["interpolation"], 2), _numbers(config["mean"]), _numbers(config["std"])
    plain = ImagePreprocessing(
        short=larger[0], crop=(height, width), resample=resample, rounds_crop=True, mean=mean, std=std
    )
    yield from (plain, dataclasses.replace(plain, size=larger))


def _both(size: dict[str, Any]) -> tuple[int, int] | None:
    return (size["height"], size["width"]) if size.get("height") and size.get("width") else None


def _numbers(values: Any) -> tuple[float, ...]:
    return tuple(np.ravel(values).astype(float).tolist())


def letters_of(tokenizer: Any) -> tuple[str, ...]:
    """What each of a CTC model's classes spells."""
    special = {tokenizer.pad_token: "", getattr(tokenizer, "word_delimiter_token", None): " "}
    tokens = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
    letters = [special.get(token, token.replace("▁", " ")) for token in tokens]
    return tuple(letter.lower() if getattr(tokenizer, "do_lower_case", False) else letter for letter in letters)
