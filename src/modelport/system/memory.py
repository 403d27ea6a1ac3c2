"""How much memory a worker may take, and giving back what it has freed."""

from __future__ import annotations

import contextlib
import ctypes
import gc
from pathlib import Path

import psutil

MEMORY_SHARE = 0.85


def default_memory_limit() -> int:
    """Most of the machine's memory, or of the tightest control group that this process is in."""
    limits = [psutil.virtual_memory().total]
    for file in _cgroup_limit_files():
        with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
            limits.append(int(file.read_text()))
    return int(MEMORY_SHARE * min(limits))


def _cgroup_limit_files() -> list[Path]:
    files: list[Path] = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if controllers in ("", "memory"):
                group = Path(name.lstrip("/"))
                limit = "memory.limit_in_bytes" if controllers else "memory.max"
                files += [Path("/sys/fs/cgroup", controllers, level, limit) for level in (group, *group.parents)]
    return files


def give_back_memory() -> None:
    """glibc keeps what a step has freed, which would add to every later step's peak."""
    gc.collect(1)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
