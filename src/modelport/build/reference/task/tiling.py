"""Find the tiling that does what a vision-language model's processor does, and hold whole chats to that processor."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.build.encoders.drawings import drawing
from modelport.build.encoders.vision_language import VisionLanguageEncoder
from modelport.build.reference.task.proposals import are_same_pixels
from modelport.build.reference.task.tiling_proposals import ENLARGEMENTS, tilings
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.generator import read_rules
from modelport.runtime.generation.image_inputs import encoder_inputs, token_grid
from modelport.runtime.generation.rules import IDS, GenerationConfig, ImageTokens
from modelport.runtime.tasks.chat import ChatTemplate
from modelport.runtime.tasks.image_chat import ANY_GRID, ImageChatEncoder, grid_name, grid_of_tokens, user_turn
from modelport.runtime.tasks.images import on_white
from modelport.runtime.tasks.record import PROCESSOR, TOKENIZER, Placeholder, TaskRecord, TextPreprocessing, Tiling
from modelport.runtime.tasks.texts import TextReader
from modelport.runtime.tasks.tiling import grid_of, tile_pixels

_SIZES = ((203, 310), (333, 250), (97, 97), (140, 601), (7, 900), (1301, 1050))
# For an image that stays whole: in tokens, the sides that are rounded, enlarged and shrunk.
_SIDES = (0.2, 0.5, 0.8, 1.5, 2.5, 3.4, 7.6, 19.5)
_MOST_ALONG = 40  # Tiles along one side.


def with_tiling(
    record: TaskRecord, encoder: VisionLanguageEncoder, constants: Mapping[str, Any], assets: Path
) -> tuple[TaskRecord, list[str]]:
    """With a warning instead, if none fits."""
    try:
        tokenizer = TextReader(TextPreprocessing(), assets / TOKENIZER, "").whole_tokenizer
        tiling = _find_tiling(encoder, read_rules(constants)[1], tokenizer, assets)
    except Exception as error:
        way_out = "For images, give generate() what the model's processor makes."
        return record, [f"The bundle cannot chat, since {first_line(error, 150).rstrip('.')}. {way_out}"]
    return dataclasses.replace(record, chats=True, tiling=tiling), []


def _find_tiling(encoder: VisionLanguageEncoder, config: GenerationConfig, tokenizer: Any, assets: Path) -> Tiling:
    """`tokenizer` is the bundle's own. Raises InputError if no tiling fits."""
    tokens = config.images
    assert tokens is not None
    if not encoder.has_chat_template:
        raise InputError("its processor has no chat template")
    images, wanted = zip(*_taken(encoder, (drawing(seed, *size) for seed, size in enumerate(_SIZES))), strict=True)
    for tiling in tilings(encoder.parts["image"], tokens):
        is_alike = all(_cuts_alike(tiling, image, tiles) for image, tiles in zip(images, wanted, strict=True))
        if is_alike and (not tiling.keeps_whole or _sizes_alike(tiling, encoder)):
            break
    else:
        raise InputError(f"modelport cannot do what {type(encoder.parts['image']).__name__} does by itself")
    if tiling.keeps_whole:
        placeholders = {ANY_GRID: _for_any_grid(_placeholder(encoder, tokenizer, tokens, images[0]), tokenizer, tokens)}
    elif tokens.grids:  # Its features are one run of tokens.
        placeholders = {ANY_GRID: Placeholder(_placeholder(encoder, tokenizer, tokens, images[0]).text)}
    else:
        examples = _image_for_each_grid(tiling)
        placeholders = {name: _placeholder(encoder, tokenizer, tokens, image) for name, image in examples.items()}
    tiling = dataclasses.replace(
        tiling, marker=encoder.marker, placeholders=placeholders, composites=_composites(encoder)
    )
    template, unbounded = ChatTemplate(assets / PROCESSOR), dataclasses.replace(config, context=None)
    for variant in (tiling, dataclasses.replace(tiling, first_tokens=_first_tokens(encoder, tokens))):
        ours = ImageChatEncoder(template, tokenizer, variant, unbounded)
        if all(_prompts_alike(ours, encoder, variant, chat) for chat in _chats(images)):
            return variant
    raise InputError("its chat template gives other inputs than in transformers")


def _taken(encoder: VisionLanguageEncoder, images: Iterable[Any]) -> Iterator[tuple[Any, list[Array]]]:
    """Each image with the processor's tiles. It may refuse a narrow one, which the bundle is free to take."""
    for image in images:
        with contextlib.suppress(ValueError, InputError):
            yield image, encoder.tiles(image)


