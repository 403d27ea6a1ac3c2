"""The images of a vision-language model's prompts: the feature that each image token stands for, and its position."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.anyres import Grid, pack
from modelport.runtime.generation.image_inputs import ImagePixels, images_of, token_grid
from modelport.runtime.generation.rules import IMAGE_EMBEDS, PIXELS, ROPE_AXES, ROPE_DELTAS, ImageTokens


class PromptImages:
    """`inputs` are the processor's for these `ids`. An image goes through the `encoder` when it is first read."""

    def __init__(
        self, encoder: Callable[[Tensors], Tensors], config: ImageTokens, ids: Array, inputs: Mapping[str, Any]
    ) -> None:
        self._encoder, self._config, self._length = encoder, config, ids.shape[1]
        self._images = images_of(config, inputs)
        self._features: dict[int, Array] = {}
        self._image_at = np.full(ids.shape, -1)  # Text has none.
        self._feature_at = np.zeros(ids.shape, np.int64)
        if not self._images:
            return
        counts, places = [each.tokens for each in self._images], ids == config.token
        if sum(counts) != places.sum():
            raise InputError(
                f'The prompt has {places.sum():,} image tokens, and "{PIXELS}" makes {sum(counts):,} features. '
                "Give both as the model's processor made them."
            )
        self._image_at[places] = np.arange(len(counts)).repeat(counts)
        self._feature_at[places] = np.concatenate([np.arange(count) for count in counts])

    def inputs_at(self, rows: Array, start: int, end: int) -> Tensors:
        """What the language model is given at these positions of these rows. All that follows a prompt is text."""
        inputs = {IMAGE_EMBEDS: self._embeds(rows, start, end)}
        if self._config.has_mrope:
            inputs[ROPE_DELTAS] = self._rope_deltas[rows[:, None], np.arange(start, end).clip(max=self._length)]
        return inputs

    def _embeds(self, rows: Array, start: int, end: int) -> Array:
        embeds = np.zeros((len(rows), end - start, self._config.width), np.float32)
        numbers, features = self._image_at[rows, start:end], self._feature_at[rows, start:end]
        for number in set(numbers[numbers >= 0].tolist()):
            if number not in self._features:
                self._features[number] = self._encode(self._images[number])
            own = np.nonzero(numbers == number)
            embeds[own] = self._features[number][features[own]]
        return embeds

    def _encode(self, image: ImagePixels) -> Array:
        found = []
        for pixels in image.parts:
            check_wanted()
            found.append(self._encoder({PIXELS: pixels[None]})[IMAGE_EMBEDS][0])
        return pack(self._config, image.size, np.concatenate(found)) if image.size else found[0]

    @functools.cached_property
    def _rope_deltas(self) -> Array:
        """With one more place than the prompts have, for the tokens that follow them."""
        deltas = np.zeros((len(self._image_at), self._length + 1, ROPE_AXES), np.int64)
        for number, image in enumerate(self._images):
            rows, places = np.nonzero(self._image_at == number)
            if rows[0] != rows[-1] or places[-1] - places[0] >= len(places):
                raise InputError("An image's tokens do not follow each other. Use the model's own processor.")
            own, later = _mrope_deltas(token_grid(self._config, image.parts[0]))
            deltas[rows, places] += own
            deltas[rows[0], places[-1] + 1 :] += later
        return deltas

    def next_break(self, position: int) -> int:
        """The first position, from this one on, before which a chunk of the prompts may end."""
        is_image = self._image_at >= 0
        while self._config.is_bidirectional and is_image[:, position - 1 : position + 1].sum(1).max() == 2:
            position += 1
        return position

    def cache_keys(self, tokens: Array) -> Array:
        """The first row's tokens, with a negative number for each image token that depends on what it shows."""
        keys = tokens.copy()
        (places,) = np.nonzero(self._image_at[0, : len(tokens)] >= 0)
        keys[places] = -1 - self._hashes[self._image_at[0, places]] - self._feature_at[0, places]
        if self._config.is_bidirectional:  # Each depends on every tile of its run.
            for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                keys[run] = -1 - _hash([keys[run]])
        return keys

    @functools.cached_property
    def _hashes(self) -> Array:
        """A blank image has the same values when it is turned on its side, so its shape counts too."""
        return np.array(
            [_hash([np.array(each.size or each.parts[0].shape), *each.parts]) for each in self._images], int
        )


def _mrope_deltas(grid: Grid) -> tuple[Array, int]:
    """How far the positions of an image's tokens, and of the text after it, are from a plain count of tokens.

    Its tokens all have one time, and their row and column. The text goes on from the largest of those.
    """
    positions = np.indices((1, *grid)).reshape(ROPE_AXES, -1).T
    return positions - np.arange(len(positions))[:, None], max(grid) - len(positions)


def _hash(arrays: Iterable[Array]) -> int:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(array.data)
    return int.from_bytes(digest.digest()[:8]) >> 2
