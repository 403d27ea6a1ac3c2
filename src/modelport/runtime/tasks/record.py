"""What a bundle knows of its task: how raw input becomes tensors, and what the outputs stand for. It is all data."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BeforeValidator, ConfigDict, Field, PositiveInt

from modelport.runtime.core.errors import InputError

Medium: TypeAlias = Literal["text", "image", "audio"]
Squash: TypeAlias = Literal["softmax", "sigmoid", "none"]
Pooling: TypeAlias = Literal["cls", "mean", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
EmbeddingLayer: TypeAlias = Literal["linear", "tanh", "relu", "normalize"]
TextRole: TypeAlias = Literal["query", "document"]
BoxColumn: TypeAlias = Literal["box", "score", "class", "scores", "objectness", "skip", "rest"]
BoxFormat: TypeAlias = Literal["xyxy", "cxcywh", "xywh", "yxyx"]
_Share: TypeAlias = Annotated[float, Field(ge=0, le=1)]
_Size: TypeAlias = Annotated[int, Field(ge=1, le=1 << 14)]
_Count: TypeAlias = Annotated[int, Field(ge=1, le=1 << 30)]
_STRICT = ConfigDict(extra="forbid")  # Users write these, and a misspelt step must not be left out in silence.

# Paths among a bundle's assets.
PROCESSOR = "processor"
TOKENIZER = f"{PROCESSOR}/tokenizer.json"
MEL_FILTERS = "mel_filters.npy"
VAD_MODEL, VAD_LICENSE = "vad.onnx", "vad-LICENSE.txt"
EMBEDDING_WEIGHTS = "embedding_weights.npz"

TEXT_TOWER, IMAGE_TOWER = "text", "image"  # The entries of a model with two towers.

# Each task's name, and the other names that --task takes for it.
TASKS = {
    "embed": ("feature-extraction", "sentence-similarity", "image-feature-extraction"),
    "rerank": ("text-ranking",),
    "classify": (
        "text-classification",
        "zero-shot-classification",
        "image-classification",
        "audio-classification",
        "zero-shot-image-classification",
    ),
    "entities": ("token-classification", "ner"),
    "answer": ("question-answering",),
    "detect": ("object-detection",),
    "segment": ("image-segmentation",),
    "transcribe": ("automatic-speech-recognition",),
    "generate": (
        "text-generation",
        "text2text-generation",
        "summarization",
        "translation",
        "image-to-text",
        "image-text-to-text",
    ),
}


def task_named(word: str) -> str:
    for name, others in TASKS.items():
        if word.lower() in (name, *others):
            return name
    raise InputError(f'The task "{word}" is unknown. Choose from {", ".join(TASKS)}.')


@dataclass(frozen=True)
class TextPreprocessing:
    """What is done around the tokenizer. `limit` counts tokens, the special ones too."""

    limit: _Count | None = None
    prefix: str = ""
    lower_case: bool = False
    pad_id: int = 0
    cuts_start: bool = False
    pads_to_limit: bool = False


@dataclass(frozen=True)
class Letterbox:
    """Keep an image's proportions, and pad it with `fill`: on all sides if it is `centered`, or else right and below.

    With a `stride`, it is padded only to a multiple of that. Each side is rounded to whole pixels, or down if it
    `rounds_down`. Boxes are scaled back by the one ratio, or `per_axis` by that of each rounded side.
    """

    __pydantic_config__ = _STRICT

    fill: Annotated[int, Field(ge=0, le=255)] = 114
    centered: bool = True
    upscales: bool = True
    stride: _Size | None = None
    rounds_down: bool = False
    per_axis: bool = False


def _from_flag(given: Any) -> Any:
    return ({} if given else None) if isinstance(given, bool) else given


TorchFilter = Literal["torch-bilinear", "torch-bicubic", "torch-lanczos"]


@dataclass(frozen=True)
class ImagePreprocessing:
    """Resize to `size`, or the short side to `short` and the long one to at most `long`. Then crop the centre.

    Sizes are height and width. Each value becomes (value · scale - mean) / std. `resample` is Pillow's number for a
    filter, "opencv" for that library's bilinear one, or one of torch's. With `rounds_crop`, an odd margin is rounded to
    even, as in torchvision, and otherwise down. With a `letterbox`, the image is fitted into `size`.
    """

    __pydantic_config__ = _STRICT

    size: tuple[_Size, _Size] | None = None
    short: _Size | None = None
    long: _Size | None = None
    crop: tuple[_Size, _Size] | None = None
    resample: Annotated[int, Field(ge=0, le=5)] | Literal["opencv"] | TorchFilter = 2
    rounds_crop: bool = False
    scale: float = 1 / 255
    mean: tuple[float, ...] = (0.0,)
    std: tuple[float, ...] = (1.0,)
    channels: Literal["RGB", "BGR", "L"] = "RGB"
    channels_last: bool = False
    letterbox: Annotated[Letterbox | None, BeforeValidator(_from_flag)] = None


@dataclass(frozen=True)
class Placeholder:
    """What stands for an image in a prompt. Each image token in the `text` is there as often as `repeats` says.

    An image of any size has no `repeats`. Its one token stands for all of its rows, with a `line_break` between them.
    """

    text: str
    repeats: tuple[int, ...] = ()
    line_break: str = ""


@dataclass(frozen=True)
class Patches:
    """Each has this `side`, and each of its channels once for every one of `frames`.

    Those of one token follow each other, unless they go `by_line` across the whole image.
    """

    side: _Size
    frames: _Size = 1
    by_line: bool = False


@dataclass(frozen=True)
class Tiling:
    """How a vision-language model's processor cuts an image into a grid of tiles, each of which `tile` makes a tensor.

    By the `rule` "single" it is not cut, but may first be scaled to a `longest_edge`. With a `fill`, it is then padded
    to a square of that colour: at its own size, or with a `least_side` at the tile's, where no side of it is shorter
    than that. By "longest_edge" it is scaled to that many pixels, and stretched to whole tiles. By "aspect_ratio" it is
    stretched to the closest of the `grids`, which are rows and columns, and by "best_fit" it is padded to the one that
    keeps most of it. With a `fill`, that holds only for a prompt's only image, and others are as by "single".

    By the last two rules it stays whole, and its sides are stretched to multiples of the `tile`'s. By "area" they are
    rounded, and it is scaled to lie within the `pixels`. One that is narrower than a tile may first be scaled up, and
    `enlarges` says how its other side is then rounded. By "fit" it is shrunk to the `longest_edge`, and its sides are
    rounded up. With `patches`, the model takes it as a list of those.

    The chat template writes a `marker` for an image, whose place one of the `placeholders` takes, by the name of its
    grid: "2x3", or "any". A prompt begins with the `first_tokens`, even if the template leaves them out.
    If it `composites`, an image in memory shows white where it is transparent.
    """

    tile: ImagePreprocessing
    rule: Literal["single", "longest_edge", "aspect_ratio", "best_fit", "area", "fit"] = "single"
    fill: tuple[int, int, int] | None = None
    least_side: int = 0
    longest_edge: int = 0
    grids: tuple[tuple[_Size, _Size], ...] = ()
    marker: str = ""
    placeholders: dict[str, Placeholder] = field(default_factory=dict)
    first_tokens: tuple[int, ...] = ()
    composites: bool = False
    pixels: tuple[PositiveInt, PositiveInt] | None = None
    enlarges: Literal["floor", "round"] | None = None
    patches: Patches | None = None

    @property
    def keeps_whole(self) -> bool:
        return self.rule in ("area", "fit")


@dataclass(frozen=True)
class BoxDecoding:
    """How a detector's outputs, set side by side, make a table with a row for each box.

    `columns` names its parts: four for the "box", then a "score" and a "class", or else `classes` "scores" that an
    "objectness" may scale. "skip" is one unread column, and "rest" all that follow. The `transposed` outputs have
    their boxes along the last axis. Coordinates are in pixels of the model's input, or `normalized` to 0..1.

    The class at the index `background` is no object. Boxes over the `threshold` are suppressed where their IoU with a
    better one of their class, or if `agnostic` of any class, is over `iou`. None is no suppression.
    """

    columns: tuple[BoxColumn, ...]
    format: BoxFormat
    normalized: bool
    classes: int = 0
    transposed: tuple[str, ...] = ()
    has_batch_axis: bool = True
    background: int | None = None
    threshold: _Share = 0.25
    iou: _Share | None = None
    agnostic: bool = False
    max_detections: _Count = 300


@dataclass(frozen=True)
class AudioPreprocessing:
    """Mono audio at `rate`, perhaps brought to a mean of 0 and a variance of 1.

    With a `frame`, it becomes the log-mel spectrogram of exactly `samples`, through the asset MEL_FILTERS.
    """

    __pydantic_config__ = _STRICT

    rate: _Count
    normalise: bool = False
    frame: _Size | None = None
    hop: _Size = 1
    samples: _Count = 1


@dataclass(frozen=True)
class MultiVectorSettings:
    """A query is filled up to `expansion_length` with the `expansion_token`, whose vectors count too.

    Texts of the roles in `skips_in` lose the vectors of `skipped_tokens`. A document keeps `only_tokens`, if any.
    """

    expansion_length: int = 0
    expansion_token: int = 0
    attends_to_expansion: bool = False
    skipped_tokens: tuple[int, ...] = ()
    skips_in: tuple[str, ...] = ()
    only_tokens: tuple[int, ...] = ()


@dataclass(frozen=True)
class EmbeddingSettings:
    """A model's named `prompts`, and what follows its output. The names are those of sentence-transformers.

    With `pooling`, the output is the tokens' states: each mode gives a part of a vector, which then passes the
    `layers`, whose weights are the asset EMBEDDING_WEIGHTS. Any vector is cut to `width`, and if it `normalizes` is
    last brought to length 1. A model that `skips_prompt` leaves the prompt's tokens out of its pooling.

    With `states`, the output is a vector already, for the default prompt and `width`. Only for others is the output
    of that name pooled.

    A query or a document may have its own `token_limits`. A sparse model has `active_dims`: how many of its largest
    values it keeps, or 0 for all. With `multi_vector`, a text has a vector for each token.
    """

    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str = ""
    skips_prompt: bool = False
    width: _Count | None = None
    pooling: tuple[Pooling, ...] = ()
    layers: tuple[EmbeddingLayer, ...] = ()
    normalizes: bool = False
    states: str | None = None
    token_limits: dict[TextRole, _Count] = field(default_factory=dict)
    active_dims: int | None = None
    multi_vector: MultiVectorSettings | None = None

    @property
    def is_dense(self) -> bool:
        return self.active_dims is None and self.multi_vector is None

    @property
    def takes_prompts(self) -> bool:
        """A graph that skips the prompt holds the length of the default one."""
        return bool(self.pooling) or not self.skips_prompt


@dataclass(frozen=True)
class TowerSettings:
    """`text` is the task of the text tower. A pair's logit is its cosine times the `scale`, plus the `bias`."""

    text: "TaskRecord"
    scale: float
    bias: float


