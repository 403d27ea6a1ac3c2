"""What every task works with."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.generator import TokenGenerator
from modelport.runtime.tasks.chat import ChatTemplate
from modelport.runtime.tasks.chat_tokens import ChatEncoder
from modelport.runtime.tasks.image_chat import ImageChatEncoder
from modelport.runtime.tasks.json_schema import open_vocabulary
from modelport.runtime.tasks.readers import Reader
from modelport.runtime.tasks.record import (
    EMBEDDING_WEIGHTS,
    PROCESSOR,
    TOKENIZER,
    Squash,
    TaskRecord,
    TextPreprocessing,
)
from modelport.runtime.tasks.rows import Batches, Row
from modelport.runtime.tasks.texts import TextReader


@dataclass(frozen=True)
class Answer:
    """`note` says what was lost of the input, and `tokens` how many it had, if it is text.

    A transcript with times says how many `seconds` the recording has.
    """

    value: Any
    note: str | None = None
    tokens: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class TaskContext:
    record: TaskRecord
    reader: Reader
    batches: Batches
    assets: Path
    offered_generator: TokenGenerator | None = None

    @property
    def generator(self) -> TokenGenerator:
        if self.offered_generator is None:
            raise InputError(f'The task "{self.record.name}" needs a model that generates. Build the bundle again.')
        return self.offered_generator

    @functools.cached_property
    def chat_template(self) -> ChatTemplate:
        if not self.record.chats and self.generator.config.images:
            raise InputError("This bundle cannot chat, as its report says. Give generate() what the processor makes.")
        if not self.record.chats:
            raise InputError("This model has no chat template. Give it plain text to continue, as with predict.")
        return ChatTemplate(self.assets / PROCESSOR)

    @functools.cached_property
    def texts(self) -> TextReader:
        """The text reader, for a task that needs the places of tokens, or turns tokens into text."""
        if isinstance(self.reader, TextReader):
            return self.reader
        if not (self.assets / TOKENIZER).is_file():
            raise InputError(f'The task "{self.record.name}" needs a tokenizer.json, and this model has none.')
        return TextReader(TextPreprocessing(), self.assets / TOKENIZER, self.record.feeds)

    @functools.cached_property
    def chat_encoder(self) -> ChatEncoder:
        return ChatEncoder(self.chat_template, self.texts.whole_tokenizer)

    @functools.cached_property
    def image_chat_encoder(self) -> ImageChatEncoder:
        assert self.record.tiling is not None
        template, tokenizer = self.chat_template, self.texts.whole_tokenizer
        return ImageChatEncoder(template, tokenizer, self.record.tiling, self.generator.config)

    @functools.cached_property
    def vocabulary(self) -> Any:
        generator = self.generator
        return open_vocabulary(self.texts.whole_tokenizer, generator.config.vocabulary, generator.rules.stop)

    @functools.cached_property
    def embedding_weights(self) -> Tensors:
        if not (self.record.embedding and "linear" in self.record.embedding.layers):
            return {}
        with np.load(self.assets / EMBEDDING_WEIGHTS, allow_pickle=False) as file:
            return dict(file)

    def label(self, number: int) -> str:
        return self.record.labels[number] if number < len(self.record.labels) else f"LABEL_{number}"


def answers_of(rows: Sequence[Row], values: Sequence[Any]) -> list[Answer]:
    return [Answer(value, row.note) for row, value in zip(rows, values, strict=True)]


def squashed(logits: Array, squash: Squash) -> Array:
    """The scores after their softmax or sigmoid, if any, along the last axis."""
    if squash == "none":
        return logits
    with np.errstate(over="ignore"):
        if squash == "sigmoid":
            return np.asarray(1 / (1 + np.exp(-logits)))
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    return np.asarray(powers / powers.sum(-1, keepdims=True))


def check_count(name: str, value: Any) -> None:
    if value is not None and (not isinstance(value, int | np.integer) or isinstance(value, bool) or value < 1):
        raise InputError(f"{name} is {value!r}. Give a whole number of 1 or more.")
