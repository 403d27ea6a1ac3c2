"""Join waiting requests into batches. None waits for company: those that come during a call share the next."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from modelport.runtime.core.interruption import until

_MOST_JOINED = 64  # Inputs. More would gain nothing, and keep the first request waiting.


@dataclass(frozen=True, eq=False)
class Waiting:
    """`run` takes the payloads of several works with one `key`, and gives each a result. With no key, it runs alone."""

    run: Callable[[Sequence[Any]], Sequence[Any]]
    key: Hashable | None
    payload: Any
    size: int
    result: Future[Any] = field(default_factory=Future)
    abandoned: threading.Event = field(default_factory=threading.Event)


class Batcher:
    def __init__(self, threads: int, note_size: Callable[[float], None]) -> None:
        self._waiting: list[Waiting] = []
        self._changed, self._note_size = threading.Condition(), note_size
        for _ in range(threads):
            threading.Thread(target=self._serve, daemon=True, name="modelport-batcher").start()

    async def submit(self, work: Waiting) -> Any:
        with self._changed:
            self._waiting.append(work)
            self._changed.notify()
        try:
            return await asyncio.wrap_future(work.result)
        except asyncio.CancelledError:
            work.abandoned.set()
            raise

    def _serve(self) -> None:
        while True:
            if batch := [work for work in self._take() if work.result.set_running_or_notify_cancel()]:
                self._run(batch)
            del batch  # Its inputs would stay in memory until the next request.

    def _take(self) -> list[Waiting]:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting)
            first, *others = self._waiting
            batch, size, self._waiting = [first], first.size, []
            for work in others:
                joins = first.key is not None and work.key == first.key and size + work.size <= _MOST_JOINED
                (batch if joins else self._waiting).append(work)
                size += work.size * joins
        return batch

    def _run(self, batch: Sequence[Waiting]) -> None:
        try:
            with until(lambda: all(work.abandoned.is_set() for work in batch)):
                results = batch[0].run([work.payload for work in batch])
        except Exception as error:
            if len(batch) == 1:
                batch[0].result.set_exception(error)
                return
            for work in batch:  # One client's bad input must not fail another's request.
                self._run([work])
            return
        self._note_size(sum(work.size for work in batch))
        for work, result in zip(batch, results, strict=True):
            work.result.set_result(result)
