"""Stop a call that would never end, as a loop that halves a value does once that value is infinite."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any

_MOST_LINES = 300_000


@contextlib.contextmanager
def limited_lines() -> Iterator[None]:
    """Raises TimeoutError inside the Python code that runs meanwhile. Lines are counted, since a clock would vary."""
    lines = itertools.count()

    def count(frame: FrameType, event: str, argument: Any) -> Any:
        if next(lines) > _MOST_LINES:
            raise TimeoutError("the call does not end")
        return count

    before = sys.gettrace()
    sys.settrace(count)
    try:
        yield
    finally:
        sys.settrace(before)
