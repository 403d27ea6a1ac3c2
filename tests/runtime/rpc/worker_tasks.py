"""Tasks for the worker tests, in a module that a worker can import."""

from __future__ import annotations

import ctypes
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelport.runtime.core import errors

_remembered: list[str] = []


@dataclass(frozen=True)
class Parcel:
    path: Path
    shape: tuple[int | str, ...]
    scores: dict[int, float]
    extras: dict[str, Any]


def echo(parcel: Parcel, *, times: int = 1) -> tuple[Parcel, ...]:
    assert isinstance(parcel.path, Path) and isinstance(parcel.shape, tuple)
    return (parcel,) * times


def reverse(text: str) -> str:
    return text[::-1]


def remember(*, word: str | None = None) -> list[str]:
    _remembered.extend([word] if word else [])
    return _remembered


def shout(natively: bool) -> None:
    print("from python")
    if natively:
        os.write(1, b"from native code\n" * 20_000)


def fail(kind: str) -> None:
    raise {"KeyError": KeyError, "SystemExit": SystemExit, "OSError": OSError, **vars(errors)}[kind]("first\nsecond")


def die(how: str) -> None:
    print("last words")
    {"segfault": lambda: ctypes.string_at(0), "abort": os.abort, "exit": lambda: os._exit(3)}[how]()


def sleep(seconds: float) -> None:
    time.sleep(seconds)


def hoard(megabytes: int) -> None:
    held = b"x" * (megabytes << 20)
    time.sleep(30)
    del held


def hold_the_gil_beside_a_child() -> None:
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(60)"])
    print(os.getpid(), child.pid)
    ctypes.PyDLL(None).sleep(60)
