"""A mask for each class in an image, from a map of scores for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of
from modelport.runtime.tasks.rows import Row

_MOST_VALUES = 1 << 20  # Of all classes, at the image's size, at a time.


def segment(context: TaskContext, items: Sequence[Any]) -> list[Answer]:
    from PIL import Image

    def finish(row: Row, outputs: Tensors) -> list[dict[str, Any]]:
        masks = _masks(outputs[context.record.outputs[0]], row.origin, context.record.threshold)
        return [
            {"score": None, "label": context.label(number), "mask": Image.fromarray(mask * np.uint8(255))}
            for number, mask in masks
        ]

    rows = context.reader.read(items)
    return answers_of(rows, context.batches.run(rows, finish))


def _masks(scores: Array, size: tuple[int, int], threshold: float | None) -> Iterator[tuple[int, Array]]:
    """A mask for each class that is present."""
    if threshold is None:
        classes, counts = np.empty(size, np.min_scalar_type(len(scores))), np.zeros(len(scores), np.int64)
        for place, part in _stretched(scores, *size):
            classes[place] = part.argmax(2)
            counts += np.bincount(classes[place].ravel(), minlength=len(scores))
        yield from ((int(number), classes == number) for number in np.flatnonzero(counts))
        return
    for number, own in enumerate(scores):
        mask = np.empty(size, bool)
        for place, part in _stretched(own[None], *size):
            mask[place] = part[..., 0] > threshold
        if mask.any():
            yield number, mask


def _stretched(scores: Array, height: int, width: int) -> Iterator[tuple[tuple[slice, slice], Array]]:
    """The maps at the image's size, linearly between the centres of their cells, as tiles of [y, x, classes]."""
    maps = np.ascontiguousarray(scores.transpose(1, 2, 0))
    tile_width = max(1, min(width, _MOST_VALUES // len(scores)))
    tile_height = max(1, _MOST_VALUES // (max(tile_width, maps.shape[1]) * len(scores)))
    for first in range(0, width, tile_width):
        columns = slice(first, min(width, first + tile_width))
        left, right, across = _between(maps.shape[1], width, columns)
        for top in range(0, height, tile_height):
            check_wanted()
            rows = slice(top, min(height, top + tile_height))
            above, below, down = _between(maps.shape[0], height, rows)
            lines = maps[above] * (1 - down[:, None, None]) + maps[below] * down[:, None, None]
            yield (rows, columns), lines[:, left] * (1 - across[:, None]) + lines[:, right] * across[:, None]


def _between(cells: int, pixels: int, some: slice) -> tuple[Array, Array, Array]:
    """For some of the pixels, the cells on either side, and how far each lies towards the second."""
    places = np.clip((np.arange(some.start, some.stop) + 0.5) * cells / pixels - 0.5, 0, cells - 1)
    first = places.astype(int)
    return first, np.minimum(first + 1, cells - 1), (places - first).astype(np.float32)
