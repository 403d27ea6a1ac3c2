"""From the outputs of a vision-language model's processor, to its image encoder's inputs and their features' order."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, as_array
from modelport.runtime.generation.rules import IMAGE_GRID, IMAGE_SIZES, PIXELS, ImageTokens

Grid = tuple[int, int]  # Rows and columns.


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
        parts = list(tiles_of(pixels, config.tile))
    return [np.ascontiguousarray(each, np.float32) for each in parts]


def tiles_of(pixels: Array, tile: Sequence[int]) -> Array:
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
    if (sizes % side).any():
        raise InputError(f'"{IMAGE_SIZES}" has a side that is no multiple of {side}. Use the model\'s own processor.')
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


def count_features(config: ImageTokens, pixels: Array) -> int:
    """Of one of the encoder's inputs."""
    return config.features * pixels.size // math.prod(config.tile)


def feature_order(config: ImageTokens, parts: Sequence[Array], inputs: Mapping[str, Any]) -> Array:
    """For each image token, its place among the features of all these inputs of the encoder."""
    if not config.grids:
        return np.arange(sum(count_features(config, each) for each in parts))
    orders, first = [], 0
    for height, width in _table(inputs, IMAGE_SIZES, "height and width", 2).tolist():
        rows, columns = best_fitting_grid(config.grids, config.tile[1:], height, width)
        orders.append(first * config.features + unpadded_order(config, (rows, columns), height, width))
        first += 1 + rows * columns
    if first != len(parts):
        raise InputError(
            f'"{IMAGE_SIZES}" stands for {first} tiles, and "{PIXELS}" has {len(parts)}. Use the processor.'
        )
    return np.concatenate(orders)


def best_fitting_grid(grids: Sequence[Grid], tile: Sequence[int], height: int, width: int) -> Grid:
    """The grid that keeps most of an image's pixels when that is fitted into it, and of those the smallest."""

    def merit(grid: Grid) -> tuple[int, int]:
        scale = min(grid[0] * tile[0] / height, grid[1] * tile[1] / width)
        return min(int(height * scale) * int(width * scale), height * width), -grid[0] * grid[1]

    return max(grids, key=merit)


def unpadded_order(config: ImageTokens, grid: Grid, height: int, width: int) -> Array:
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
