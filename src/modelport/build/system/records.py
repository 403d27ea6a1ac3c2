"""Keep a dataclass in a folder, beside the files that it names, so that the folder can be moved."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

from pydantic import TypeAdapter

T = TypeVar("T")

RECORD_NAME = "record.json"


def save_record(folder: Path, record: object) -> None:
    relative = with_paths(record, lambda path: path.relative_to(folder))
    plain = TypeAdapter(type(record)).dump_python(relative, warnings=False)
    (folder / RECORD_NAME).write_text(json.dumps(plain, default=str), "utf-8")


def load_record(folder: Path, kind: type[T]) -> T:
    relative = TypeAdapter(kind).validate_python(json.loads((folder / RECORD_NAME).read_bytes()))
    return with_paths(relative, lambda path: folder / path.relative_to(Path()))


def with_paths(record: T, change: Callable[[Path], Path]) -> T:
    """With each path changed, in its dataclasses and tuples at any depth."""
    value: Any = record
    if isinstance(value, Path):
        value = change(value)
    elif isinstance(value, tuple):
        value = tuple(with_paths(item, change) for item in value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: with_paths(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        value = dataclasses.replace(value, **fields)
    return cast(T, value)
