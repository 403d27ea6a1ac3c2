"""How a run says what it is doing."""

import contextlib
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import TypeAlias

Progress: TypeAlias = Callable[[str], None]

_listener: ContextVar[Progress | None] = ContextVar("listener", default=None)


def tell(detail: str) -> None:
    """Say how far a long step has got. From a worker, this reaches the run that called it."""
    if listener := _listener.get():
        listener(detail)


@contextlib.contextmanager
def listening(listener: Progress, every: float = 0.0) -> Iterator[None]:
    """Pass on what the block tells, at most once in `every` seconds."""
    last = time.monotonic()

    def now_and_then(detail: str) -> None:
        nonlocal last
        if time.monotonic() - last >= every:
            last = time.monotonic()
            listener(detail)

    token = _listener.set(now_and_then)
    try:
        yield
    finally:
        _listener.reset(token)
