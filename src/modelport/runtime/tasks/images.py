"""Images to tensors, with Pillow alone."""

import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.media.images import MAX_PIXELS, as_rgb, read_image
from modelport.runtime.tasks.record import ImagePreprocessing
from modelport.runtime.tasks.resizing import padded, placement, resized
from modelport.runtime.tasks.rows import Row


def as_image(item: Any) -> Any:
    """An upright RGB image of Pillow's, from a path, an image or an array."""
    require("PIL", "vision", "Reading images")
    from PIL import ImageOps

    if isinstance(item, str | os.PathLike):
        return read_image(existing_file(item, "an image"))
    return as_rgb(ImageOps.exif_transpose(in_pillow(item)))


def in_pillow(item: Any) -> Any:
    """An image or an array as an image of Pillow's, in its own mode."""
    require("PIL", "vision", "Reading images")
    from PIL import Image

    if not isinstance(item, Image.Image):
        item = Image.fromarray(_as_bytes(item))
    if not item.width or not item.height:
        raise InputError("An image has no pixels.")
    return item


def on_white(image: Any) -> Any:
    from PIL import Image

    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))


def existing_file(name: str | os.PathLike[str], what: str) -> Path:
    if not os.path.isfile(name):  # noqa: PTH113 - Path.is_file raises for a name that is too long
        raise InputError(f"This model takes {what}, and {reprlib.repr(os.fspath(name))} is not a file. Check the path.")
    return Path(name)


def check_pixels(image: Any, height: int, width: int) -> None:
    """Refuse to enlarge or pad an image to a huge size."""
    if height * width > MAX_PIXELS // 4:
        raise InputError(f"An image of {image.width} by {image.height} is too narrow for this model. Crop it.")


def _as_bytes(item: Any) -> Any:
    array = np.asarray(item) if hasattr(item, "shape") else None
    if array is None or not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (1, 3, 4))):
        given = reprlib.repr(item) if array is None else f"an array of shape {list(array.shape)}"
        raise InputError(
            f"This model takes an image: a path, or an array of [height, width, channels]. It got {given}."
        )
    if array.dtype.kind == "f" and array.min() >= 0 and array.max() <= 1:
        array = np.rint(array * 255)
    elif array.dtype.kind not in "iu" or array.min() < 0 or array.max() > 255:
        raise InputError("An image's array holds whole numbers from 0 to 255, or floats from 0 to 1.")
    return (array[..., 0] if array.shape[2:] == (1,) else array).astype(np.uint8)


class ImageReader:
    def __init__(self, config: ImagePreprocessing, feeds: str) -> None:
        self._preprocessing, self._feeds = config, feeds

    def read(self, items: Sequence[Any]) -> list[Row]:
        return [self.row_of(as_image(item)) for item in items]

    def row_of(self, image: Any) -> Row:
        """For an RGB image of Pillow's, as it is."""
        config, origin = self._preprocessing, (image.height, image.width)
        placed = placement(config, *origin) if config.letterbox else None
        height, width = placed.resized if placed else self._resized(*origin)
        check_pixels(image, height, width)
        image = image.convert("L") if config.channels == "L" else image
        image = resized(image, height, width, config.resample)
        if placed and config.letterbox:
            image = padded(image, placed, config.letterbox.fill)
        if config.crop:
            margins = [(whole - kept) / 2 for whole, kept in zip((height, width), config.crop, strict=True)]
            top, left = (round(margin) if config.rounds_crop else int(margin // 1) for margin in margins)
            image = image.crop((left, top, left + config.crop[1], top + config.crop[0]))
        planes = np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)[:: -1 if config.channels == "BGR" else 1]
        mean, std = (np.array(each, np.float32)[:, None, None] for each in (config.mean, config.std))
        pixels = (planes.astype(np.float32, order="C") * np.float32(config.scale) - mean) / std
        inputs = {self._feeds: pixels.transpose(1, 2, 0) if config.channels_last else pixels}
        return Row(inputs | {"pixel_mask": np.broadcast_to(np.int64(1), pixels.shape[1:])}, origin)

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        config, (short, long) = self._preprocessing, sorted((height, width))
        if config.size or not config.short:
            return config.size or (height, width)
        most = config.long
        wanted = most * short / long if most and long / short * config.short > most else config.short
        if round(wanted) != short:
            short, long = max(1, round(wanted)), int(wanted * long / short)
        return (short, long) if height <= width else (long, short)
