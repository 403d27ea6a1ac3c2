"""Run a cached form. Each KV cache is bound as both input and output, so a step writes only its own positions."""

from __future__ import annotations

import contextlib
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.engines.kv_cache_names import FILLED, KEPT, WRITTEN

_SPARE = 64  # Positions.


class CachedSession:
    """With the kernels, the beams of one input may share the keys and values of its cross-attention.

    Whether this graph lets them is tried on the first such step, and `shares_keys` is None until then.
    """

    def __init__(self, session: Any, has_kernels: bool) -> None:
        self.shares_keys: bool | None = None if has_kernels else False
        self.session, (self.scores, *written) = session, session.get_outputs()
        self.inputs = {each.name: each for each in session.get_inputs()}
        self.caches = [self.inputs[each.name.removesuffix(WRITTEN)] for each in written]

    def start(self, fixed: Tensors, rows: int) -> InPlaceRun:
        return InPlaceRun(self, {name: array for name, array in fixed.items() if name in self.inputs}, rows)


class InPlaceRun:
    def __init__(self, opened: CachedSession, fixed: Tensors, rows: int) -> None:
        self._opened, self._fixed, self._rows = opened, fixed, rows
        self._binding = opened.session.io_binding()
        self._caches: Tensors = {}
        self._filled = self._capacity = 0
        self._is_trying = False

    def __call__(self, inputs: Tensors, count: int, kept: int) -> Array:
        scores = self._try_sharing(inputs, count, kept) if self._is_trying else self._run(inputs, count, kept)
        self._filled += count
        return scores

    def _try_sharing(self, inputs: Tensors, count: int, kept: int) -> Array:
        """The step runs both ways. The second writes over what the first has left in the KV cache."""
        self._is_trying, shared = False, None
        with contextlib.suppress(InputError):
            shared = self._run(inputs, count, kept)
        self._bind_fixed({name: np.broadcast_to(a, (self._rows, *a.shape[1:])) for name, a in self._fixed.items()})
        scores = self._run(inputs, count, kept)
        self._opened.shares_keys = shared is not None and np.array_equal(shared, scores)
        return scores

    def _run(self, inputs: Tensors, count: int, kept: int) -> Array:
        opened, binding = self._opened, self._binding
        if self._filled + count > self._capacity:
            self._move(np.arange(self._rows), _capacity_for(self._filled + count))
        given = inputs | {FILLED: np.array([self._filled]), KEPT: np.arange(count - kept, count)}
        given = {name: np.ascontiguousarray(array) for name, array in given.items() if name in opened.inputs}
        for name, array in given.items():
            binding.bind_cpu_input(name, array)
        *leading, vocabulary = opened.scores.shape
        scores = np.empty((*(self._rows, kept)[: len(leading)], vocabulary), np.float32)
        binding.bind_output(opened.scores.name, *memory_of(scores))
        run_bound(opened.session, binding, self._filled + count)
        return scores

    def reorder(self, rows: Array) -> None:
        if len(rows) != self._rows:
            keys = {name: array for name, array in self._fixed.items() if array.ndim == 4 and len(array) == 1}
            shared = {} if self._opened.shares_keys is False else keys
            self._is_trying = bool(shared) and self._opened.shares_keys is None
            self._fixed = {name: array if name in shared else array[rows] for name, array in self._fixed.items()}
            self._move(rows, self._capacity)
        elif (changed := np.flatnonzero(rows != np.arange(len(rows)))).size:
            for cache in self._caches.values():
                cache[changed, :, : self._filled] = cache[rows[changed], :, : self._filled]

    def read(self, name: str) -> Array:
        """The filled part of one KV cache."""
        return self._caches[name][:, :, : self._filled]

    def copy(self, length: int) -> InPlaceRun:
        copy = InPlaceRun(self._opened, self._fixed, 1)
        copy._caches, copy._filled = dict(self._caches), length
        copy._move(np.arange(1), length + _SPARE)
        return copy

    def count_bytes(self, rows: int, shared: int, length: int) -> int:
        ports = self._opened.caches
        position_bytes = sum(port.shape[1] * port.shape[3] * np.dtype(item_type(port)).itemsize for port in ports)
        return int(rows * _capacity_for(length) * position_bytes)

    def _move(self, rows: Array, capacity: int) -> None:
        """Move the keys and values to new buffers."""
        self._rows, self._capacity = len(rows), capacity
        for port in self._opened.caches:
            cache = np.zeros((len(rows), port.shape[1], capacity, port.shape[3]), item_type(port))
            if self._filled:
                cache[:, :, : self._filled] = self._caches[port.name][rows, :, : self._filled]
            self._caches[port.name] = cache
            self._binding.bind_input(port.name, *memory_of(cache))
            self._binding.bind_output(port.name + WRITTEN, *memory_of(cache))
        self._bind_fixed(self._fixed)

    def _bind_fixed(self, fixed: Tensors) -> None:
        self._fixed = {name: np.ascontiguousarray(array) for name, array in fixed.items()}
        for name, array in self._fixed.items():
            self._binding.bind_cpu_input(name, array)


def _capacity_for(length: int) -> int:
    return length * 5 // 4 + _SPARE


def item_type(port: Any) -> type[np.generic]:
    return np.float16 if "float16" in port.type else np.float32


def run_bound(session: Any, binding: Any, length: int) -> None:
    try:
        session.run_with_iobinding(binding)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise InputError(f"The artifact refuses {length} tokens: {first_line(error)}") from error


def memory_of(array: Array) -> tuple[Any, ...]:
    return "cpu", 0, array.dtype.type, array.shape, array.ctypes.data
