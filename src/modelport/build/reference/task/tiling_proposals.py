"""Tilings that may do what a vision-language model's processor does, going by its settings."""

import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from modelport.build.reference.task.proposals import exact_preprocessings
from modelport.runtime.generation.rules import ImageTokens
from modelport.runtime.tasks.record import ImagePreprocessing, Patches, Tiling


def tilings(part: Any, tokens: ImageTokens) -> Iterator[Tiling]:
    """`part` is the image processor."""
    return _kept_whole(part, tokens) if tokens.takes_any_size else _in_tiles(part, tokens)


def _in_tiles(part: Any, tokens: ImageTokens) -> Iterator[Tiling]:
    for each in exact_preprocessings(part):
        tile = dataclasses.replace(each, size=tokens.tile[1:], short=None, long=None, crop=None)
        if tokens.grids:
            yield Tiling(tile, "best_fit", grids=tokens.grids)
        if each.long and not each.short:
            yield Tiling(tile, "longest_edge", longest_edge=each.long)
            yield Tiling(tile, longest_edge=each.long)
        if most := getattr(part, "max_patches", None):
            yield Tiling(tile, "aspect_ratio", grids=_grids_between(getattr(part, "min_patches", 1), most))
        yield from (Tiling(each), Tiling(tile))
        colour = getattr(part, "background_color", None) or [int(255 * mean) for mean in each.mean]
        fill: Any = tuple(np.resize(colour, 3).tolist())
        yield Tiling(each, fill=fill)
        yield Tiling(tile, fill=fill, least_side=getattr(part, "min_size", 1))


def _kept_whole(part: Any, tokens: ImageTokens) -> Iterator[Tiling]:
    """Some processors count their limits in the pixels of one frame, and some in those of all."""
    for each in exact_preprocessings(part):
        if tokens.layout == "padded":
            yield Tiling(_stretching(each, tokens.tile[1]), "fit", longest_edge=each.long or 1)
        elif each.short and each.long:
            frames = tokens.tile[2] // (3 * part.patch_size**2)
            tile = _stretching(each, tokens.tile[0] * part.patch_size)
            for counted, by_line in itertools.product({1, frames}, (False, True)):
                pixels, patches = (
                    (each.short // counted, each.long // counted),
                    Patches(part.patch_size, frames, by_line),
                )
                yield Tiling(tile, "area", pixels=pixels, patches=patches)


def _stretching(stated: ImagePreprocessing, side: int) -> ImagePreprocessing:
    return dataclasses.replace(stated, size=(side, side), short=None, long=None, crop=None)


def _grids_between(least: int, most: int) -> tuple[tuple[int, int], ...]:
    """Those with fewer tiles come first, and then those with fewer columns."""
    counts = range(1, most + 1)
    grids = [(rows, columns) for rows in counts for columns in counts if least <= rows * columns <= most]
    return tuple(sorted(grids, key=lambda grid: (grid[0] * grid[1], grid[1])))
