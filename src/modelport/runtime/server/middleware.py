"""What every request passes: the key, the limits, the count of it, and one form for each error."""

import asyncio
import hmac
import ipaddress
import sys
import time
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse

from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.server.bodies import reply
from modelport.runtime.server.limits import Refused, ServerLimits, check_size

Handler: TypeAlias = Callable[[Request, bytes], Awaitable[Response]]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_MOST_SECONDS_TO_SEND = 60
_ADVICE = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def refusal(request: Request, status: int, message: str) -> Response:
    """An error response, in the form that the route's own clients read."""
    is_openai = request.scope["path"].startswith("/v1/")
    kind = "invalid_request_error" if status < 500 else "server_error"
    error = {"message": message, "type": kind, "param": None, "code": None} if is_openai else message
    return reply({"error": error}, status, _ADVICE.get(status))


class Middleware:
    """If it `is_private`, only programs on this machine are served, and no web page that a browser here has open."""

    def __init__(self, limits: ServerLimits, key: str | None, is_private: bool, registry: CollectorRegistry) -> None:
        self._limits, self._key, self._is_private = limits, key, is_private
        self._in_hand = 0
        self._count = Counter("modelport_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._time = Histogram(
            "modelport_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        in_hand = Gauge("modelport_requests_in_hand", "Requests waiting or running.", registry=registry)
        in_hand.set_function(lambda: self._in_hand)

    def guard(self, route: str, handler: Handler, needs_key: bool = True) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            started = time.perf_counter()
            try:
                if needs_key:
                    self._check_caller(request)
                response = await (self._admit(request, handler) if request.method == "POST" else handler(request, b""))
            except (Refused, InputError) as error:
                response = refusal(request, getattr(error, "status", 400), str(error))
            except ClientDisconnect:
                response = refusal(request, 400, "The request ended before its body did.")
            except Exception as error:
                print(f"error: {route}: {first_line(error)!a}", file=sys.stderr)
                response = refusal(request, 500, "The server failed on this request. Its log says why.")
            self._count.labels(route, response.status_code).inc()
            self._time.labels(route).observe(time.perf_counter() - started)
            return response

        return endpoint

    def _check_caller(self, request: Request) -> None:
        if self._key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self._key.encode()):
                raise Refused(401, 'The API key is missing or wrong. Send the header "Authorization: Bearer KEY".')
        elif self._is_private and "origin" in request.headers:
            raise Refused(403, "A web page may call this server only with a key. Start it with --api-key.")

    async def _admit(self, request: Request, handler: Handler) -> Response:
        """Refuse all that can be refused by its headers, before the body is read."""
        declared, most = request.headers.get("content-length", ""), self._limits.body_bytes
        check_size(int(declared) if declared.isdigit() else 0, most, "bytes")
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refused(415, "The body is compressed. Send it as it is.")
        if self._in_hand >= self._limits.queue:
            raise Refused(429, f"The server has its limit of {self._limits.queue} requests in hand. Try again soon.")
        self._in_hand += 1
        try:
            response = await _while_awaited(request, handler(request, await _read_body(request, most)))
        finally:
            self._in_hand -= 1
        if isinstance(response, StreamingResponse):
            response.body_iterator = self._holding_place(response.body_iterator)
        return response

    async def _holding_place(self, parts: AsyncIterable[Any]) -> AsyncIterator[Any]:
        self._in_hand += 1
        try:
            async for part in parts:
                yield part
        finally:
            self._in_hand -= 1


async def _while_awaited(request: Request, answer: Awaitable[Response]) -> Response:
    """The body has been read."""

    async def until_gone() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(until_gone())
    try:
        done, _ = await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        work.cancel()
        leaving.cancel()
    if work not in done:
        raise Refused(499, "The client left before its answer was ready.")
    return work.result()


async def _read_body(request: Request, most: int) -> bytes:
    """A client that stalls must not hold its place in the queue for ever."""
    body = bytearray()
    try:
        async with asyncio.timeout(_MOST_SECONDS_TO_SEND):
            async for chunk in request.stream():
                body += chunk
                check_size(len(body), most, "bytes or more")
    except TimeoutError:
        raise Refused(408, f"The body did not arrive within {_MOST_SECONDS_TO_SEND} s.") from None
    return bytes(body)
