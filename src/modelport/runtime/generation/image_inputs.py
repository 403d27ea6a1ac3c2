"""From the outputs of a vision-language model's processor, to its image encoder's inputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, as_array
from modelport.runtime.generation.anyres import Grid, Size, best_fitting_grid, count_packed
from modelport.runtime.generation.rules import IMAGE_COUNTS, IMAGE_GRID, IMAGE_SIZES, PIXELS, ImageTokens


@dataclass(frozen=True)
class ImagePixels:
    """The encoder's inputs that make so many `tokens`. With the image's `size`, their features are packed by AnyRes."""

    parts: Sequence[Array]
    tokens: int
    size: Size | None = None


def encoder_inputs(config: ImageTokens, inputs: Mapping[str, Any]) -> list[Array]:
    """The pixels for each call of the image encoder, without a batch axis: a tile, or a whole image."""
    if inputs.get(PIXELS) is None:
        return []
    try:
        pixels = as_array(inputs[PIXELS])
    except (TypeError, ValueError):
        raise InputError(f'"{PIXELS}" is not an array. Call the processor with return_tensors="np".') from None
    if config.layout == "patches":
        parts = _unpacked(config, pixels, _table(inputs, IMAGE_GRID, "frames, rows and columns", 3))
    elif config.layout == "padded":
        parts = _unpadded(config, pixels, _table(inputs, IMAGE_SIZES, "height and width", 2))
    else:
        parts = list(_tiles_of(pixels, config.tile))
    return [np.ascontiguousarray(each, np.float32) for each in parts]


def _tiles_of(pixels: Array, tile: Sequence[int]) -> Array:
    """`[tiles, channels, height, width]`. Processors that keep a list of tiles for each row pad it with blank ones."""
    if pixels.dtype.kind != "f" or pixels.ndim not in (4, 5) or pixels.shape[-3:] != tuple(tile):
        raise _misfit(pixels, f"tiles of float32{list(tile)}")
    tiles = pixels.reshape(-1, *tile)
    return tiles if pixels.ndim == 4 else tiles[tiles.any((1, 2, 3))]


def _unpacked(config: ImageTokens, pixels: Array, grids: Array) -> list[Array]:
    """Each image as `[rows, columns, values]`, with the patches of one token in each place."""
    merge, _, values = config.tile
    if (grids[:, 0] != 1).any() or (grids[:, 1:] % merge).any():
        raise InputError(f'"{IMAGE_GRID}" is not that of still images of whole tokens. Use the model\'s own processor.')
    counts = [math.prod(grid) for grid in grids.tolist()]
    if pixels.dtype.kind != "f" or (pixels.shape[:1], math.prod(pixels.shape[1:])) != ((sum(counts),), values):
        raise _misfit(pixels, f'{sum(counts):,} patches of {values:,} floats for this "{IMAGE_GRID}"')
    images = np.split(pixels, np.cumsum(counts[:-1], dtype=np.int64))
    return [image.reshape(*(grid[1:] // merge), -1) for image, grid in zip(images, grids, strict=True)]


def _unpadded(config: ImageTokens, pixels: Array, sizes: Array) -> list[Array]:
    channels, side, _ = config.tile
    if (sizes < side).any():
        raise InputError(f"An image is scaled to under the {side} pixels of one token. Crop it, or enlarge it.")
    is_batch = pixels.dtype.kind == "f" and pixels.ndim == 4 and pixels.shape[:2] == (len(sizes), channels)
    if not is_batch or (sizes > pixels.shape[2:]).any():
        raise _misfit(pixels, f'a padded batch of floats that holds the images of "{IMAGE_SIZES}"')
    return [image[:, :height, :width] for image, (height, width) in zip(pixels, sizes, strict=True)]


def _misfit(pixels: Array, taken: str) -> InputError:
    return InputError(
        f'"{PIXELS}" is {pixels.dtype}{list(pixels.shape)}, and this model takes {taken}. '
        "Use the model's own processor, or give the images to chat."
    )


def _table(inputs: Mapping[str, Any], name: str, meaning: str, columns: int) -> Array:
    """The input that has a row of sizes for each image."""
    table = np.empty(0) if inputs.get(name) is None else as_array(inputs[name])
    if table.shape[1:] != (columns,) or table.dtype.kind not in "iu" or not table.size or (table < 1).any():
        raise InputError(f'This model needs "{name}": each image\'s {meaning}, as its processor gives.')
    return table


def token_grid(config: ImageTokens, image: Array) -> Grid:
    """Of a whole image, as the encoder takes it."""
    if config.layout == "patches":
        return image.shape[0], image.shape[1]
    return image.shape[1] // config.tile[1], image.shape[2] // config.tile[2]


def images_of(config: ImageTokens, inputs: Mapping[str, Any]) -> list[ImagePixels]:
    """Where a model does not pack its tiles' features, each tile counts as an image."""
    parts = encoder_inputs(config, inputs)
    if config.takes_any_size:
        return [ImagePixels([each], math.prod(token_grid(config, each))) for each in parts]
    if not (config.grids and parts):
        return [ImagePixels([each], config.features) for each in parts]
    images, first = [], 0
    for size in _packed_sizes(inputs):
        count = 1 + math.prod(best_fitting_grid(config.grids, config.tile[1:], *size)) if size else 1
        images.append(ImagePixels(parts[first : first + count], count_packed(config, size), size))
        first += count
    if first != len(parts):
        raise InputError(
            f'"{IMAGE_SIZES}" stands for {first} tiles, and "{PIXELS}" has {len(parts)}. Use the processor.'
        )
    return images


def _packed_sizes(inputs: Mapping[str, Any]) -> list[Size | None]:
    """None for an image that shares its prompt with others, if the processor then makes a single tile of it."""
    sizes = [(height, width) for height, width in _table(inputs, IMAGE_SIZES, "height and width", 2).tolist()]
    counts = np.ones(len(sizes), int) if inputs.get(IMAGE_COUNTS) is None else as_array(inputs[IMAGE_COUNTS])
    if counts.ndim != 1 or counts.dtype.kind not in "iu" or (counts < 0).any() or counts.sum() != len(sizes):
        raise InputError(f'"{IMAGE_COUNTS}" does not count the images of "{IMAGE_SIZES}". Use the processor.')
    return [size if count == 1 else None for size, count in zip(sizes, counts.repeat(counts), strict=True)]
