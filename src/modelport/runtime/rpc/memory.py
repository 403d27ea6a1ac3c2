"""How much memory a worker may take, and giving back what it has freed."""

import contextlib
import ctypes
import gc

import psutil

from modelport.runtime.system.cgroups import group_folders

MEMORY_SHARE = 0.85


def default_memory_limit() -> int:
    """Most of the machine's memory, or of the tightest control group that this process is in."""
    limits = [psutil.virtual_memory().total]
    for folder in group_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with contextlib.suppress(OSError, ValueError):  # Absent, or "max".
                limits.append(int((folder / name).read_text()))
    return int(MEMORY_SHARE * min(limits))


def give_back_memory() -> None:
    """glibc keeps what a step has freed, which would add to every later step's peak."""
    gc.collect(1)
    trim_heap()


def trim_heap() -> None:
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
