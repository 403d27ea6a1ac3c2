"""The task that a source offers, or that the user names for it."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from modelport.core.errors import InputError, require
from modelport.sources.source import Source, TaskOffer
from modelport.tasks.processor import ProcessorEncoder, load_processor
from modelport.tasks.record import PROCESSOR, PictureSteps, SoundSteps, Squash, TaskRecord, task_named
from modelport.tasks.steps_encoder import StepsEncoder


@dataclass(frozen=True)
class TaskDescription:
    """What a model file's `get_task` returns, as a dict."""

    __pydantic_config__ = ConfigDict(extra="forbid")

    name: str
    labels: Sequence[str] = ()
    outputs: Sequence[str] = ()
    scores: Squash | None = None
    tokenizer: str | Path | None = None
    picture: PictureSteps | None = None
    sound: SoundSteps | None = None


def add_tokenizer(source: Source, location: str) -> None:
    require("transformers", "hf", "A tokenizer")
    path = Path(location)
    if path.suffix and not path.exists() and not location.startswith("hf:"):
        raise InputError(
            f"The tokenizer {location} does not exist. Name its folder, its tokenizer.json, or hf:ORG/NAME."
        )
    if path.is_file() and not path.with_name("tokenizer_config.json").is_file():
        processor = _from_file_alone(path)
    else:
        processor = load_processor(str(path.parent) if path.is_file() else location.removeprefix("hf:"))
    encoder = ProcessorEncoder(processor, source.encoder.labels, source.token_limit)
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
    if parts:
        _describe(source, {key: value for part in parts for key, value in part.items()})


def _describe(source: Source, given: Mapping[str, Any]) -> None:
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
    if told.sound and told.sound.frame:
        raise InputError("A task's sound takes rate and normalise. Compute a spectrogram inside the model.")
    if told.picture or told.sound:
        feeds = next(iter(source.entries.values())).parameters()[0]
        medium: Any = "image" if told.picture else "audio"
        record = dataclasses.replace(record, medium=medium, feeds=feeds, picture=told.picture, sound=told.sound)
        source.encoder = StepsEncoder(record, Path())  # Such steps have no assets.
    source.task = TaskOffer(record, is_asked=True)
