"""Draw a detector's boxes, or a segmenter's masks, on the image that they were found in."""

import colorsys
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

_MASK_OPACITY = 0.5


def drawn(image: Any, found: Sequence[Mapping[str, Any]]) -> Any:
    from PIL import Image, ImageDraw, ImageFont

    image, captions = image.copy(), list[tuple[str, str, tuple[float, float]]]()
    for each in (each for each in found if "mask" in each):
        tint = Image.new("RGB", image.size, _colour(each["label"]))
        image.paste(tint, mask=each["mask"].point(lambda level: round(level * _MASK_OPACITY)))
        rows, columns = np.nonzero(np.asarray(each["mask"]))
        middle = len(rows) // 2  # A pixel of the mask itself, which its centre of mass need not be.
        captions.append((each["label"], each["label"], (int(columns[middle]), int(rows[middle]))))
    pen, stroke = ImageDraw.Draw(image), max(1, round(max(image.size) / 400))
    for each in sorted((each for each in found if "box" in each), key=lambda each: each["score"]):
        left, top, right, bottom = each["box"].values()
        pen.rectangle((left, top, max(left, right), max(top, bottom)), outline=_colour(each["label"]), width=stroke)
        captions.append((f"{each['label']} {each['score']:.2f}", each["label"], (left, top)))
    font = ImageFont.load_default(max(11, 8 * stroke))
    for text, label, (x, y) in captions:
        _, _, width, height = pen.textbbox((2, 1), text, font)
        x, y = max(0, min(x, image.width - width)), max(0, y - height)
        pen.rectangle((x, y, x + width + 1, y + height), fill=_colour(label))
        pen.text((x + 2, y), text, "black", font)
    return image


def _colour(label: str) -> tuple[int, ...]:
    """A label has the same colour in every image."""
    hue = zlib.crc32(label.encode(errors="replace")) / 2**32
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(hue, 0.7, 1))
