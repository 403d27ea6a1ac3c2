"""The images of a vision-language model's prompts: their tiles, and the feature that each image token stands for."""

import functools
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array, Tensors, as_array
from modelport.runtime.generation.rules import IMAGE_EMBEDS, IMAGE_SIZES, PIXELS, ImageTokens


class PromptImages:
    """`inputs` are the processor's for these `ids`. A tile goes through the `encoder` when it is first read."""

    def __init__(
        self, encoder: Callable[[Tensors], Tensors], config: ImageTokens, ids: Array, inputs: Mapping[str, Any]
    ) -> None:
        self._encoder, self._config = encoder, config
        self._sources = np.full(ids.shape, -1)  # Among the features of all tiles. Text has none.
        self._features: dict[int, Array] = {}
        self._tiles = tiles_of(inputs.get(PIXELS), config.tile)
        if not len(self._tiles):
            return
        order, places = _feature_order(config, len(self._tiles), inputs.get(IMAGE_SIZES)), ids == config.token
        if len(order) != places.sum():
            raise InputError(
                f'The prompt has {places.sum():,} image tokens, and "{PIXELS}" makes {len(order):,} features. '
                "Give both as the model's processor made them."
            )
        self._sources[places] = order

    def embeds(self, rows: Array, start: int, end: int) -> Array:
        """The features at these positions of these rows, with zeros for text, which is all that follows a prompt."""
        embeds = np.zeros((len(rows), end - start, self._config.width), np.float32)
        tiles, places = np.divmod(self._sources[rows, start:end], self._config.features)
        for tile in set(tiles[tiles >= 0].tolist()):
            own = np.nonzero(tiles == tile)
            embeds[own] = self._features_of(tile)[places[own]]
        return embeds

    def _features_of(self, tile: int) -> Array:
        if tile not in self._features:
            check_wanted()
            self._features[tile] = self._encoder({PIXELS: self._tiles[tile : tile + 1]})[IMAGE_EMBEDS][0]
        return self._features[tile]

    def next_break(self, position: int) -> int:
        """The first position, from this one on, before which a chunk of the prompts may end."""
        is_image = self._sources >= 0
        while self._config.is_bidirectional and is_image[:, position - 1 : position + 1].sum(1).max() == 2:
            position += 1
        return position

    def cache_keys(self, tokens: Array) -> Array:
        """The first row's tokens, with a negative number for each image token that depends on what it shows."""
        keys = tokens.copy()
        (places,) = np.nonzero(self._sources[0, : len(tokens)] >= 0)
        tiles, features = np.divmod(self._sources[0, places], self._config.features)
        keys[places] = -1 - self._hashes[tiles] - features
        if self._config.is_bidirectional:  # Each depends on every tile of its run.
            for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1):
                keys[run] = -1 - _hash(keys[run])
        return keys

    @functools.cached_property
    def _hashes(self) -> Array:
        return np.array([_hash(tile) for tile in self._tiles], np.int64)


def _hash(array: Array) -> int:
    return int.from_bytes(hashlib.sha256(array.data).digest()[:8]) >> 2


def tiles_of(given: Any, tile: Sequence[int]) -> Array:
    """`[tiles, channels, height, width]`. Processors that keep a list of tiles for each row pad it with blank ones."""
    if given is None:
        return np.empty((0, *tile), np.float32)
    try:
        pixels = as_array(given)
    except (TypeError, ValueError):
        raise InputError(f'"{PIXELS}" is not an array. Call the processor with return_tensors="np".') from None
    if pixels.dtype.kind != "f" or pixels.ndim not in (4, 5) or pixels.shape[-3:] != tuple(tile):
        raise InputError(
            f'"{PIXELS}" is {pixels.dtype}{list(pixels.shape)}, and this model takes tiles of float32{list(tile)}. '
            "Use the model's own processor, or give the images to chat."
        )
    tiles = np.ascontiguousarray(pixels.reshape(-1, *tile), np.float32)
    return tiles if pixels.ndim == 4 else tiles[tiles.any((1, 2, 3))]


def _feature_order(config: ImageTokens, tiles: int, sizes: Any) -> Array:
    if not config.grids:
        return np.arange(tiles * config.features)
    sizes = np.empty(0) if sizes is None else as_array(sizes)
    if sizes.shape[1:] != (2,) or sizes.dtype.kind not in "iu" or (sizes < 1).any():
        raise InputError(f'This model needs "{IMAGE_SIZES}": each image\'s height and width, as its processor gives.')
    orders, first = [], 0
    for height, width in sizes.tolist():
        rows, columns = best_fitting_grid(config.grids, config.tile[1:], height, width)
        orders.append(first * config.features + unpadded_order(config, (rows, columns), height, width))
        first += 1 + rows * columns
    if first != tiles:
        raise InputError(f'"{IMAGE_SIZES}" stands for {first} tiles, and "{PIXELS}" has {tiles}. Use the processor.')
    return np.concatenate(orders)


def best_fitting_grid(
    grids: Sequence[tuple[int, int]], tile: Sequence[int], height: int, width: int
) -> tuple[int, int]:
    """The grid that keeps most of an image's pixels when that is fitted into it, and of those the smallest."""

    def merit(grid: tuple[int, int]) -> tuple[int, int]:
        scale = min(grid[0] * tile[0] / height, grid[1] * tile[1] / width)
        return min(int(height * scale) * int(width * scale), height * width), -grid[0] * grid[1]

    return max(grids, key=merit)


def unpadded_order(config: ImageTokens, grid: tuple[int, int], height: int, width: int) -> Array:
    """One image's features: its thumbnail's, and then the grid's line by line, without those of the padding."""
    newline = config.features - 1
    side, (rows, columns) = round(newline**0.5), grid
    starts = config.features * np.arange(1, 1 + rows * columns).reshape(rows, 1, columns, 1)
    lines = (starts + np.arange(newline).reshape(side, 1, side)).reshape(rows * side, columns * side)
    high, wide = lines.shape
    if width / height > wide / high:
        margin = (high - int(round(height * (wide / width), 7))) // 2
        lines = lines[margin : high - margin]
    else:
        margin = (wide - int(round(width * (high / height), 7))) // 2
        lines = lines[:, margin : wide - margin]
    ended = np.column_stack([lines, np.full(len(lines), newline)])
    return np.concatenate([np.arange(newline), ended.ravel()])
