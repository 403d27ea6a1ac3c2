"""Made-up images of shapes and letters, about which a vision-language model has something to say."""

from typing import Any

import numpy as np

from modelport.runtime.core.errors import require

_WORDS = ("OPEN", "42", "Exit 7", "Sale!", "north", "3 + 4")


def drawing(seed: int, height: int, width: int) -> Any:
    require("PIL", "vision", "A vision-language model")
    from PIL import Image, ImageDraw

    random = np.random.default_rng(seed)
    background = Image.fromarray(random.integers(96, 256, (2, 2, 3), np.uint8))
    image = background.resize((width, height), Image.Resampling.BILINEAR)
    draw = ImageDraw.Draw(image)
    for shape in (draw.rectangle, draw.ellipse, draw.ellipse):
        left, top, wide, high = (random.uniform(0.1, 0.5, 4) * (width, height, width, height)).tolist()
        shape((left, top, left + wide, top + high), tuple(random.integers(0, 256, 3).tolist()))
    draw.text((width // 20, height // 20), _WORDS[seed % len(_WORDS)], "black", font_size=8 + min(image.size) // 6)
    return image
