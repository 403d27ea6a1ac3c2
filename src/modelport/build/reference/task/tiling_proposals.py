"""Tilings that may do what a vision-language model's processor does, going by its settings."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from modelport.build.reference.task.proposals import exact_preprocessings
from modelport.runtime.generation.rules import IMAGE_COUNTS, ImageTokens
from modelport.runtime.tasks.record import ImagePreprocessing, Patches, Tiling

ENLARGEMENTS: tuple[Literal["floor", "round"] | None, ...] = None, "floor", "round"


def tilings(part: Any, tokens: ImageTokens) -> Iterator[Tiling]:
    """`part` is the image processor."""
    return _kept_whole(part, tokens) if tokens.takes_any_size else _in_tiles(part, tokens)


def _in_tiles(part: Any, tokens: ImageTokens) -> Iterator[Tiling]:
    for each in exact_preprocessings(part):
        tile = _stretching(each, *tokens.tile[1:])
        colour = getattr(part, "background_color", None) or [int(255 * mean) for mean in each.mean]
        fill: Any = tuple(np.resize(colour, 3).tolist())
        if tokens.grids:
            yield Tiling(tile, "best_fit", fill if IMAGE_COUNTS in part.model_input_names else None, grids=tokens.grids)
        if each.long and not each.short:
            yield Tiling(tile, "longest_edge", longest_edge=each.long)
            yield Tiling(tile, longest_edge=each.long)
        if most := getattr(part, "max_patches", None):
            yield Tiling(tile, "aspect_ratio", grids=_grids_between(getattr(part, "min_patches", 1), most))
        yield from (Tiling(each), Tiling(tile))
        yield Tiling(each, fill=fill)
        yield Tiling(tile, fill=fill, least_side=getattr(part, "min_size", 1))


def _kept_whole(part: Any, tokens: ImageTokens) -> Iterator[Tiling]:
    for each in exact_preprocessings(part):
        if tokens.layout == "padded":
            sides = [side for side in range(tokens.tile[1], 3, -1) if tokens.tile[1] % side == 0]
            yield from (Tiling(_stretching(each, side, side), "fit", longest_edge=each.long or 1) for side in sides)
        elif each.short and each.long:
            side = tokens.tile[0] * part.patch_size
            yield from _within_area(_stretching(each, side, side), each.short, each.long, tokens)


def _within_area(tile: ImagePreprocessing, least: int, most: int, tokens: ImageTokens) -> Iterator[Tiling]:
    """Some processors count their limits in the pixels of one frame, and some in those of all."""
    merge, _, values = tokens.tile
    side = (tile.size or (1, 1))[0] // merge
    frames = values // (3 * side * side)
    for counted, by_line, enlarges in itertools.product({1, frames}, (False, True), ENLARGEMENTS):
        pixels = least // counted, most // counted
        yield Tiling(tile, "area", pixels=pixels, enlarges=enlarges, patches=Patches(side, frames, by_line))


def _stretching(stated: ImagePreprocessing, height: int, width: int) -> ImagePreprocessing:
    return dataclasses.replace(stated, size=(height, width), short=None, long=None, crop=None)


def _grids_between(least: int, most: int) -> tuple[tuple[int, int], ...]:
    """Those with fewer tiles come first, and then those with fewer columns."""
    counts = range(1, most + 1)
    grids = [(rows, columns) for rows in counts for columns in counts if least <= rows * columns <= most]
    return tuple(sorted(grids, key=lambda grid: (grid[0] * grid[1], grid[1])))
