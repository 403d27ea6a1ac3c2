"""The images that come in a request. The server takes only their content, and never a path or a URL."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modelport.runtime.media.content import save_content
from modelport.runtime.server.costs import DECODING_BYTES
from modelport.runtime.server.limits import MOST_PIXELS, check_size
from modelport.runtime.tasks.image_chat import change_images, most_tiles
from modelport.runtime.tasks.kinds.context import TaskContext

_TILE_BYTES = 8  # For each value of a tile: it is copied once.


def checked_pixels(path: Path) -> int:
    """By the image's header, since a small file can unpack to a great deal."""
    from modelport.runtime.media.images import count_pixels

    check_size(pixels := count_pixels(path), MOST_PIXELS, "pixels in one image")
    return pixels


def save_images(context: TaskContext, chats: Sequence[Any], folder: Path) -> tuple[list[Any], int]:
    """The chats with files of ours for their images, and about the most memory that reading those takes."""
    pixels: list[int] = []

    def saved(image: Any) -> Path:
        save_content(image, path := folder / f"image {len(pixels) + 1}")
        pixels.append(checked_pixels(path))
        return path

    chats = [change_images(chat, saved) for chat in chats]
    tiling, tokens = context.record.tiling, context.generator.config.images
    assert tiling is not None and tokens is not None
    tiles = sum(most_tiles(tiling, each) for each in pixels) * math.prod(tokens.tile)
    return chats, DECODING_BYTES * max(pixels, default=0) + _TILE_BYTES * tiles
