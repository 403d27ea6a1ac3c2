"""A chat with images, as the inputs of a vision-language model."""

import math
import os
import reprlib
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import ContextError, InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.anyres import Grid, count_packed
from modelport.runtime.generation.rules import (
    IDS,
    IMAGE_COUNTS,
    IMAGE_GRID,
    IMAGE_SIZES,
    PIXELS,
    GenerationConfig,
    ImageTokens,
)
from modelport.runtime.media.content import hiding, save_content
from modelport.runtime.media.images import as_rgb
from modelport.runtime.tasks.chat import IMAGE_TYPES, ChatTemplate, as_messages, is_chat, new_marker
from modelport.runtime.tasks.chat_tokens import ChatEncoder
from modelport.runtime.tasks.images import as_image, in_pillow, on_white
from modelport.runtime.tasks.record import Tiling
from modelport.runtime.tasks.tiling import among_several, grid_of, tile_pixels

ANY_GRID = "any"
_IMAGE_KEYS = ("image", "image_url", "path", "url")
_TURNS = {"system": ("system", "user"), "user": ("user",), "assistant": ("user", "assistant")}  # A chat with each role.


def user_turn(images: Any, text: str) -> list[dict[str, Any]]:
    """A chat in which the user shows an image, or a list of them, and says this."""
    shown = [{"type": "image", "image": each} for each in (images if isinstance(images, list | tuple) else [images])]
    return [{"role": "user", "content": [*shown, {"type": "text", "text": text}]}]


def change_images(chat: Any, change: Callable[[Any], Any]) -> Any:
    """The chat with what `change` makes of each image, which transformers' and OpenAI's parts hold in several ways."""

    def part_of(part: Any) -> Any:
        if not (isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES):
            return part
        image = next((part[key] for key in _IMAGE_KEYS if part.get(key) is not None), None)
        if (image := image.get("url") if isinstance(image, Mapping) else image) is None:
            raise InputError(f'{reprlib.repr(part)} has no image. Write {{"type": "image", "image": ...}}.')
        return {"type": "image", "image": change(image)}

    def message_of(message: Any) -> Any:
        has_parts = isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        return {**message, "content": [part_of(part) for part in message["content"]]} if has_parts else message

    return [message_of(message) for message in chat] if is_chat(chat) else chat


def without_images(chat: Any) -> Any:
    return change_images(chat, lambda _: None)


def _opened(image: Any, tiling: Tiling) -> Any:
    """As in transformers, a file is turned upright and loses its alpha, and any other image is the processor's."""
    if isinstance(image, str) and image.startswith(("http://", "https://")):
        raise InputError(f"{reprlib.repr(image)} is a URL, and modelport downloads nothing. Give a path or an image.")
    if isinstance(image, bytes) or (isinstance(image, str) and image.startswith("data:")):
        with tempfile.TemporaryDirectory(prefix="modelport-") as folder, hiding(Path(folder)):
            save_content(image, path := Path(folder, "The image"))
            return as_image(path)
    if isinstance(image, str | os.PathLike):
        return as_image(image)
    image = in_pillow(image)
    has_alpha = "A" in image.getbands() or "transparency" in image.info
    return as_rgb(on_white(image) if tiling.composites and has_alpha else image)


def _shows_plain_text(template: ChatTemplate, role: str) -> bool:
    """Some templates read only lists of parts, and would leave a plain text out in silence."""
    marker, parts = new_marker(), [{"type": "text", "text": "-"}]
    chat = [{"role": each, "content": marker if each == role else parts} for each in _TURNS[role]]
    try:
        return marker in template.render(chat, {}, add_generation_prompt=False)
    except InputError:
        return False


def grid_name(grid: Grid) -> str:
    return f"{grid[0]}x{grid[1]}"


def grid_of_tokens(tiling: Tiling, tokens: ImageTokens, height: int, width: int) -> Grid:
    """For an image that stays whole. Its sides may be rounded to patches, of which a token takes several."""
    rows, columns = grid_of(tiling, height, width)
    merge = tokens.tile[1] // tiling.tile.size[0] if tokens.layout == "padded" and tiling.tile.size else 1
    return rows // merge, columns // merge


def most_tiles(tiling: Tiling, pixels: int) -> int:
    """About, for an image with so many pixels. A thumbnail is a tile, and so is each token of one that stays whole."""
    if tiling.grids:
        return 1 + max(map(math.prod, tiling.grids))
    if not tiling.keeps_whole:
        return 1 + max(math.prod(map(int, name.split("x"))) for name in tiling.placeholders)
    side = max(1, math.isqrt(pixels))
    return 2 * math.prod(grid_of(tiling, side, side))


