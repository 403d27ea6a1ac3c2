"""Keep a dataclass in a folder, beside the files that it names, so that the folder can be moved."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter

T = TypeVar("T")

_NAME = "record.json"


def save_record(folder: Path, record: object) -> None:
    relative = _moved(record, folder, Path())
    plain = TypeAdapter(type(record)).dump_python(relative, warnings=False)
    (folder / _NAME).write_text(json.dumps(plain, default=str), "utf-8")


def load_record(folder: Path, kind: type[T]) -> T:
    relative = TypeAdapter(kind).validate_python(json.loads((folder / _NAME).read_bytes()))
    record: T = _moved(relative, Path(), folder)
    return record


def _moved(value: Any, old: Path, new: Path) -> Any:
    if isinstance(value, Path):
        return new / value.relative_to(old)
    if isinstance(value, tuple):
        return tuple(_moved(item, old, new) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: _moved(getattr(value, field.name), old, new) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
