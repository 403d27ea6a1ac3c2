"""Write an answer. A large one is written a part at a time, as its client reads it."""

from collections.abc import AsyncIterator, Iterable, Iterator
from typing import Any

import numpy as np
from starlette.responses import Response, StreamingResponse

from modelport.runtime.server.ticket import TICKET
from modelport.runtime.tasks.plain import json_bytes

JSON = "application/json"
_QUICK_VALUES = 8192  # So many are written in about a millisecond.
_CHARACTERS_PER_VALUE = 32
_PART_BYTES = 1 << 19
_PART_TOKENS = 128


def reply(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    if _is_quick(data):
        return Response(json_bytes(data), status, headers, JSON)
    return StreamingResponse(in_slices(json_pieces(data)), status, headers, JSON)


async def in_slices(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    ticket, left = TICKET.get(), iter(pieces)

    def next_part() -> bytes:
        part = bytearray()
        while len(part) < _PART_BYTES and (piece := next(left, None)) is not None:
            part += piece
        return bytes(part)

    while part := await ticket.run(next_part, _PART_TOKENS):
        yield part


def json_pieces(data: Any) -> Iterator[bytes]:
    """Together they are the data's JSON."""
    if _is_quick(data) or not isinstance(data, dict | list | tuple | np.ndarray):
        yield json_bytes(data)
    elif isinstance(data, dict):
        for number, (key, value) in enumerate(data.items()):
            yield (b"," if number else b"{") + json_bytes(key) + b":"
            yield from json_pieces(value)
        yield b"}"
    elif isinstance(data, np.ndarray) and data.ndim == 1:
        for start in range(0, len(data), _QUICK_VALUES):
            yield (b"," if start else b"[") + json_bytes(data[start : start + _QUICK_VALUES])[1:-1]
        yield b"]"
    else:
        for number, value in enumerate(data):
            yield b"," if number else b"["
            yield from json_pieces(value)
        yield b"]"


def _is_quick(data: Any) -> bool:
    count, pending = 0, [data]
    while pending and count <= _QUICK_VALUES:
        part = pending.pop()
        if isinstance(part, dict | list | tuple):
            count += len(part)
            if count <= _QUICK_VALUES:
                pending += part.values() if isinstance(part, dict) else part
        elif isinstance(part, str):
            count += len(part) // _CHARACTERS_PER_VALUE
        elif isinstance(part, np.ndarray):
            count += part.size
        elif not isinstance(part, int | float | np.generic | None):  # A mask, which becomes a PNG file.
            return False
    return count <= _QUICK_VALUES
