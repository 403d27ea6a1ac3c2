"""A mask for each class in a picture, from a map of scores for each."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.core.tensors import Array, Tensors
from modelport.tasks.kinds.means import Answer, Means, answers_of
from modelport.tasks.rows import Row

_MOST_VALUES = 1 << 20  # Of all classes, at the picture's size, at a time.


def segment(means: Means, items: Sequence[Any]) -> list[Answer]:
    from PIL import Image

    def finish(row: Row, outputs: Tensors) -> list[dict[str, Any]]:
        classes = _best_classes(outputs[means.record.outputs[0]], *row.origin)
        masks = {int(number): Image.fromarray((classes == number) * np.uint8(255)) for number in np.unique(classes)}
        return [{"score": None, "label": means.label(number), "mask": mask} for number, mask in masks.items()]

    rows = means.reader.read(items)
    return answers_of(rows, means.batches.run(rows, finish))


def _best_classes(scores: Array, height: int, width: int) -> Array:
    """After the maps are stretched to the picture, linearly between the centres of their cells."""
    maps = np.ascontiguousarray(scores.transpose(1, 2, 0))
    (above, below, down), (left, right, across) = _between(maps.shape[0], height), _between(maps.shape[1], width)
    classes, step = np.empty((height, width), np.int32), max(1, _MOST_VALUES // (width * len(scores)))
    for start in range(0, height, step):
        rows = slice(start, start + step)
        lines = maps[above[rows]] * (1 - down[rows, None, None]) + maps[below[rows]] * down[rows, None, None]
        classes[rows] = (lines[:, left] * (1 - across[:, None]) + lines[:, right] * across[:, None]).argmax(2)
    return classes


def _between(cells: int, pixels: int) -> tuple[Array, Array, Array]:
    """For each pixel, the cells on either side, and how far it lies towards the second."""
    places = np.clip((np.arange(pixels) + 0.5) * cells / pixels - 0.5, 0, cells - 1)
    first = places.astype(int)
    return first, np.minimum(first + 1, cells - 1), (places - first).astype(np.float32)
