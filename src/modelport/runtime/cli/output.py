"""Results go to stdout; warnings and errors go to stderr."""

import contextlib
import re
import sys
import unicodedata
import warnings
from collections.abc import Iterator

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def visible(text: str) -> str:
    """Spell out what a terminal or a browser would act on: escapes, other controls and changes of direction."""
    return "".join(
        c if c == "\n" or c.isprintable() or unicodedata.category(c) == "Zs" else repr(c)[1:-1]
        for c in _COLOUR.sub("", text).expandtabs(4)
    )


def say(text: str = "", end: str = "\n") -> None:
    print(visible(text), end=end, flush=end != "\n")


def print_error(text: str) -> None:
    print(f"error: {visible(text)}", file=sys.stderr)


def warn(text: str) -> None:
    print(f"warning: {visible(text)}", file=sys.stderr)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: warn(str(message))
        yield
