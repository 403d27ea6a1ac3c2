"""Hash plain data."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any


def digest(*parts: object) -> str:
    """A hash that is the same in every process. A path counts by its name, and a dict's order does not count."""
    return hashlib.sha256(json.dumps(_canonical(parts)).encode()).hexdigest()[:32]


def _canonical(value: Any) -> Any:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_canonical(item) for item in value]
    if isinstance(value, Mapping):
        return {"dict": sorted(json.dumps(_canonical(item)) for item in value.items())}
    if isinstance(value, set | frozenset):
        return {"set": sorted(json.dumps(_canonical(item)) for item in value)}
    if isinstance(value, PurePath):
        return {"path": value.as_posix()}
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return {"class": type(value).__qualname__, "fields": _canonical(fields)}
    raise TypeError(f"a {type(value).__name__} has no stable hash")
