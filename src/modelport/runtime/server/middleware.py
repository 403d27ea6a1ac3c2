"""What every request passes: the key, the limits, its ticket, and the count of it."""

import asyncio
import contextlib
import hmac
import ipaddress
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from typing import TypeAlias

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from modelport.runtime.server.connections import STALL_SECONDS
from modelport.runtime.server.limits import Refused, ServerLimits, check_size
from modelport.runtime.server.memory import MemoryBudget
from modelport.runtime.server.refusals import as_refusal, refusal
from modelport.runtime.server.scheduler import Scheduler
from modelport.runtime.server.ticket import TICKET, Ticket

Handler: TypeAlias = Callable[[Request, bytes], Awaitable[Response]]

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_MOST_SECONDS_TO_SEND = 60
_LEAST_BYTES = 1 << 18  # What any request takes, with its connection's buffers.
_LEFT = 499  # The status that is counted when a client leaves before its answer is whole.


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


@dataclass(frozen=True)
class Access:
    """If it `is_private`, only programs on this machine are served, and of web pages only those from `origins`."""

    key: str | None
    is_private: bool
    origins: Collection[str] = ()

    def check(self, request: Request) -> None:
        if self.key is not None:
            scheme, _, given = request.headers.get("authorization", "").partition(" ")
            if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), self.key.encode()):
                raise Refused(401, 'The API key is missing or wrong. Send the header "Authorization: Bearer KEY".')
        elif self.is_private and request.headers.get("origin") not in (None, *self.origins):
            raise Refused(403, "This web page may not call the server. Start that with --allow-origin or --api-key.")


class Middleware:
    def __init__(self, limits: ServerLimits, access: Access, scheduler: Scheduler, registry: CollectorRegistry) -> None:
        self._limits, self._access, self._scheduler = limits, access, scheduler
        self._budget, self._in_hand = MemoryBudget(limits.memory_bytes), 0
        self._count = Counter("modelport_requests", "Requests answered.", ["route", "status"], registry=registry)
        self._time = Histogram(
            "modelport_request_seconds", "Time to answer.", ["route"], buckets=_SECONDS, registry=registry
        )
        in_hand = Gauge("modelport_requests_in_hand", "Requests waiting or running.", registry=registry)
        in_hand.set_function(lambda: self._in_hand)
        reserved = Gauge("modelport_memory_reserved_bytes", "What those have reserved.", registry=registry)
        reserved.set_function(lambda: self._budget.reserved)

    async def answer(self, endpoint: "Endpoint", request: Request, send: Send) -> None:
        started = time.perf_counter()
        try:
            if endpoint.needs_key:
                self._access.check(request)
            if request.method == "POST":
                status = await self._admit(endpoint, request, send)
            else:
                status = await _send(await endpoint.handler(request, b""), send)
        except ClientDisconnect:
            status = _LEFT
        except Exception as error:
            status = await _send(refusal(as_refusal(error, endpoint.route), request.scope["path"]), send)
        self._count.labels(endpoint.route, status).inc()
        self._time.labels(endpoint.route).observe(time.perf_counter() - started)

    async def _admit(self, endpoint: "Endpoint", request: Request, send: Send) -> int:
        """Refuse all that can be refused by its headers, before the body is read."""
        declared = request.headers.get("content-length", "")
        check_size(int(declared) if declared.isdigit() else 0, self._limits.body_bytes, "bytes")
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refused(415, "The body is compressed. Send it as it is.")
        if self._in_hand >= self._limits.queue:
            raise Refused(429, f"The server has its limit of {self._limits.queue} requests in hand. Try again soon.")
        ticket = Ticket(self._scheduler, self._budget, request.client.host if request.client else "")
        token = TICKET.set(ticket)
        self._in_hand += 1
        try:
            ticket.reserve(_LEAST_BYTES)
            chunks = await _read_body(request, ticket, self._limits.body_bytes)
            return await _while_awaited(request, _respond(endpoint, request, chunks, send))
        finally:
            TICKET.reset(token)
            try:
                await ticket.close()
            finally:
                self._in_hand -= 1


@dataclass(frozen=True)
class Endpoint:
    """One route, as an ASGI application."""

    middleware: Middleware
    route: str
    handler: Handler
    needs_key: bool = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.middleware.answer(self, Request(scope, receive), send)


async def _respond(endpoint: Endpoint, request: Request, chunks: list[bytes], send: Send) -> int:
    body = await TICKET.get().read(lambda: b"".join(chunks))
    chunks.clear()
    try:
        response = await endpoint.handler(request, body)
    except Exception as error:
        response = refusal(as_refusal(error, endpoint.route), request.scope["path"])
    return await _send(response, send)


async def _send(response: Response, send: Send) -> int:
    await send({"type": "http.response.start", "status": response.status_code, "headers": response.raw_headers})
    if not isinstance(response, StreamingResponse):
        await send({"type": "http.response.body", "body": response.body})
        return response.status_code
    async with contextlib.aclosing(response.body_iterator) as parts:  # type: ignore[type-var]
        async for part in parts:
            await send({"type": "http.response.body", "body": part, "more_body": True})
    await send({"type": "http.response.body", "body": b""})
    return response.status_code


async def _while_awaited(request: Request, answer: Awaitable[int]) -> int:
    """The body has been read. All work for it stops if its client leaves."""

    async def until_gone() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    work, leaving = asyncio.ensure_future(answer), asyncio.ensure_future(until_gone())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        if work.cancel():
            await asyncio.wait([work])
    return _LEFT if work.cancelled() else work.result()


async def _read_body(request: Request, ticket: Ticket, most: int) -> list[bytes]:
    """A client that stalls must not hold its place in the queue."""
    chunks, now = [], asyncio.get_running_loop().time
    deadline = now() + _MOST_SECONDS_TO_SEND
    try:
        async with asyncio.timeout(STALL_SECONDS) as timeout:
            async for chunk in request.stream():
                ticket.body_bytes += len(chunk)
                check_size(ticket.body_bytes, most, "bytes or more")
                ticket.reserve(2 * len(chunk))
                chunks.append(chunk)
                timeout.reschedule(min(deadline, now() + STALL_SECONDS))
    except TimeoutError:
        raise Refused(
            408, f"The body stopped for {STALL_SECONDS} s, or did not arrive within {_MOST_SECONDS_TO_SEND} s."
        ) from None
    return chunks
