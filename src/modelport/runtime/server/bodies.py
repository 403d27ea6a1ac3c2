"""Read a request's JSON or form. The memory for what they become is reserved first."""

import asyncio
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.datastructures import FormData
from starlette.exceptions import HTTPException
from starlette.requests import Request

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.server.large_json import find_strings, parse_in_steps
from modelport.runtime.server.ticket import QUICK_BYTES, TICKET

M = TypeVar("M", bound=BaseModel)

_WHOLE_BYTES = 1 << 20  # So many are parsed in one call.
_BYTES_PER_VALUE = 200
_BYTES_PER_CHARACTER = 5  # One emoji makes Python hold a text's every character in four.


async def parse(kind: type[M], body: bytes) -> M:
    ticket = TICKET.get()
    if len(body) <= QUICK_BYTES:
        ticket.reserve(_BYTES_PER_VALUE * len(body) // 2)
        return _validated(kind, body, [])
    quotes, values = await ticket.run(lambda: find_strings(body))
    ticket.reserve(_BYTES_PER_VALUE * values + _BYTES_PER_CHARACTER * len(body))
    return await ticket.run(lambda: _validated(kind, body, quotes))


def _validated(kind: type[M], body: bytes, quotes: list[int]) -> M:
    try:
        if len(body) <= _WHOLE_BYTES:
            return kind.model_validate_json(body)
        return kind.model_validate(parse_in_steps(body, quotes))
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:80] or "the body"
        raise InputError(f"The request is not valid: {place}: {first['msg']}.") from None
    except ValueError as error:
        raise InputError(f"The request is not valid: Invalid JSON: {str(error).partition(' at line')[0]}.") from None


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
