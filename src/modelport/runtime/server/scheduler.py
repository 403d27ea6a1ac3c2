"""All of a server's work, in short slices. The request that has had the least time goes next.

A slice ends when its work returns, or at a `check_wanted` within it, where its thread then waits for another turn.
Time is shared evenly among clients, and a client's among its requests, as in weighted fair queueing: each request has
a virtual time, which starts at the clock's.
"""

from __future__ import annotations

import itertools
import math
import threading
import time
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, Self

from modelport.runtime.core.errors import first_line
from modelport.runtime.core.interruption import Abandoned, until

_SLICE = 0.01  # Seconds.
# One call of a model cannot be cut short. Past so many seconds, short work may run beside it.
_OVERDUE = 0.05
_SHORT_TOKENS = 512
_JOINED_TOKENS = 2048  # More would gain nothing, and keep the first request waiting.
_IDLE_THREADS = 4

_numbers = itertools.count()


@dataclass(eq=False)
class Account:
    """One request's virtual time."""

    client: str
    time: float = 0.0


class Work:
    """Those with the same `key` may share a slice, up to `most_joined` of their `size`.

    `tokens` says about how long it takes. It is given slices until it has a `result`.
    """

    most_joined = 64

    def __init__(self, account: Account, tokens: int, size: int = 1, key: Hashable | None = None) -> None:
        self.account, self.tokens, self.size, self.key = account, tokens, size, key
        self.result: Future[Any] = Future()
        self.is_abandoned = False
        self.number = next(_numbers)

    def run(self, batch: Sequence[Self]) -> None:
        """One slice of all in the batch, of which this is the first. What it raises fails them all."""
        raise NotImplementedError

    def fail(self, error: BaseException) -> None:
        """A traceback would keep the work's inputs in memory."""
        error.__traceback__ = error.__context__ = error.__cause__ = None
        self.result.set_exception(error if isinstance(error, Exception) else RuntimeError(first_line(error)))

    def rank(self) -> tuple[float, ...]:
        """Of those with the same virtual time, the shortest goes first."""
        if self.is_abandoned:
            return (-math.inf,)
        return self.account.time + _SLICE * min(1, self.tokens / _JOINED_TOKENS), self.number


class Job(Work):
    """One call of `function`, which takes the payloads of a batch, and gives each a result."""

    def __init__(
        self,
        account: Account,
        function: Callable[[Sequence[Any]], Sequence[Any]],
        payload: Any,
        tokens: int,
        size: int = 1,
        key: Hashable | None = None,
    ) -> None:
        super().__init__(account, tokens, size, key)
        self._function, self._payload = function, payload

    def run(self, batch: Sequence[Self]) -> None:
        try:
            results = self._function([each._payload for each in batch])
        except Exception:
            if len(batch) == 1:
                raise
            for each in batch:  # One client's bad input must not fail another's request, so each is tried alone.
                each.key = None
            return
        for each, result in zip(batch, results, strict=True):
            each.result.set_result(result)


@dataclass(eq=False)
class _Turn:
    batch: list[Work]
    started: float = field(default_factory=time.perf_counter)
    resumed: threading.Event | None = None

    def rank(self) -> tuple[float, ...]:
        ranks = [each.rank() for each in self.batch if not each.is_abandoned]
        return min(ranks, default=(-math.inf,))


