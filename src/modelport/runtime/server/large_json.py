"""Parse a large body's JSON in steps. One call of a parser would hold the interpreter's lock, and stop the server."""

from typing import Any

import numpy as np
from pydantic_core import from_json

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.server.limits import MOST_VALUES, Refused

_CHUNK = 1 << 18
_LONGEST_ESCAPE = 12  # A surrogate pair.
_MOST_BYTES_PER_VALUE = 64  # Outside of strings.


def find_strings(body: bytes) -> tuple[list[int], int]:
    """The places of the quotes around its strings, and how many values it has. Too many are refused."""
    quotes, values, outside_bytes, start = list[int](), 0, 0, 0
    while start < len(body):
        check_wanted()
        chunk = body[start : start + _CHUNK].replace(b"\\\\", b"__").replace(b'\\"', b"__")
        outside = b"".join(chunk.split(b'"')[len(quotes) % 2 :: 2])
        values += sum(map(outside.count, (b",", b"[", b"{")))
        outside_bytes += len(outside)
        quotes += (start + np.flatnonzero(np.frombuffer(chunk, np.uint8) == ord('"'))).tolist()
        if max(values, len(quotes) // 4, outside_bytes // _MOST_BYTES_PER_VALUE) > MOST_VALUES:
            raise Refused(413, f"The request's JSON has over {MOST_VALUES:,} values. Send less at a time.")
        start += len(chunk) + chunk.endswith(b"\\")  # The next letter is escaped.
    return quotes, values


def parse_in_steps(body: bytes, quotes: list[int]) -> Any:
    """Each string is parsed apart, and stands in the rest as its number. Raises ValueError."""
    if len(quotes) % 2:
        raise ValueError("a string does not end")
    texts, pieces, done = list[str](), list[bytes](), 0
    for opening, closing in zip(quotes[::2], quotes[1::2], strict=True):
        pieces += [body[done:opening], b'"%d"' % len(texts)]
        texts.append(_string(body, opening + 1, closing))
        done = closing + 1
    return _with_texts(from_json(b"".join([*pieces, body[done:]])), texts)


def _string(body: bytes, start: int, end: int) -> str:
    parts = []
    while start < end:
        check_wanted()
        text, start = _first_part(body, start, end)
        parts.append(text)
    return "".join(parts)


def _first_part(body: bytes, start: int, end: int) -> tuple[str, int]:
    """A part that ends within an escape or a character is no JSON, and then one that is a little longer is."""
    for stop in range(start + _CHUNK, min(end, start + _CHUNK + _LONGEST_ESCAPE)):
        try:
            return from_json(b'"%b"' % body[start:stop]), stop
        except ValueError:
            continue
    stop = min(end, start + _CHUNK + _LONGEST_ESCAPE)
    return from_json(b'"%b"' % body[start:stop]), stop


def _with_texts(data: Any, texts: list[str]) -> Any:
    if isinstance(data, dict):
        return {texts[int(key)]: _with_texts(value, texts) for key, value in data.items()}
    if isinstance(data, list):
        return [_with_texts(value, texts) for value in data]
    return texts[int(data)] if isinstance(data, str) else data
