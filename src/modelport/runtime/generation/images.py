"""The images of a vision-language model's prompts: the feature that each image token stands for, and its position."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.image_inputs import Grid, count_features, encoder_inputs, feature_order, token_grid
from modelport.runtime.generation.rules import IMAGE_EMBEDS, PIXELS, ROPE_AXES, ROPE_DELTAS, ImageTokens


class PromptImages:
    """`inputs` are the processor's for these `ids`. A tile or an image goes through the `encoder` when first read."""

    def __init__(
        self, encoder: Callable[[Tensors], Tensors], config: ImageTokens, ids: Array, inputs: Mapping[str, Any]
    ) -> None:
        self._encoder, self._config, self._length = encoder, config, ids.shape[1]
        self._parts = encoder_inputs(config, inputs)
        self._features: dict[int, Array] = {}
        self._part_at = np.full(ids.shape, -1)  # Text has none.
        self._feature_at = np.zeros(ids.shape, np.int64)
        if not self._parts:
            return
        order, places = feature_order(config, self._parts, inputs), ids == config.token
        if len(order) != places.sum():
            raise InputError(
                f'The prompt has {places.sum():,} image tokens, and "{PIXELS}" makes {len(order):,} features. '
                "Give both as the model's processor made them."
            )
        starts = np.cumsum([0, *(count_features(config, each) for each in self._parts)])
        self._part_at[places] = np.searchsorted(starts, order, "right") - 1
        self._feature_at[places] = order - starts[self._part_at[places]]

    def inputs_at(self, rows: Array, start: int, end: int) -> Tensors:
        """What the language model is given at these positions of these rows. All that follows a prompt is text."""
        inputs = {IMAGE_EMBEDS: self._embeds(rows, start, end)}
        if self._config.has_mrope:
            inputs[ROPE_DELTAS] = self._rope_deltas[rows[:, None], np.arange(start, end).clip(max=self._length)]
        return inputs

    def _embeds(self, rows: Array, start: int, end: int) -> Array:
        embeds = np.zeros((len(rows), end - start, self._config.width), np.float32)
        parts, features = self._part_at[rows, start:end], self._feature_at[rows, start:end]
        for part in set(parts[parts >= 0].tolist()):
            own = np.nonzero(parts == part)
            embeds[own] = self._features_of(part)[features[own]]
        return embeds

    def _features_of(self, part: int) -> Array:
        if part not in self._features:
            check_wanted()
            self._features[part] = self._encoder({PIXELS: self._parts[part][None]})[IMAGE_EMBEDS][0]
        return self._features[part]

    @functools.cached_property
    def _rope_deltas(self) -> Array:
        """With one more place than the prompts have, for the tokens that follow them."""
        deltas = np.zeros((len(self._part_at), self._length + 1, ROPE_AXES), np.int64)
        for part, image in enumerate(self._parts):
            rows, places = np.nonzero(self._part_at == part)
            if rows[0] != rows[-1] or places[-1] - places[0] >= len(places):
                raise InputError("An image's tokens do not follow each other. Use the model's own processor.")
            own, later = _mrope_deltas(token_grid(self._config, image))
            deltas[rows, places] += own
            deltas[rows[0], places[-1] + 1 :] += later
        return deltas

    def next_break(self, position: int) -> int:
        """The first position, from this one on, before which a chunk of the prompts may end."""
        is_image = self._part_at >= 0
        while self._config.is_bidirectional and is_image[:, position - 1 : position + 1].sum(1).max() == 2:
            position += 1
        return position

    def cache_keys(self, tokens: Array) -> Array:
        """The first row's tokens, with a negative number for each image token that depends on what it shows."""
        keys = tokens.copy()
        (places,) = np.nonzero(self._part_at[0, : len(tokens)] >= 0)
        keys[places] = -1 - self._hashes[self._part_at[0, places]] - self._feature_at[0, places]
        if self._config.is_bidirectional:  # Each depends on every tile of its run.
            for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                keys[run] = -1 - _hash([keys[run]])
        return keys

    @functools.cached_property
    def _hashes(self) -> Array:
        """A blank image has the same values when it is turned on its side, so its shape counts too."""
        return np.array([_hash([np.array(each.shape), each]) for each in self._parts], np.int64)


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
