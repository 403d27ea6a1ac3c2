"""Protobuf's text format, from plain data."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from google.protobuf.text_encoding import CEscape


@dataclass(frozen=True)
class Symbol:
    """A value of an enum, which is the one kind of word that is not quoted."""

    name: str


def to_text(message: Mapping[str, Any]) -> str:
    """A dict is a message, a list a repeated field, and a tuple a repeated number. None is left out."""
    return "".join(f"{line}\n" for line in _lines(message))


def _lines(message: Mapping[str, Any]) -> Iterator[str]:
    for key, given in message.items():
        for value in given if isinstance(given, list) else [given]:
            if isinstance(value, Mapping):
                yield from (f"{key} {{", *(f"  {line}" for line in _lines(value)), "}") if value else [f"{key} {{}}"]
            elif value is not None:
                yield f"{key}: {_scalar(value)}"


def _scalar(value: str | Symbol | int | tuple[int, ...]) -> str:
    if isinstance(value, str):
        return f'"{CEscape(value.encode(errors="replace"), as_utf8=False)}"'
    if isinstance(value, Symbol):
        return value.name
    return str(list(value)) if isinstance(value, tuple) else str(value).lower()
