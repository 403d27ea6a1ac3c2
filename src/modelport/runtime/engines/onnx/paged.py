"""Run a paged form. Generations of any lengths can share a call, since each row has its own pages."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.kv_cache_names import FILLED, KEPT, LENGTHS, PAGE_POSITIONS, PAGE_TABLE, POOL
from modelport.runtime.engines.onnx.kv_cache import item_type, memory_of, run_bound
from modelport.runtime.engines.pages import Page, PagePool

_MASK = "attention_mask"


class PagedSession:
    def __init__(self, session: Any) -> None:
        self._session, (self._scores,) = session, session.get_outputs()
        self._inputs = {each.name: each for each in session.get_inputs()}

    @functools.cached_property
    def pool(self) -> PagePool:
        return PagePool(self._inputs[POOL].shape[1], item_type(self._inputs[POOL]))

    def start(self, fixed: Tensors, rows: int) -> PagedRun:
        return PagedRun(self, self.pool, [[] for _ in range(rows)])

    def run(self, pool: PagePool, inputs: Tensors, rows: int, kept: int, length: int) -> Array:
        binding = self._session.io_binding()
        given = {name: np.ascontiguousarray(array) for name, array in inputs.items() if name in self._inputs}
        for name, array in given.items():
            binding.bind_cpu_input(name, array)
        binding.bind_input(POOL, *memory_of(pool.array))
        scores = np.empty((rows, kept, self._scores.shape[-1]), np.float32)
        binding.bind_output(self._scores.name, *memory_of(scores))
        run_bound(self._session, binding, length)
        return scores


class PagedRun:
    """One generation's KV cache: a list of pages for each of its rows."""

    def __init__(self, opened: PagedSession, pool: PagePool, rows: list[list[Page]], filled: int = 0) -> None:
        self._opened, self._rows, self._filled = opened, rows, filled
        self.pool = pool

    def __call__(self, inputs: Tensors, count: int, kept: int) -> Array:
        return self.call_together([self], inputs, count, kept)

    def call_together(self, runs: Sequence[Self], inputs: Tensors, count: int, kept: int) -> Array:
        for run in runs:
            run._make_room(count)
        rows = [pages for run in runs for pages in run._rows]
        table = np.zeros((len(rows), max(map(len, rows))), np.int64)
        for numbers, pages in zip(table, rows, strict=True):
            numbers[: len(pages)] = [page.number for page in pages]
        lengths = np.array([run._filled + count for run in runs for _ in run._rows])
        longest = inputs[_MASK].shape[1]  # To the rest of the graph, the rows are padded on the left.
        own = {PAGE_TABLE: table, LENGTHS: lengths, FILLED: np.array([longest - count])}
        own[KEPT] = np.arange(count - kept, count)
        scores = self._opened.run(self.pool, inputs | own, len(rows), kept, longest)
        for run in runs:
            run._filled += count
        return scores

    def _make_room(self, count: int) -> None:
        last, is_partial = divmod(self._filled, PAGE_POSITIONS)
        for pages in self._rows:
            if is_partial and pages[last].is_shared:
                pages[last] = self.pool.copy_of(pages[last])
            while len(pages) * PAGE_POSITIONS < self._filled + count:
                pages.append(self.pool.take())

    def reorder(self, rows: Array) -> None:
        uses = np.bincount(rows)
        self._rows = [self._shared(row, self._filled) if uses[row] > 1 else self._rows[row] for row in rows.tolist()]

    def copy(self, length: int) -> PagedRun:
        return PagedRun(self._opened, self.pool, [self._shared(0, length)], length)

    def _shared(self, row: int, length: int) -> list[Page]:
        pages = self._rows[row][: _count_pages(length)]
        for page in pages:
            page.is_shared = True
        return pages

    def count_bytes(self, rows: int, shared: int, length: int) -> int:
        common = shared // PAGE_POSITIONS
        return (common + rows * (_count_pages(length) - common)) * self.pool.page_bytes


def _count_pages(positions: int) -> int:
    return -(-positions // PAGE_POSITIONS)
