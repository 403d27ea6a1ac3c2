"""AnyRes, as in LLaVA-NeXT: an image is padded to a grid of tiles, whose features are packed without the padding's."""

import math
from collections.abc import Sequence

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.rules import ImageTokens

Grid = tuple[int, int]  # Rows and columns.
Size = tuple[int, int]  # Height and width.

_SHRUNK_PAST = 1.1


def best_fitting_grid(grids: Sequence[Grid], tile: Sequence[int], height: int, width: int) -> Grid:
    """The grid that keeps most of an image's pixels when that is fitted into it, and of those the smallest."""

    def merit(grid: Grid) -> tuple[int, int]:
        scale = min(grid[0] * tile[0] / height, grid[1] * tile[1] / width)
        return min(int(height * scale) * int(width * scale), height * width), -grid[0] * grid[1]

    return max(grids, key=merit)


def count_packed(config: ImageTokens, size: Size | None) -> int:
    """The tokens of an image of this size. With none, it is a single tile, followed by the end of a line."""
    if size is None:
        return config.features
    high, wide = _shrunk_shape(config, _lines(config, size))
    return config.features - 1 + high * (wide + 1)


def pack(config: ImageTokens, size: Size, features: Array) -> Array:
    """From the features of all its tiles: the thumbnail's, and then the grid's line by line."""
    newline, places = config.features - 1, _lines(config, size)
    lines = features[places]
    for axis, length in enumerate(_shrunk_shape(config, places)):
        lines = _interpolated(lines, axis, length)
    ends = np.broadcast_to(features[newline], (len(lines), 1, config.width))
    return np.concatenate([features[:newline], np.concatenate([lines, ends], 1).reshape(-1, config.width)])


def _lines(config: ImageTokens, size: Size) -> Array:
    """For each patch that shows the image, its place among the features."""
    (height, width), side = size, math.isqrt(config.features - 1)
    rows, columns = best_fitting_grid(config.grids, config.tile[1:], height, width)
    starts = config.features * np.arange(1, 1 + rows * columns).reshape(rows, 1, columns, 1)
    lines = (starts + np.arange(side * side).reshape(side, 1, side)).reshape(rows * side, columns * side)
    high, wide = lines.shape
    if width / height > wide / high:
        margin = (high - int(round(height * (wide / width), 7))) // 2
        return lines[margin : high - margin]
    margin = (wide - int(round(width * (high / height), 7))) // 2
    return lines[:, margin : wide - margin]


def _shrunk_shape(config: ImageTokens, lines: Array) -> Grid:
    high, wide = lines.shape
    excess = math.sqrt(lines.size / (config.most_tiles * (config.features - 1))) if config.most_tiles else 1
    return (int(high // excess), int(wide // excess)) if excess > _SHRUNK_PAST else (high, wide)


def _interpolated(lines: Array, axis: int, length: int) -> Array:
    """Linearly, and with no antialiasing."""
    if (old := lines.shape[axis]) == length:
        return lines
    places = np.maximum((np.arange(length) + 0.5) * (old / length) - 0.5, 0)
    below = places.astype(int)
    share = np.expand_dims(places - below, (1 - axis, 2)).astype(np.float32)
    return np.asarray(lines.take(below, axis) * (1 - share) + lines.take(below + 1, axis, mode="clip") * share)
