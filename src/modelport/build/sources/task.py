"""The task that a source offers, or that the user names for it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from modelport.build.encoders.from_task import TaskEncoder
from modelport.build.encoders.hub_files import STOCK_PREFIX, refuse_own_code
from modelport.build.encoders.processor import PROCESSOR_CONFIGS, ProcessorEncoder, load_processor
from modelport.build.sources.source import Source, TaskOffer
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.tasks.record import (
    PROCESSOR,
    AudioPreprocessing,
    BoxColumn,
    BoxFormat,
    EmbeddingSettings,
    ImagePreprocessing,
    Pooling,
    Squash,
    TaskRecord,
    task_named,
)


@dataclass(frozen=True)
class BoxDescription:
    """What a user may state of a detector's outputs. The rest is inferred. An `iou` of 1 suppresses nothing."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    columns: tuple[BoxColumn, ...] | None = None
    format: BoxFormat | None = None
    normalized: bool | None = None
    background: Annotated[int, Field(ge=-1, le=0)] | None = None
    threshold: Annotated[float, Field(ge=0, le=1)] | None = None
    iou: Annotated[float, Field(ge=0, le=1)] | None = None
    agnostic: bool | None = None
    max_detections: Annotated[int, Field(ge=1, le=1 << 30)] | None = None


@dataclass(frozen=True)
class TaskDescription:
    """What a model file's `get_task` returns, as a dict."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    name: str
    labels: Sequence[str] = ()
    outputs: Sequence[str] = ()
    scores: Squash | None = None
    tokenizer: str | Path | None = None
    picture: ImagePreprocessing | None = None
    sound: AudioPreprocessing | None = None
    pooling: Pooling | None = None
    normalize: bool = False
    boxes: BoxDescription | None = None


def add_tokenizer(source: Source, location: str) -> None:
    require("transformers", "hf", "A tokenizer")
    path = Path(location)
    name = location.removeprefix("hf:").removeprefix(STOCK_PREFIX)
    if Path(name).suffix and not path.exists() and name == location:
        raise InputError(
            f"The tokenizer {location} does not exist. Name its folder, its tokenizer.json, or hf:ORG/NAME."
        )
    name = str(path.parent) if path.is_file() else name
    refuse_own_code(name, () if location.startswith(STOCK_PREFIX) else PROCESSOR_CONFIGS)
    if path.is_file() and not path.with_name("tokenizer_config.json").is_file():
        processor = _from_file_alone(path)
    else:
        processor = load_processor(name)
    encoder = ProcessorEncoder(processor, source.encoder.labels, source.token_limit, location=name)
    if "text" not in encoder.parts:
        raise InputError(f"{location} has no tokenizer. Name a folder with a tokenizer.json, or hf:ORG/NAME.")
    source.encoder, source.assets = encoder, {**source.assets, PROCESSOR: encoder.save}


def _from_file_alone(path: Path) -> Any:
    import transformers

    try:
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(path))
    except Exception:  # The library raises plain Exception.
        raise InputError(f"{path} is not a tokenizer.json. Name that file, or the tokenizer's folder.") from None
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    return tokenizer


def add_task(source: Source, asked: str | Mapping[str, Any] | None) -> None:
    """`asked` is from the command or the call. A name there goes over the one in a model file's description."""
    if source.offer_task and not isinstance(asked, Mapping):
        source.task = source.offer_task(asked and task_named(asked))
        return
    parts = [{"name": each} if isinstance(each, str) else each for each in (source.described_task, asked) if each]
    if not all(isinstance(part, Mapping) for part in parts):
        raise InputError("get_task() has to return a task's name, or a dict that describes it.")
    given = {key: value for part in parts for key, value in part.items()}
    stated = source.stated_task
    if stated and task_named(str(given.get("name", stated["name"]))) == stated["name"]:
        _describe(source, _over(stated, given), is_asked=bool(given))
    elif parts:
        _describe(source, given, is_asked=True)


def _over(stated: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's keys go over the file's own. In `boxes`, they do so one by one."""
    merged = {**stated, **given}
    if "boxes" in stated and isinstance(given.get("boxes"), Mapping):
        merged["boxes"] = {**stated["boxes"], **given["boxes"]}
    return merged


def _describe(source: Source, given: Mapping[str, Any], is_asked: bool) -> None:
    try:
        told = TypeAdapter(TaskDescription).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "it"
        raise InputError(f"The task is not valid: {place}: {first['msg']}. Correct that key.") from None
    if told.tokenizer and not isinstance(source.encoder, ProcessorEncoder):
        add_tokenizer(source, str(told.tokenizer))
    name = task_named(told.name)
    record = TaskRecord(name, "text", tuple(told.outputs), labels=tuple(told.labels or source.encoder.labels))
    record = dataclasses.replace(record, squash=told.scores or ("none" if name == "rerank" else "softmax"))
    if problem := next(_contradictions(told, name, source), None):
        raise InputError(f"The task is not valid: {problem}.")
    if told.pooling or told.normalize:
        config = EmbeddingSettings(pooling=(told.pooling,) if told.pooling else (), normalizes=told.normalize)
        record = dataclasses.replace(record, embedding=config)
    if told.picture or told.sound:
        feeds = next(iter(source.entries.values())).parameters()[0]
        medium: Any = "image" if told.picture else "audio"
        record = dataclasses.replace(record, medium=medium, feeds=feeds, picture=told.picture, sound=told.sound)
        source.encoder = TaskEncoder(record, Path())  # Such steps have no assets.
    boxes = vars(told.boxes or BoxDescription()) | {"squash": told.scores}
    stated = {key: value for key, value in boxes.items() if value is not None}
    source.task = TaskOffer(record, is_asked=is_asked, boxes=stated)


def _contradictions(told: TaskDescription, name: str, source: Source) -> Iterator[str]:
    """What would go unused, or cannot be done, whatever the tensors are."""
    if told.sound and told.sound.frame:
        yield "its sound takes rate and normalise. Compute a spectrogram inside the model"
    if told.picture and told.sound:
        yield "it has both picture and sound. Keep the one that the model takes"
    if told.sound and (rate := source.constants.get("sample_rate")) not in (None, told.sound.rate):
        yield f"its sound has the rate {told.sound.rate}, and the model's sample_rate is {rate}. Make them equal"
    if told.labels and name in ("embed", "rerank", "answer", "generate"):
        yield f'"{name}" has no classes. Leave out labels'
    if (told.pooling or told.normalize) and name != "embed":
        yield 'only "embed" takes pooling and normalize. Leave them out'
    if name == "answer" and told.scores not in (None, "softmax"):
        yield '"answer" always takes a softmax over the tokens. Return logits, and leave out scores'
    if told.boxes and name != "detect":
        yield 'only "detect" takes boxes. Leave them out'
    if config := told.picture:
        if config.letterbox and (not config.size or config.crop):
            yield "a letterbox fits the image into size. Give size, and no crop"
        if name == "detect" and config.crop:
            yield "a crop would hide the objects near an image's edge. Give size, with or without a letterbox"
        if name == "segment" and config.letterbox:
            yield "a segmenter's masks are stretched over the whole image. Leave out letterbox"
        channels = 1 if config.channels == "L" else 3
        if {len(config.mean), len(config.std)} - {1, channels}:
            yield f"mean and std need one number, or one for each channel, and {config.channels} has {channels}"
        if 0 in (config.scale, *config.std):
            yield "scale or std is 0, which leaves nothing of the image. Correct it"
        if (config.size and config.short) or (config.long and not config.short):
            yield "its picture is resized to size, or else to short with an optional long. Give one of the two"
