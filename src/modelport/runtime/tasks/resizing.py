"""Resize an image as its model's training did, and fit it into a letterbox."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.tasks.antialiasing import antialiased
from modelport.runtime.tasks.record import ImagePreprocessing

_ONE = 2048  # OpenCV's weights have eleven bits.


@dataclass(frozen=True)
class Placement:
    """An image that is `resized` lies in the `whole` input, after its `margins`. Each pair is of height and width."""

    resized: tuple[int, int]
    whole: tuple[int, int]
    margins: tuple[int, int]
    gains: tuple[float, float]


def placement(config: ImagePreprocessing, height: int, width: int) -> Placement:
    assert config.letterbox is not None and config.size is not None
    letterbox = config.letterbox
    ratio = min(config.size[0] / height, config.size[1] / width)
    ratio = ratio if letterbox.upscales else min(ratio, 1.0)

    def along(side: int, room: int) -> tuple[int, int, int, float]:
        new = max(1, int(side * ratio) if letterbox.rounds_down else round(side * ratio))
        padding = (room - new) % letterbox.stride if letterbox.stride else room - new
        return (
            new,
            new + padding,
            padding // 2 if letterbox.centered else 0,
            new / side if letterbox.per_axis else ratio,
        )

    y, x = along(height, config.size[0]), along(width, config.size[1])
    return Placement((y[0], x[0]), (y[1], x[1]), (y[2], x[2]), (y[3], x[3]))


def padded(image: Any, placed: Placement, fill: int) -> Any:
    from PIL import Image

    canvas = Image.new(image.mode, placed.whole[::-1], (fill,) * len(image.mode))
    canvas.paste(image, placed.margins[::-1])
    return canvas


def resized(image: Any, height: int, width: int, resample: int | str) -> Any:
    from PIL import Image

    if (width, height) == image.size:
        return image
    if isinstance(resample, int):
        return image.resize((width, height), resample)
    pixels = np.atleast_3d(np.asarray(image))
    pixels = _bilinear(pixels, height, width) if resample == "opencv" else antialiased(pixels, height, width, resample)
    return Image.fromarray(pixels[..., 0] if image.mode == "L" else pixels)


def _bilinear(pixels: Array, height: int, width: int) -> Array:
    """Each pixel from its four neighbours alone, in OpenCV's fixed point. Pillow would smooth what it shrinks."""
    (above, below, down), (left, right, across) = _neighbours(len(pixels), height), _neighbours(pixels.shape[1], width)
    lines, places = np.unique(np.concatenate([above, below]), return_inverse=True)
    needed, across = pixels[lines], across[:, None]
    rows = (needed.take(left, 1) * (_ONE - across) + needed.take(right, 1) * across) >> 4
    down = down[:, None, None]
    mixed = ((rows[places[:height]] * (_ONE - down)) >> 16) + ((rows[places[height:]] * down) >> 16)
    return np.asarray((mixed + 2) >> 2, np.uint8)


def _neighbours(old: int, new: int) -> tuple[Array, Array, Array]:
    """For each new pixel, the old ones on either side, and the weight of the second."""
    centres = ((np.arange(new) + 0.5) * (1 / (new / old)) - 0.5).astype(np.float32)
    first = np.floor(centres)
    weights = np.rint((centres - first) * _ONE).astype(np.int32)
    return first.astype(int).clip(0, old - 1), (first.astype(int) + 1).clip(0, old - 1), weights
