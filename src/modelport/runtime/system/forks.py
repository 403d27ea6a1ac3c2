"""What has to happen around a fork, since the child gets the runtimes' objects but none of their threads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import sys
import weakref
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")

_OMP_PAUSE_SOFT = 1

_spared: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_held_for_forks: list[list[object]] = []
_inherited_modules: set[str] = set()


def watch_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before, after_in_parent=_after_in_parent, after_in_child=_after_in_child)


def spared_in_forks(value: T) -> T:
    """A forked child never destroys `value`, whose destructor may wait for threads that only the parent has."""
    _spared[id(value)] = value
    return value


def never_destroy(value: object) -> None:
    """A global variable would not do, since the interpreter clears those as it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


def imported_before_fork(module: str) -> bool:
    return module in _inherited_modules


def _before() -> None:
    # The child drops the other threads' local variables before any hook runs there.
    _held_for_forks.append(_alive())
    _end_openmp_threads()


def _after_in_parent() -> None:
    del _held_for_forks[-1:]


def _after_in_child() -> None:
    never_destroy(_alive())
    _held_for_forks.clear()
    _inherited_modules.update(sys.modules)


def _alive() -> list[object]:
    return [reference() for reference in _spared.valuerefs()]


def _end_openmp_threads() -> None:
    """GNU OpenMP would wait for them in the child. Once they are ended, each process starts its own when needed."""
    try:
        mapped = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return
    # Wheels bring their own copies, some under names like libgomp-a34b3233.so.1.
    for library in {line.split(maxsplit=5)[-1] for line in mapped if b"/libgomp" in line}:
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(os.fsdecode(library), os.RTLD_NOLOAD).omp_pause_resource_all(_OMP_PAUSE_SOFT)
