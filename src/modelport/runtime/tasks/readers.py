"""The reader for a task's medium: modelport's own where it matches the source's processor, or else that processor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from modelport.runtime.core.signature import Signature
from modelport.runtime.tasks.audio import AudioReader
from modelport.runtime.tasks.images import ImageReader
from modelport.runtime.tasks.processor import ProcessorReader, open_saved_processor
from modelport.runtime.tasks.record import PROCESSOR, TOKENIZER, TaskRecord
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import TextReader


class Reader(Protocol):
    def read(self, items: Sequence[Any]) -> list[Row]:
        """Raises InputError for an item that is not of its medium."""


def open_reader(record: TaskRecord, assets: Path, signature: Signature) -> Reader:
    if record.medium == "text" and record.text:
        return TextReader(record.text, assets / TOKENIZER, record.feeds)
    if record.medium == "image" and record.picture:
        return ImageReader(record.picture, record.feeds)
    if record.medium == "audio" and record.sound:
        return AudioReader(record.sound, assets, record.feeds)
    return ProcessorReader(open_saved_processor(assets / PROCESSOR, record.medium), record.medium, signature)