def _as_processor_outputs(tokens: ImageTokens, parts: Sequence[Array], sizes: Sequence[tuple[int, int]]) -> Tensors:
    """From the image encoder's inputs for images of these `sizes`."""
    if tokens.layout == "tiles":
        return {PIXELS: np.stack(parts), IMAGE_SIZES: np.array(sizes)}
    if tokens.layout == "patches":
        merge, _, values = tokens.tile
        grids = [(1, merge * each.shape[0], merge * each.shape[1]) for each in parts]
        return {PIXELS: np.concatenate([each.reshape(-1, values) for each in parts]), IMAGE_GRID: np.array(grids)}
    shapes = np.array([each.shape for each in parts])
    batch = np.zeros((len(parts), *shapes.max(0)), np.float32)
    for padded, each in zip(batch, parts, strict=True):
        padded[:, : each.shape[1], : each.shape[2]] = each
    return {PIXELS: batch, IMAGE_SIZES: shapes[:, 1:]}


class ImageChatEncoder:
    def __init__(self, template: ChatTemplate, tokenizer: Any, tiling: Tiling, config: GenerationConfig) -> None:
        assert config.images is not None
        self._tiling, self._tokens, self._context = tiling, config.images, config.context
        self._needs_parts = {role for role in _TURNS if not _shows_plain_text(template, role)}
        self._image_token = tokenizer.id_to_token(config.images.token)
        self._text = ChatEncoder(template, tokenizer, (tiling.marker, self._image_token))

    def encode(self, chat: Any, variables: Mapping[str, Any]) -> Tensors:
        images: list[Any] = []
        messages = as_messages(change_images(chat, images.append), has_parts=True)
        for message in messages:
            if message["role"] in self._needs_parts and isinstance(message.get("content"), str):
                message["content"] = [{"type": "text", "text": message["content"]}]
        tiles, sizes, placeholders, counts = list[Any](), list[tuple[int, int]](), list[str](), list[int]()
        tiling = among_several(self._tiling) if images[1:] else self._tiling
        for given in images:
            check_wanted()
            image = _opened(given, tiling)
            sizes.append((image.height, image.width))
            placeholder, own = self._placeholder_for(tiling, *sizes[-1])
            placeholders.append(placeholder)
            counts += own
            if sum(counts) >= (self._context or np.inf):
                raise ContextError(
                    f"The first {len(sizes)} images take {sum(counts):,} tokens, and the model's context is "
                    f"{self._context:,}. Give fewer."
                )
            tiles += tile_pixels(tiling, image)
        ids = np.array(self._text.encode(messages, variables, placeholders), np.int64)
        if tuple(ids[: len(self._tiling.first_tokens)]) != self._tiling.first_tokens:
            ids = np.concatenate([self._tiling.first_tokens, ids])
        repeats = np.ones_like(ids)
        if (found := int((ids == self._tokens.token).sum())) != len(counts):
            raise InputError(f"The prompt has {found} image token(s), and {len(counts)} belong to images. Reword it.")
        repeats[ids == self._tokens.token] = counts
        pixels = _as_processor_outputs(self._tokens, tiles, sizes) if tiles else {}
        if tiling != self._tiling:
            pixels[IMAGE_COUNTS] = np.array([len(images)])
        return {IDS: ids.repeat(repeats)[None]} | pixels

    def _placeholder_for(self, tiling: Tiling, height: int, width: int) -> tuple[str, list[int]]:
        """The text for an image of this size, and how many times each image token in it is to be repeated."""
        grid = grid_of(tiling, height, width)
        if (placeholder := tiling.placeholders.get(ANY_GRID) or tiling.placeholders.get(grid_name(grid))) is None:
            raise InputError(f"The model's processor takes no image of {width} by {height}. Crop it.")
        if self._tokens.grids:
            return placeholder.text, [count_packed(self._tokens, None if tiling.rule == "single" else (height, width))]
        if not tiling.keeps_whole:
            return placeholder.text, list(placeholder.repeats)
        rows, columns = grid_of_tokens(tiling, self._tokens, height, width)
        repeats = [columns] * rows if placeholder.line_break else [rows * columns]
        lines = placeholder.line_break.join([self._image_token] * len(repeats))
        return placeholder.text.replace(self._image_token, lines), repeats
