"""A mask for each class in an image, from a map of scores for each."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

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
        classes = np.concatenate([part.argmax(2).astype(np.int32) for part in _stretched(scores, *size)])
        yield from ((int(number), classes == number) for number in np.unique(classes))
        return
    for number, own in enumerate(scores):
        mask = np.concatenate([part[..., 0] > threshold for part in _stretched(own[None], *size)])
        if mask.any():
            yield number, mask


def _stretched(scores: Array, height: int, width: int) -> Iterator[Array]:
    """The maps at the image's size, linearly between the centres of their cells, as [some rows, width, classes]."""
    maps = np.ascontiguousarray(scores.transpose(1, 2, 0))
    (above, below, down), (left, right, across) = _between(maps.shape[0], height), _between(maps.shape[1], width)
    step = max(1, _MOST_VALUES // (width * len(scores)))
    for start in range(0, height, step):
        rows = slice(start, start + step)
        lines = maps[above[rows]] * (1 - down[rows, None, None]) + maps[below[rows]] * down[rows, None, None]
        yield lines[:, left] * (1 - across[:, None]) + lines[:, right] * across[:, None]


def _between(cells: int, pixels: int) -> tuple[Array, Array, Array]:
    """For each pixel, the cells on either side, and how far it lies towards the second."""
    places = np.clip((np.arange(pixels) + 0.5) * cells / pixels - 0.5, 0, cells - 1)
    first = places.astype(int)
    return first, np.minimum(first + 1, cells - 1), (places - first).astype(np.float32)
