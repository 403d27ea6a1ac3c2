"""The inputs of `modelport run`: its arguments, and the lines of stdin."""

import io
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import PurePath

from modelport.runtime.core.errors import InputError

_STDIN = 0
_NOT_TEXT = "stdin is not text in UTF-8, UTF-16 or UTF-32. Convert it to UTF-8, or give a table to --input."


def with_stdin(given: Sequence[str]) -> Iterator[str]:
    for word in given:
        yield from _stdin_lines() if word == "-" else [word]


def check_texts(given: Sequence[str]) -> None:
    """Refuse a path where a text is wanted. A plain word stays a text, whatever the current folder holds."""
    for word in given:
        looks_like_path = bool(PurePath(word).suffix) or ("/" in word and bool(word.strip("./")))
        if looks_like_path and os.path.exists(word):  # noqa: PTH110 - Path's raises on a long text
            raise InputError(
                f"{word} is a path, and this model takes text. Use --input {word} for what it holds, "
                'or give "-" and pipe in one text a line.'
            )


def _stdin_lines() -> Iterator[str]:
    """Each as soon as it arrives. Bytes that are not UTF-8 may still name a file, and are refused as a text."""
    with open(_STDIN, "rb", closefd=False) as raw:
        encoding = json.detect_encoding(raw.peek(4)[:4])
        try:
            for line in io.TextIOWrapper(raw, encoding, "surrogateescape"):
                if "\0" in line:
                    raise InputError(_NOT_TEXT)
                text = line.removeprefix("\ufeff").removesuffix("\n")  # Joined files have a mark at each seam.
                if text.strip():
                    yield text
        except UnicodeDecodeError:
            raise InputError(_NOT_TEXT) from None
