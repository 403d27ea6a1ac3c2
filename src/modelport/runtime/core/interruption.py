"""How long work learns that nobody waits for its result any more."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

_is_abandoned: ContextVar[Callable[[], bool] | None] = ContextVar("is_abandoned", default=None)


class Abandoned(Exception):
    pass


def check_wanted() -> None:
    """Call it between the steps of long work. It raises if nobody waits any more, and in a server lets others run."""
    if (is_abandoned := _is_abandoned.get()) and is_abandoned():
        raise Abandoned


@contextlib.contextmanager
def until(is_abandoned: Callable[[], bool]) -> Iterator[None]:
    token = _is_abandoned.set(is_abandoned)
    try:
        yield
    finally:
        _is_abandoned.reset(token)
