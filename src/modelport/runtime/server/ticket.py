"""What a request holds of the server while it is answered: its share of the time, and its memory."""

from __future__ import annotations

import asyncio
import contextlib
import tempfile
from collections.abc import Callable
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from modelport.runtime.rpc.memory import trim_heap
from modelport.runtime.server.memory import MemoryBudget, Reservation
from modelport.runtime.server.scheduler import Account, Job, Scheduler, Work

T = TypeVar("T")

QUICK_BYTES = 16_384  # Reading or writing so many takes less time than handing them to another thread.
_BYTES_PER_TOKEN = 4096  # Parsing so many takes about as long as a model's token.
_TRIMMED_BYTES = 50_000_000

TICKET: ContextVar[Ticket] = ContextVar("ticket")


class Ticket:
    def __init__(self, scheduler: Scheduler, budget: MemoryBudget, client: str) -> None:
        self.account, self.budget = Account(client), budget
        self.body_bytes = 0
        self.cleanup = contextlib.AsyncExitStack()  # It is closed first, when the request ends.
        self._scheduler, self._memory = scheduler, Reservation(budget)
        self._reservations, self._works = [self._memory], set[Work]()
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    @property
    def reserved(self) -> int:
        return self._memory.size

    def reserve(self, more: int) -> None:
        """Hold so many more bytes until the answer has been sent, or refuse the request."""
        self._memory.resize(self._memory.size + more)

    def new_reservation(self) -> Reservation:
        self._reservations.append(reservation := Reservation(self.budget))
        return reservation

    def folder(self) -> Path:
        """A temporary folder, which lasts as long as the request."""
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="modelport-")
        return Path(self._folder.name)

    async def submit(self, work: Work) -> Any:
        self._works.add(work)
        self._scheduler.submit(work)
        try:
            await _until_done(work)
        except asyncio.CancelledError:
            work.is_abandoned = True
            raise
        self._works.discard(work)
        return work.result.result()

    async def run(self, function: Callable[[], T], tokens: int | None = None) -> T:
        """Call it in the scheduler. Without `tokens`, it takes as long as parsing the body."""
        tokens = self.body_bytes // _BYTES_PER_TOKEN if tokens is None else tokens
        result: T = await self.submit(Job(self.account, lambda _: [function()], None, tokens))
        return result

    async def read(self, function: Callable[[], T]) -> T:
        """Call something whose time grows only with the body."""
        return function() if self.body_bytes <= QUICK_BYTES else await self.run(function)

    async def close(self) -> None:
        """The memory is free only once all work has stopped."""
        try:
            await self.cleanup.aclose()
            while self._works:
                work = self._works.pop()
                work.is_abandoned = True
                await _until_done(work)
            if self._folder:
                await asyncio.to_thread(self._folder.cleanup)
            if self.reserved > _TRIMMED_BYTES:
                await asyncio.to_thread(trim_heap)
        finally:
            for reservation in self._reservations:
                reservation.resize(0)


async def _until_done(work: Work) -> None:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    work.result.add_done_callback(lambda _: loop.call_soon_threadsafe(done.set))
    await done.wait()
