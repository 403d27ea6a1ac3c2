"""Listen, drop the clients that stall, and stop on a signal."""

import asyncio
import signal
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from modelport.runtime.core.errors import InputError

STALL_SECONDS = 10
GRACE_SECONDS = 20  # For the requests in hand, after a signal.
_LAST_SECONDS = 5  # For the work of those that were then dropped.
_MOST_HEADER_BYTES = 1 << 20
# A thread that computes in Python holds the interpreter's lock for so long whenever the event loop asks for it.
_SWITCH_SECONDS = 0.001


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise InputError(
            f"Cannot listen on {host} port {port}: {error.strerror}. Choose another --host or --port."
        ) from None


class _Connection(HttpToolsProtocol):
    """Uvicorn times out only a client that is silent between requests."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._header_bytes: int | None = 0  # None while a body is expected.
        self._state: object = None
        self._since = time.monotonic()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            if self._header_bytes > _MOST_HEADER_BYTES:
                self.transport.abort()

    def on_headers_complete(self) -> None:
        self._header_bytes, self._since = None, time.monotonic()
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def has_stalled(self) -> bool:
        """Whether it has for too long sent no whole request, or read nothing of its answer."""
        unsent = self.transport.get_write_buffer_size()
        is_our_turn = not unsent and self.cycle is not None and not self.cycle.response_complete
        if is_our_turn or unsent != self._state:
            self._state, self._since = unsent, time.monotonic()
        return time.monotonic() - self._since > STALL_SECONDS


class _Server(uvicorn.Server):
    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        watchdog = asyncio.ensure_future(self._drop_stalled())
        try:
            await super().serve(sockets)
        finally:
            watchdog.cancel()

    async def _drop_stalled(self) -> None:
        signalled = None
        while True:
            await asyncio.sleep(0.5)
            signalled = signalled or (time.monotonic() if self.should_exit else None)
            is_over = signalled is not None and time.monotonic() - signalled > GRACE_SECONDS - 1
            for connection in list(self.server_state.connections):
                if isinstance(connection, _Connection) and (is_over or connection.has_stalled()):
                    connection.transport.abort()


def run_app(app: ASGIApp, listening: socket.socket, on_start: Callable[[], None]) -> None:
    """Serve until SIGTERM or SIGINT, then take no new request and finish those in hand."""
    config = uvicorn.Config(
        app,
        http=_Connection,
        ws="none",
        lifespan="off",
        log_level="error",
        access_log=False,
        timeout_graceful_shutdown=GRACE_SECONDS + _LAST_SECONDS - 1,
    )
    server = _Server(config)
    for number in (signal.SIGTERM, signal.SIGINT):  # Uvicorn raises the signal again once it is done.
        signal.signal(number, server.handle_exit)
    # A reply's header and body are written apart, and the body would otherwise wait 40 ms for an acknowledgement.
    listening.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sys.setswitchinterval(_SWITCH_SECONDS)
    on_start()
    server.run([listening])
