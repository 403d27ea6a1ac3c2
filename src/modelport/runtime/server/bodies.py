"""JSON in and out."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from starlette.responses import Response

from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.plain import json_bytes

M = TypeVar("M", bound=BaseModel)


def parse(kind: type[M], body: bytes) -> M:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))[:80] or "the body"
        raise InputError(f"The request is not valid: {place}: {first['msg']}.") from None


def reply(data: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json_bytes(data), status, headers, "application/json")
