"""What a bundle knows of how its model generates. It is all data, kept among the bundle's constants."""

import dataclasses
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

ENCODER, DECODER, FORWARD = "encoder", "decoder", "forward"
TOKENS, LOGITS, IDS, MASK, POSITIONS = "tokens", "logits", "input_ids", "attention_mask", "position_ids"
IMAGE_ENCODER, PIXELS, IMAGE_SIZES, IMAGE_GRID = "image_encoder", "pixel_values", "image_sizes", "image_grid_thw"
IMAGE_COUNTS, IMAGE_EMBEDS, ROPE_DELTAS = "batch_num_images", "image_embeds", "rope_deltas"
IMAGE_INPUTS = (
    PIXELS,
    IMAGE_SIZES,
    IMAGE_GRID,
    IMAGE_COUNTS,
)  # What a vision-language model's processor makes of images.
SPLICED_INPUTS = IMAGE_EMBEDS, ROPE_DELTAS  # What its language model takes in their place, for each token.
ROPE_AXES = 3  # Of multimodal RoPE: time, row and column.
RULES = "decoding"  # The constant that holds the fields of Decoding.
GENERATION_CONFIG = "decoding_habits"  # And the one for GenerationConfig, which older bundles lack.
RENORMALIZE = "renormalize_logits"

_IN_FORMAT_1 = {"prompt", "stop", "pad", "max_length", "suppress", "suppress_first"}


@dataclass(frozen=True)
class Decoding:
    """Each place of `prompt` lists the tokens allowed there: one, or several to choose among, such as languages.

    A language model has none, since its caller gives the prompt. Both lengths count the prompt. `suppress_first` holds
    for the first token after it, and `last` are the tokens allowed at the length limit. Each of `biases` is added to
    the score of its sequence's last token, where the others came just before; `banned` sequences are never completed.
    The other fields are transformers' own.
    """

    prompt: Sequence[Sequence[int]]
    stop: Sequence[int]
    pad: int
    max_length: int
    suppress: Sequence[int] = ()
    suppress_first: Sequence[int] = ()
    min_length: int = 0
    last: Sequence[int] = ()
    biases: Sequence[tuple[Sequence[int], float]] = ()
    banned: Sequence[Sequence[int]] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0

    def as_constant(self) -> dict[str, Any]:
        """A later rule is written only if it does something, so that older readers can still read most bundles."""
        idle = {field.name: field.default for field in dataclasses.fields(self) if field.name not in _IN_FORMAT_1}
        return {name: value for name, value in dataclasses.asdict(self).items() if value != idle.get(name)}


@dataclass(frozen=True)
class Speech:
    """The tokens of a model that is told a language and a task. Those after `untimed` are times, `tick` seconds apart.

    `languages` has each one's code and its name. A window's first time is at most `latest_start` ticks.
    `alignment_heads` are the layer and head of each cross-attention that times words. The decoder keeps their queries
    as one more layer of its KV cache, and their weights are smoothed over `median_filter_width` ticks.
    """

    languages: dict[str, int]
    tasks: dict[str, int]
    untimed: int
    tick: float
    latest_start: int | None = None
    alignment_heads: tuple[tuple[int, int], ...] = ()
    median_filter_width: int = 7


@dataclass(frozen=True)
class ImageTokens:
    """The image encoder makes a `tile`, of channels, height and width, into so many `features` of this `width`.

    They take the places of the `token` in a prompt, in their order. With `grids`, of rows and columns, an image is
    fitted into one of those, and the features of its padding are left out. A tile's last feature then ends each line.
    The lines are shrunk if they have more features than `most_tiles` tiles have.
    If attention `is_bidirectional`, each image token sees all of its run of such tokens, which has to be read at once.

    With another `layout` than "tiles", the encoder takes a whole image of any size, and `tile` is what makes one token.
    The processor then gives a "padded" batch of images, or all their "patches" in one list. For those, `tile` counts
    the patches down, those across, and the values of each. If the model `has_mrope`, image tokens have a row and a
    column for their position.
    """

    token: int
    tile: tuple[int, int, int]
    features: int
    width: int
    grids: tuple[tuple[int, int], ...] = ()
    is_bidirectional: bool = False
    layout: Literal["tiles", "padded", "patches"] = "tiles"
    has_mrope: bool = False
    most_tiles: int = 0

    @property
    def takes_any_size(self) -> bool:
        return self.layout != "tiles"


@dataclass(frozen=True)
class GenerationConfig:
    """`defaults` are the options that the model's generation config states. `context` is the most tokens that it takes.

    The last `forced` places of the rules' prompt count as new tokens, as they do in transformers. `vocabulary` counts
    the tokens that it generates, and `input_vocabulary` those that its prompt or its encoder's input may have.

    A call that goes past one of `rope_switches` positions has other rotary frequencies, for all of its tokens. When a
    text grows past one of `cache_resets` tokens, the model drops its KV cache and reads the text again.
    Only a vision-language model has `images`.
    """

    defaults: dict[str, Any] = field(default_factory=dict)
    context: int | None = None
    vocabulary: int | None = None
    forced: int = 0
    speech: Speech | None = None
    input_vocabulary: int | None = None
    rope_switches: tuple[int, ...] = ()
    cache_resets: tuple[int, ...] = ()
    images: ImageTokens | None = None


def least_reader(entries: Container[str], constants: Mapping[str, Any]) -> int:
    """The oldest bundle format whose readers follow these rules."""
    config = constants.get(GENERATION_CONFIG)
    if isinstance(config, Mapping) and (config.get("rope_switches") or RENORMALIZE in config.get("defaults", ())):
        return 5
    if is_vision_language_model(entries, constants):
        return 5
    if is_language_model(entries, constants):
        return 3
    rules = constants.get(RULES)
    return 2 if isinstance(rules, Mapping) and rules.keys() > _IN_FORMAT_1 else 1


def is_encoder_decoder(entries: Container[str], constants: Container[str]) -> bool:
    return ENCODER in entries and DECODER in entries and RULES in constants


def is_language_model(entries: Container[str], constants: Container[str]) -> bool:
    return FORWARD in entries and RULES in constants and GENERATION_CONFIG in constants


def is_vision_language_model(entries: Container[str], constants: Container[str]) -> bool:
    return is_language_model(entries, constants) and IMAGE_ENCODER in entries


def generates(entries: Container[str], constants: Container[str]) -> bool:
    return is_encoder_decoder(entries, constants) or is_language_model(entries, constants)
