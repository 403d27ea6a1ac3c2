"""The reader for a task's medium: modelport's own where it matches the source's processor, or else that processor."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from modelport.build.encoders.encoder import Encoder
from modelport.build.encoders.processor import ProcessorEncoder, load_processor
from modelport.build.samples.read import Sample
from modelport.runtime.core.errors import InputError, is_installed
from modelport.runtime.core.signature import Signature
from modelport.runtime.tasks.audio import SoundReader, as_sound
from modelport.runtime.tasks.images import PictureReader, as_picture
from modelport.runtime.tasks.record import MEL_FILTERS, PROCESSOR, TOKENIZER, Medium, TaskRecord
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import TextReader, as_text


class Reader(Protocol):
    def read(self, items: Sequence[Any]) -> list[Row]:
        """Raises InputError for an item that is not of its medium."""


def open_reader(record: TaskRecord, assets: Path, signature: Signature) -> Reader:
    if record.medium == "text" and record.text:
        return TextReader(record.text, assets / TOKENIZER, record.feeds)
    if record.medium == "image" and record.picture:
        return PictureReader(record.picture, record.feeds)
    if record.medium == "audio" and record.sound:
        return SoundReader(record.sound, assets / MEL_FILTERS, record.feeds)
    if not is_installed("transformers"):
        raise InputError(
            "This model's processor is one that only transformers has. Install it: pip install transformers"
        )
    return ProcessorReader(ProcessorEncoder(load_processor(str(assets / PROCESSOR))), record.medium, signature)


class ProcessorReader:
    def __init__(self, encoder: Encoder, medium: Medium, signature: Signature) -> None:
        self.encoder, self._medium, self._signature = encoder, medium, signature

    def read(self, items: Sequence[Any]) -> list[Row]:
        return [self._row(item) for item in items]

    def _row(self, item: Any) -> Row:
        origin = None
        if self._medium == "image":
            item = as_picture(item)
            origin = item.height, item.width
        else:
            item = as_text(item) if self._medium == "text" else as_sound(item, self.encoder.sample_rate or 1)
        inputs = self.encoder.encode(
            Sample("an input", self._medium, item), self._signature.input_names, self._signature
        )
        is_cut, self.encoder.cut_short = bool(self.encoder.cut_short), ()
        limit = self.encoder.token_limit if self._medium == "text" else None
        note = "was cut to what the model hears" if is_cut else None
        if limit and any(array.shape[1] >= limit for array in inputs.values()):
            note = f"reaches the model's limit of {limit} tokens, and any more were cut"
        return Row({name: array[0] for name, array in inputs.items()}, origin, note)