class Scheduler:
    """It runs `streams` slices at a time."""

    def __init__(self, streams: int) -> None:
        self._streams, self._clock = streams, 0.0
        self._waiting: list[Work] = []
        self._paused: list[_Turn] = []
        self._running: list[_Turn] = []
        self._idle: list[SimpleQueue[_Turn]] = []
        self._lock, self._has_backlog = threading.Lock(), threading.Event()
        threading.Thread(target=self._watch, daemon=True, name="modelport-scheduler").start()

    def submit(self, work: Work) -> None:
        with self._lock:
            work.account.time = max(work.account.time, self._clock)
            self._waiting.append(work)
            self._dispatch()

    def _watch(self) -> None:
        """A slice becomes overdue without telling anyone."""
        while self._has_backlog.wait():
            time.sleep(_OVERDUE / 4)
            with self._lock:
                self._dispatch()
                if not self._waiting and not self._paused:
                    self._has_backlog.clear()

    def _dispatch(self) -> None:
        while ready := self._ready():
            best = min(ready, key=lambda each: each.rank())
            if isinstance(best, _Turn):
                self._paused.remove(best)
                self._running.append(best)
                best.started = time.perf_counter()
                assert best.resumed is not None
                best.resumed.set()
            elif best.is_abandoned:
                self._waiting.remove(best)
                best.fail(Abandoned())
            else:
                self._start(_Turn(self._take_batch(best)))
        if (self._waiting or self._paused) and not self._has_backlog.is_set():
            self._has_backlog.set()

    def _ready(self) -> list[Work | _Turn]:
        if len(self._running) < self._streams:
            return [*self._waiting, *self._paused]
        latest = time.perf_counter() - _OVERDUE
        if len(self._running) > self._streams or any(turn.started > latest for turn in self._running):
            return []
        # What could join the running work's next slice is better off waiting for that.
        keys = {turn.batch[0].key for turn in self._running} - {None}
        short = [turn for turn in self._paused if sum(each.tokens for each in turn.batch) <= _SHORT_TOKENS]
        return [*short, *(work for work in self._waiting if work.tokens <= _SHORT_TOKENS and work.key not in keys)]

    def _take_batch(self, first: Work) -> list[Work]:
        batch, size, tokens = [first], first.size, first.tokens
        alike = [] if first.key is None else [work for work in self._waiting if work.key == first.key]
        for work in sorted(alike, key=lambda each: each.rank()):
            fits = size + work.size <= first.most_joined and tokens + work.tokens <= _JOINED_TOKENS
            if fits and work is not first and not work.is_abandoned:
                batch.append(work)
                size, tokens = size + work.size, tokens + work.tokens
        taken = set(batch)
        self._waiting = [work for work in self._waiting if work not in taken]
        return batch

    def _start(self, turn: _Turn) -> None:
        self._running.append(turn)
        if not self._idle:
            self._idle.append(turns := SimpleQueue[_Turn]())
            threading.Thread(target=self._serve, args=(turns,), daemon=True, name="modelport-worker").start()
        self._idle.pop().put(turn)

    def _serve(self, turns: SimpleQueue[_Turn]) -> None:
        while self._take_turn(turns.get(), turns):
            pass

    def _take_turn(self, turn: _Turn, turns: SimpleQueue[_Turn]) -> bool:
        """Returns whether this thread stays."""
        try:
            with until(lambda: self._pause(turn)):
                turn.batch[0].run(turn.batch)
        except BaseException as error:  # A panic in a Rust library is no Exception.
            for work in turn.batch:
                if not work.result.done():
                    work.fail(error)
        with self._lock:
            self._end_slice(turn)
            self._waiting += [work for work in turn.batch if not work.result.done()]
            if stays := len(self._idle) < _IDLE_THREADS:
                self._idle.append(turns)
            self._dispatch()
        return stays

    def _pause(self, turn: _Turn) -> bool:
        """Let others go first if their turn has come. Returns whether nobody waits for this work any more."""
        if time.perf_counter() - turn.started >= _SLICE:
            turn.resumed = threading.Event()
            with self._lock:
                self._end_slice(turn)
                self._paused.append(turn)
                self._dispatch()
            turn.resumed.wait()
        return all(work.is_abandoned for work in turn.batch)

    def _end_slice(self, turn: _Turn) -> None:
        seconds = time.perf_counter() - turn.started
        begun = (work for each in (*self._running, *self._paused) for work in each.batch)
        accounts = {work.account for work in (*begun, *self._waiting)}
        requests = Counter(account.client for account in accounts)
        for work in turn.batch:
            work.account.time += seconds / len(turn.batch) * requests[work.account.client]
        self._clock = max(self._clock + seconds / len(requests), min(account.time for account in accounts))
        self._running.remove(turn)
