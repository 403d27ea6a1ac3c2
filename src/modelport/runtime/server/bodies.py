"""Read a request's JSON or form. A parser holds the interpreter's lock, so what it is given is bounded first."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.server.limits import MOST_VALUES, Refused
from modelport.runtime.server.ticket import QUICK_BYTES, TICKET

M = TypeVar("M", bound=BaseModel)

_CHUNK = 1 << 18
_BYTES_PER_VALUE = 200
_BYTES_PER_CHARACTER = 5  # One emoji makes Python hold a text's every character in four.


async def parse(kind: type[M], body: bytes) -> M:
    ticket = TICKET.get()
    values = await ticket.read(lambda: _count_values(body))
    ticket.reserve(_BYTES_PER_VALUE * values + _BYTES_PER_CHARACTER * len(body))
    return await ticket.read(lambda: _validated(kind, body))


def _validated(kind: type[M], body: bytes) -> M:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:80] or "the body"
        raise InputError(f"The request is not valid: {place}: {first['msg']}.") from None


def _count_values(body: bytes) -> int:
    """By the commas and brackets outside of strings. Too many are refused."""
    count, is_in_string, carried = 0, False, b""
    for start in range(0, len(body), _CHUNK):
        check_wanted()
        chunk = (carried + body[start : start + _CHUNK]).replace(b"\\\\", b"").replace(b'\\"', b"")
        carried = b"\\" if chunk.endswith(b"\\") else b""
        pieces = chunk.split(b'"')
        outside = b"".join(pieces[is_in_string::2])
        is_in_string ^= len(pieces) % 2 == 0
        count += sum(map(outside.count, (b",", b"[", b"{")))
        if count > MOST_VALUES:
            raise Refused(413, f"The request's JSON has over {MOST_VALUES:,} values. Send less at a time.")
    return count


async def read_form(request: Request, body: bytes) -> FormData:
    """It is parsed a little at a time, and other requests go on in between."""
    require("python_multipart", "serve", "Reading a form")
    TICKET.get().reserve(len(body))
    starts = iter(range(0, len(body) + QUICK_BYTES, QUICK_BYTES))

    async def receive() -> dict[str, Any]:
        await asyncio.sleep(0)
        start = next(starts)
        return {"type": "http.request", "body": body[start : start + QUICK_BYTES], "more_body": start < len(body)}

    try:
        return await Request(request.scope, receive).form(max_files=1, max_fields=32)
    except (HTTPException, ValueError) as error:
        raise InputError(f"The form is not valid: {getattr(error, 'detail', error)}") from None
