"""Image files, upright and in 8-bit RGB."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.tensors import Array
from modelport.runtime.media.decoding import decoding

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 120_000_000
_DECODER_BYTES_PER_PIXEL = 16
# Pillow goes by content, and hands some formats to outside programs. These are read under any image's suffix, and
# the others only under their own.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM", "AVIF", "JPEG2000")


def read_image(path: Path) -> Image:
    require("PIL", "vision", "Reading images")
    from PIL import Image, ImageOps

    too_large = InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    pixels = 0
    with decoding(path, "an image"), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=_formats(path)) as image:
                pixels = image.width * image.height
                if pixels > MAX_PIXELS:
                    raise too_large
                return as_rgb(ImageOps.exif_transpose(image))
        except Image.DecompressionBombError:
            raise too_large from None
        except (OSError, RuntimeError) as error:
            # WebP allocates before it tells its size.
            _check_memory(MAX_PIXELS if "could not create decoder" in str(error) else pixels)
            raise


def count_pixels(path: Path) -> int:
    """The pixels by the file's header. 0 for what is no image, which `read_image` will refuse."""
    require("PIL", "vision", "Reading images")
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=_formats(path)) as image:
            return image.width * image.height
    except Image.DecompressionBombError:
        return MAX_PIXELS
    except Exception:
        return 0


def _check_memory(pixels: int) -> None:
    """Decoders report a failed allocation as broken data. Asking for as much again raises MemoryError."""
    np.empty(pixels * _DECODER_BYTES_PER_PIXEL, np.uint8)


def _formats(path: Path) -> list[str]:
    from PIL import Image

    own = Image.registered_extensions().get(path.suffix.lower(), "")
    return [name for name in (*_FORMATS, own) if name in Image.OPEN]


def _white(mode: str, values: Array) -> int:
    """A file does not say which value is white. Resizing and filtering leave floats that overshoot it."""
    largest = values[np.isfinite(values)].max(initial=0)
    if mode == "F":
        return 1 if largest <= 4 else 255 if largest <= 2 * 255 else 65535
    return 65535 if mode.startswith("I;16") or largest > 255 else 255


def as_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255 instead of scaling.
        values = np.asarray(image, np.float32)
        scaled = np.nan_to_num(values * (255 / _white(image.mode, values)))
        image = Image.fromarray(np.rint(scaled).clip(0, 255).astype(np.uint8))
    if image.mode == "P":  # Pillow would warn that a palette's transparency is lost.
        image = image.convert("RGBA")
    return image.convert("RGB")  # Alpha is dropped, as in transformers' pipelines and torchvision's loaders.
