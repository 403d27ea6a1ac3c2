"""Cut an image into the tiles that a vision-language model's image encoder takes, or stretch it to whole tokens."""

import dataclasses
import math
from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.anyres import Grid, best_fitting_grid
from modelport.runtime.generation.rules import PIXELS
from modelport.runtime.tasks.images import ImageReader, check_pixels
from modelport.runtime.tasks.record import Patches, Tiling
from modelport.runtime.tasks.resizing import resized


def grid_of(tiling: Tiling, height: int, width: int) -> Grid:
    if tiling.rule == "single":
        return 1, 1
    if tiling.rule == "longest_edge":
        return _covering_grid(tiling, *_scaled(tiling, height, width))
    if tiling.rule == "best_fit":
        return best_fitting_grid(tiling.grids, _tile_size(tiling), height, width)
    if tiling.rule == "area":
        return _grid_within_area(tiling, height, width)
    if tiling.rule == "fit":
        return _grid_within_edge(tiling, height, width)
    return _closest_grid(tiling, height, width)


def among_several(tiling: Tiling) -> Tiling:
    """For an image that shares its prompt with others."""
    return dataclasses.replace(tiling, rule="single") if tiling.rule == "best_fit" and tiling.fill else tiling


def tile_pixels(tiling: Tiling, image: Any) -> list[Array]:
    """The image encoder's inputs, each without a batch axis."""
    if not tiling.keeps_whole:
        reader = ImageReader(tiling.tile, PIXELS)
        return [reader.row_of(tile).inputs[PIXELS] for tile in _cut(tiling, image)]
    (rows, columns), (high, wide) = grid_of(tiling, image.height, image.width), _tile_size(tiling)
    whole = dataclasses.replace(tiling.tile, size=(rows * high, columns * wide))
    pixels = ImageReader(whole, PIXELS).row_of(image).inputs[PIXELS]
    return [_in_patches(pixels, tiling.patches, (rows, columns)) if tiling.patches else pixels]


def _in_patches(pixels: Array, patches: Patches, grid: Grid) -> Array:
    (rows, columns), side = grid, patches.side
    merge = pixels.shape[1] // rows // side
    cut = pixels.reshape(-1, 1, rows, merge, side, columns, merge, side)
    cut = np.broadcast_to(cut, (len(cut), patches.frames, *cut.shape[2:]))
    order = (2, 3, 5, 6) if patches.by_line else (2, 5, 3, 6)
    return cut.transpose(*order, 0, 1, 4, 7).reshape(rows, columns, -1)


def _grid_within_area(tiling: Tiling, height: int, width: int) -> Grid:
    assert tiling.pixels is not None
    (least, most), side = tiling.pixels, _tile_size(tiling)[0]
    if min(height, width) < side and tiling.enlarges == "floor":
        height, width = (int(length * (side / min(height, width))) for length in (height, width))
    elif min(height, width) < side and tiling.enlarges == "round":
        height, width = (round(length * side / min(height, width)) for length in (height, width))
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side * side > most:
        excess = math.sqrt(height * width / most)
        return max(1, math.floor(height / excess / side)), max(1, math.floor(width / excess / side))
    if rows * columns * side * side < least:
        lack = math.sqrt(least / (height * width))
        return math.ceil(height * lack / side), math.ceil(width * lack / side)
    return rows, columns


def _grid_within_edge(tiling: Tiling, height: int, width: int) -> Grid:
    excess, side = max(1.0, max(height, width) / tiling.longest_edge), _tile_size(tiling)[0]
    rows, columns = (max(1, math.ceil(math.floor(length / excess) / side)) for length in (height, width))
    return rows, columns


def _cut(tiling: Tiling, image: Any) -> list[Any]:
    """The tiles, line by line. A thumbnail of the whole goes with several: first by "best_fit", and otherwise last."""
    if tiling.rule == "single":
        if tiling.longest_edge:
            image = _resized(tiling, image, *_scaled(tiling, image.height, image.width))
        return [_squared(tiling, image) if tiling.fill else image]
    (rows, columns), (high, wide) = grid_of(tiling, image.height, image.width), _tile_size(tiling)
    whole = rows * high, columns * wide
    if tiling.rule == "longest_edge":
        image = canvas = _resized(tiling, _resized(tiling, image, *_scaled(tiling, image.height, image.width)), *whole)
    elif tiling.rule == "best_fit":
        scale = min(whole[0] / image.height, whole[1] / image.width)
        sides = (min(math.ceil(side * scale), most) for side, most in zip(image.size[::-1], whole, strict=True))
        canvas = _centered(_resized(tiling, image, *sides), *whole, (0, 0, 0))
    else:
        canvas = _resized(tiling, image, *whole)
    corners = [(column * wide, row * high) for row in range(rows) for column in range(columns)]
    tiles = [canvas.crop((left, top, left + wide, top + high)) for left, top in corners]
    if tiling.rule == "best_fit":
        return [_resized(tiling, image, high, wide), *tiles]
    return [*tiles, _resized(tiling, image, high, wide)] if tiles[1:] else tiles


def _tile_size(tiling: Tiling) -> tuple[int, int]:
    assert tiling.tile.size is not None
    return tiling.tile.size


def _scaled(tiling: Tiling, height: int, width: int) -> tuple[int, int]:
    """With the long side at the longest edge, and the short one even."""
    edge, ratio = tiling.longest_edge, width / height
    short = int(edge / ratio) if width >= height else int(edge * ratio)
    short = max(1, short + short % 2)
    return (short, edge) if width >= height else (edge, short)


def _covering_grid(tiling: Tiling, height: int, width: int) -> Grid:
    """The long side grows to whole tiles, the short one with it, and then that grows to whole tiles too."""
    side, ratio = _tile_size(tiling)[0], width / height
    along = math.ceil(max(height, width) / side)
    across = math.ceil(int(along * side / ratio if width >= height else along * side * ratio) / side)
    return (max(1, across), along) if width >= height else (along, max(1, across))


def _closest_grid(tiling: Tiling, height: int, width: int) -> Grid:
    """By its aspect ratio. Of equals a later one is taken, if the image has half as many pixels as that."""
    best, least, tile = (1, 1), math.inf, math.prod(_tile_size(tiling))
    for rows, columns in tiling.grids:
        distance = abs(width / height - columns / rows)
        if distance < least or (distance == least and 2 * height * width > rows * columns * tile):
            best, least = (rows, columns), distance
    return best


def _squared(tiling: Tiling, image: Any) -> Any:
    assert tiling.fill is not None
    if tiling.least_side:
        scale = _tile_size(tiling)[0] / max(image.size)
        image = _resized(tiling, image, *(max(round(side * scale), tiling.least_side) for side in image.size[::-1]))
    return _centered(image, max(image.size), max(image.size), tiling.fill)


def _centered(image: Any, height: int, width: int, fill: tuple[int, ...]) -> Any:
    from PIL import Image

    check_pixels(image, height, width)
    canvas = Image.new("RGB", (width, height), fill)
    canvas.paste(image, ((width - image.width) // 2, (height - image.height) // 2))
    return canvas


def _resized(tiling: Tiling, image: Any, height: int, width: int) -> Any:
    return resized(image, height, width, tiling.tile.resample)