def _sizes_alike(tiling: Tiling, encoder: VisionLanguageEncoder) -> bool:
    """For an image that stays whole: whether small ones, narrow ones and those past the limit get the same grid."""
    from PIL import Image

    side = (tiling.tile.size or (1, 1))[0]
    past = 1.1 * (math.sqrt(tiling.pixels[1]) if tiling.pixels else tiling.longest_edge) / side
    grids = *itertools.product(_SIDES, repeat=2), (0.9 * past, 1.2 * past), (0.8, min(150, past * past))
    sizes = [(math.ceil(side * rows), math.ceil(side * columns)) for rows, columns in grids]
    images = (Image.new("RGB", size[::-1]) for size in (*sizes, *_telling_sizes(tiling, side)))
    return all(
        token_grid(encoder.tokens, wanted) == grid_of_tokens(tiling, encoder.tokens, image.height, image.width)
        for image, (wanted,) in _taken(encoder, images)
    )


def _telling_sizes(tiling: Tiling, side: int) -> Iterator[tuple[int, int]]:
    """A few of the narrow images for which the other ways to enlarge them give another grid."""
    others = [each for each in ENLARGEMENTS if each != tiling.enlarges] if tiling.rule == "area" else []
    for enlarges in others:
        other = dataclasses.replace(tiling, enlarges=enlarges)
        sizes = itertools.product(range(side - 1, 3, -1), range(side, 20 * side))
        yield from itertools.islice((size for size in sizes if grid_of(other, *size) != grid_of(tiling, *size)), 3)


def _cuts_alike(tiling: Tiling, image: Any, wanted: Sequence[Array]) -> bool:
    try:
        got = tile_pixels(tiling, image)
    except InputError:
        return False
    return _are_same_tiles(got, wanted, tiling)


def _are_same_tiles(got: Sequence[Array], wanted: Sequence[Array], tiling: Tiling) -> bool:
    return len(got) == len(wanted) and all(map(are_same_pixels, got, wanted, itertools.repeat(tiling.tile)))


def _image_for_each_grid(tiling: Tiling) -> dict[str, Any]:
    """The smallest of many sizes that is cut into each."""
    high, wide = tiling.tile.size or (1, 1)
    counts = itertools.product(range(1, _MOST_ALONG + 1), repeat=2)
    sizes = [
        (int(rows * high * share), int(columns * wide * share)) for rows, columns in counts for share in (0.3, 0.75, 1)
    ]
    sizes = sorted({(max(height, 2), max(width, 2)) for height, width in sizes}, key=np.prod, reverse=True)
    smallest = {grid_name(grid_of(tiling, *size)): size for size in sizes}
    return {name: drawing(0, *size) for name, size in smallest.items()}


def _composites(encoder: VisionLanguageEncoder) -> bool:
    image = drawing(0, 40, 200)
    image.putalpha(0)
    try:
        return np.array_equal(encoder.tiles(image), encoder.tiles(on_white(image).convert("RGB")))
    except Exception:  # It takes only RGB.
        return False


def _placeholder(encoder: VisionLanguageEncoder, tokenizer: Any, tokens: ImageTokens, image: Any) -> Placeholder:
    ids = encoder.for_text([image], encoder.marker, add_special_tokens=False)[IDS][0].tolist()
    pieces, repeats = [], []
    for is_image, run in itertools.groupby(ids, lambda token: token == tokens.token):
        some = list(run)
        repeats += [len(some)] * is_image
        pieces.append(tokenizer.decode(some[:1] if is_image else some, skip_special_tokens=False))
    return Placeholder("".join(pieces), tuple(repeats))


def _for_any_grid(example: Placeholder, tokenizer: Any, tokens: ImageTokens) -> Placeholder:
    """From that of an image with several rows."""
    token = tokenizer.id_to_token(tokens.token)
    before, *between, after = example.text.split(token)
    return Placeholder(before + token + after, line_break=between[0] if between else "")


def _first_tokens(encoder: VisionLanguageEncoder, tokens: ImageTokens) -> tuple[int, ...]:
    """What the tokenizer puts before any text."""
    tokenizer = encoder.parts["text"]
    ids = tokenizer(tokenizer.convert_ids_to_tokens(tokens.token))[IDS]
    return tuple(ids[: ids.index(tokens.token)])


def _chats(images: Sequence[Any]) -> Iterator[list[dict[str, Any]]]:
    answer = {"role": "assistant", "content": [{"type": "text", "text": "Yes."}]}
    (shown_last,) = user_turn(images[2], " And\nthis? ")
    shown_last["content"].reverse()
    yield user_turn([], "Is 2 < 3? Sag's mir.")
    yield from (user_turn(image, "What is this?") for image in images[3:])
    yield [*user_turn(images[:2], "Are they alike?"), answer, shown_last]


def _prompts_alike(ours: ImageChatEncoder, theirs: VisionLanguageEncoder, tiling: Tiling, chat: Sequence[Any]) -> bool:
    got, wanted = ours.encode(chat, {}), theirs.for_chat(chat)
    if not np.array_equal(got[IDS], wanted[IDS]):
        return False
    return _are_same_tiles(encoder_inputs(theirs.tokens, got), encoder_inputs(theirs.tokens, wanted), tiling)
