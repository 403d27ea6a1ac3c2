"""Image files, as a viewer shows them: upright, 8-bit RGB."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modelport.core.errors import InputError, require
from modelport.samples.files import decoding

if TYPE_CHECKING:
    from PIL.Image import Image

MAX_PIXELS = 120_000_000
# Pillow goes by content, not by suffix, and hands some formats to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF", "GIF", "PPM")


def read_image(path: Path) -> Image:
    require("PIL", "vision", "Reading images")
    from PIL import Image, ImageOps

    too_large = InputError(f"{path} is over the limit of {MAX_PIXELS:,} pixels. Scale it down.")
    with decoding(path, "an image"), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=_FORMATS) as image:
                if image.width * image.height > MAX_PIXELS:
                    raise too_large
                return _as_rgb(ImageOps.exif_transpose(image))
        except Image.DecompressionBombError:
            raise too_large from None


def _as_rgb(image: Image) -> Image:
    from PIL import Image

    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255 instead of scaling.
        values = np.nan_to_num(np.asarray(image, np.float32))
        is_16_bit = image.mode.startswith("I;16") or values.max() > 255
        white = 65535 if is_16_bit else 1 if image.mode == "F" and values.max() <= 1 else 255
        image = Image.fromarray(np.rint(values * (255 / white)).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:  # The colour under a transparent pixel is arbitrary.
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
