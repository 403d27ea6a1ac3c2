"""Each error as a response, in the form that the route's own clients read."""

import sys
from typing import Any

from starlette.responses import Response

from modelport.runtime.core.errors import ContextError, InputError, NanError, first_line
from modelport.runtime.server.limits import Refused
from modelport.runtime.server.responses import JSON
from modelport.runtime.tasks.plain import json_bytes

_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_CODES = {
    400: "invalid_value",
    401: "invalid_api_key",
    403: "origin_not_allowed",
    404: "not_found",
    408: "request_timeout",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    500: "internal_error",
}
_LONGEST_MESSAGE = 2000


def as_refusal(error: Exception, route: str) -> Refused:
    """What is nobody's fault but the server's goes to its log, and not to the client."""
    error.__traceback__ = error.__context__ = None  # Their frames would keep the request in memory.
    if isinstance(error, Refused):
        return error
    if isinstance(error, InputError | NanError):
        return Refused(400, str(error), "context_length_exceeded" if isinstance(error, ContextError) else None)
    print(f"error: {route}: {first_line(error)!a}", file=sys.stderr)
    return Refused(500, "The server failed on this request. Its log says why.")


def error_body(refused: Refused, path: str) -> dict[str, Any]:
    message = str(refused)[:_LONGEST_MESSAGE].encode(errors="replace").decode()
    if path == "/rerank":
        return {"error": message, "error_type": {429: "Overloaded", 500: "Backend"}.get(refused.status, "Validation")}
    if path.endswith("/rerank"):
        return {"message": message}
    if not path.startswith("/v1/"):
        return {"error": message}
    kind = "invalid_request_error" if refused.status < 500 else "server_error"
    code = refused.code or _CODES.get(refused.status)
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def refusal(refused: Refused, path: str) -> Response:
    return Response(json_bytes(error_body(refused, path)), refused.status, _ADVICE.get(refused.status), JSON)
