"""Turn audio, images and text into a model's inputs, where the model brings no processor."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.build.samples.read import Sample
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature


class Encoder:
    """Audio becomes float32 `[1, samples]`; an image, float32 `[1, 3, height, width]` in 0..1."""

    sample_rate: int | None = None
    token_limit: int | None = None
    labels: Sequence[str] = ()
    cut_short: Sequence[str] = ()  # The clips so far of which the model takes only the start.

    def encode(self, sample: Sample, parameters: Sequence[str], declared: Signature | None) -> Any:
        """`declared` is the signature, where one is known already. It decides an audio's rank and an image's size."""
        shape = declared.inputs[0].shape if declared and declared.inputs else None
        takes_text = declared is not None and [spec.dtype for spec in declared.inputs] == ["str"]
        if sample.kind == "text" and takes_text and isinstance(sample.data, str):
            return np.full([1] * len(shape or ()), sample.data)
        if sample.kind == "text":
            raise InputError(
                f"{sample.name} is text, but this model has no tokenizer. "
                "Tokenize it in get_samples(), or save the token ids as .npz."
            )
        if sample.kind == "audio":
            return sample.data.reshape([1] * (len(shape) - 1 if shape else 1) + [-1])
        if sample.kind == "image":
            return _pixels(sample.data, shape if shape and len(shape) == 4 else (1, 3, "height", "width"))
        return sample.data

    def dummy_samples(self) -> list[Sample]:
        """Made-up samples for a user who gave none."""
        return []

    def transcribe(self, ids: Sequence[int]) -> str | None:
        """The text for a frame-by-frame (CTC) arg-max, if this model has a vocabulary for it."""
        return None

    def decode(self, ids: Sequence[int]) -> str | None:
        """The text for generated tokens, if this model has a tokenizer."""
        return None


class TokenIdEncoder(Encoder):
    """For a text model that was saved without its tokenizer."""

    def __init__(self, vocabulary: int, token_limit: int | None) -> None:
        self._vocabulary, self._longest = vocabulary, token_limit or 1 << 30

    def dummy_samples(self) -> list[Sample]:
        random, samples = np.random.default_rng(0), []
        for length in (7, 12, 19):
            ids = random.integers(self._vocabulary, size=(1, min(length, self._longest)))
            samples.append(Sample("random tokens", "arrays", {"input_ids": ids, "attention_mask": np.ones_like(ids)}))
        return samples


class NoiseEncoder(Encoder):
    """For a model of images or audio that was saved without its processor. `shapes` are some that it takes."""

    def __init__(self, name: str, shapes: Sequence[tuple[int, ...]]) -> None:
        self._name, self._shapes = name, shapes

    def dummy_samples(self) -> list[Sample]:
        random = np.random.default_rng(0)
        return [
            Sample("noise", "arrays", {self._name: random.standard_normal(each, np.float32)}) for each in self._shapes
        ]


def _pixels(image: Any, shape: tuple[int | str, ...]) -> Any:
    channels_last = shape[1] not in (1, 3) and shape[3] in (1, 3)
    channels, height, width = (shape[3], *shape[1:3]) if channels_last else shape[1:]
    if isinstance(height, int) and isinstance(width, int):
        image = image.resize((width, height))
    pixels = np.atleast_3d(np.asarray(image.convert("L") if channels == 1 else image, np.float32)) / 255
    return np.ascontiguousarray(pixels if channels_last else pixels.transpose(2, 0, 1))[None]
