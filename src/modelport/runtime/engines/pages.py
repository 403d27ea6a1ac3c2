"""The memory of a paged KV cache. Sequences that begin alike share their first pages."""

from __future__ import annotations

import itertools
import mmap
import resource
from collections import deque

import numpy as np
import psutil

from modelport.runtime.core.errors import InputError

_SPARE_BYTES = 16 << 20  # Of free pages, which are kept since fresh memory is slow at first.


class PagePool:
    """Address space for as many pages as fill half of the machine's memory. Only those in use take memory."""

    def __init__(self, items: int, dtype: type[np.generic]) -> None:
        self.page_bytes = items * np.dtype(dtype).itemsize
        limits = [resource.getrlimit(each)[0] for each in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        room = min([psutil.virtual_memory().total // 2, *(each // 8 for each in limits if each > 0)])
        count = max(1, room // self.page_bytes)
        self._memory = mmap.mmap(-1, count * self.page_bytes, mmap.MAP_PRIVATE)
        self.array = np.frombuffer(self._memory, dtype).reshape(count, items)
        # Any thread may free a page at any time, so these three are changed only by calls that are atomic.
        self._spare, self._released, self._unused = deque[int](), deque[int](), itertools.count()

    def take(self) -> Page:
        for free in (self._spare, self._released):
            try:
                return Page(self, free.pop())
            except IndexError:
                continue
        if (number := next(self._unused)) >= len(self.array):
            raise InputError("The KV caches have used up their share of the memory. Generate fewer or shorter texts.")
        return Page(self, number)

    def copy_of(self, page: Page) -> Page:
        copy = self.take()
        self.array[copy.number] = self.array[page.number]
        return copy

    def free(self, number: int) -> None:
        if len(self._spare) * self.page_bytes < _SPARE_BYTES:
            self._spare.append(number)
            return
        start, end = number * self.page_bytes, (number + 1) * self.page_bytes
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)
        self._released.append(number)


class Page:
    """It goes back to its pool when no sequence has it any more. One that `is_shared` is copied before a write."""

    __slots__ = ("_pool", "is_shared", "number")

    def __init__(self, pool: PagePool, number: int) -> None:
        self._pool, self.number, self.is_shared = pool, number, False

    def __del__(self) -> None:
        self._pool.free(self.number)