@dataclass(frozen=True)
class TaskRecord:
    """Its `medium`'s preprocessing makes the input `feeds`. Without any, the saved processor does, in transformers.

    `outputs` are those that the task reads, and `squash` makes scores of them. An embedding is `pooled` over a
    sequence, if its output has one. `labels` name the classes; for a transcript they are its letters, with "" for the
    blank. Inputs may be `batched` if they have one shape, or if `padded` too, or else go one at a time. A model
    `chats` if its saved tokenizer has a chat template that modelport follows. With a `threshold`, a segmenter's
    classes do not compete: each has the pixels where its output is above that. A detector without `boxes` gives
    DETR's outputs, which are read as its pipeline reads them. With a `tiling`, a chat may have images.
    """

    name: str
    medium: Medium
    outputs: tuple[str, ...] = ()
    feeds: str = ""
    labels: tuple[str, ...] = ()
    squash: Squash = "softmax"
    pooled: Literal["mean", "first"] = "mean"
    text: TextPreprocessing | None = None
    picture: ImagePreprocessing | None = None
    sound: AudioPreprocessing | None = None
    joins: Literal["padded", "batched", "never"] = "padded"
    chats: bool = False
    embedding: EmbeddingSettings | None = None
    threshold: float | None = None
    towers: TowerSettings | None = None
    boxes: BoxDecoding | None = None
    tiling: Tiling | None = None

    @property
    def outputs_read(self) -> tuple[str, ...]:
        states = self.embedding and self.embedding.states
        return (*self.outputs, states) if states else self.outputs

    @property
    def needs_format_5(self) -> bool:
        """Whether a reader that knows no `embedding`, `threshold`, `boxes` or letterbox would give other answers."""
        settings = self.embedding or EmbeddingSettings()
        has_unread_prompt = settings.default_prompt and not self.text
        has_postprocessing = not settings.states and (settings.pooling or settings.width or settings.normalizes)
        has_new_resizing = self.picture and (self.picture.letterbox or isinstance(self.picture.resample, str))
        is_new = has_postprocessing or has_unread_prompt or not settings.is_dense or self.towers
        return bool(is_new or has_new_resizing or self.boxes) or self.threshold is not None

    @property
    def preprocessing(self) -> TextPreprocessing | ImagePreprocessing | AudioPreprocessing | None:
        return {"text": self.text, "image": self.picture, "audio": self.sound}[self.medium]
