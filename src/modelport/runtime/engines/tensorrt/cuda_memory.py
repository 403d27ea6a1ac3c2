"""Streams and device buffers, through NVIDIA's Python bindings of the CUDA runtime."""

import math
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from cuda.bindings import runtime

from modelport.runtime.core.errors import StepError
from modelport.runtime.core.tensors import Array

_ALIGNMENT = 256  # What TensorRT asks of every tensor's address.


def checked(result: tuple[Any, ...]) -> Any:
    """Each call of the bindings returns its status, and then its value if it has one."""
    if result[0] != runtime.cudaError_t.cudaSuccess:
        raise StepError(f"CUDA failed with {result[0].name}")
    return result[1] if result[1:] else None


def host_array(shape: Sequence[int], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(size + _ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    array: Array = raw[start : start + size].view(dtype).reshape(shape)
    return array


class CudaStream:
    """A CUDA stream, which belongs to the device that was current when it was made."""

    def __init__(self) -> None:
        self._device = checked(runtime.cudaGetDevice())
        self._stream = checked(runtime.cudaStreamCreateWithFlags(runtime.cudaStreamNonBlocking))
        self.handle = int(self._stream)
        weakref.finalize(self, runtime.cudaStreamDestroy, self._stream)

    def select_device(self) -> None:
        """The current device is a setting of each thread."""
        checked(runtime.cudaSetDevice(self._device))

    def upload(self, array: Array, address: int) -> None:
        self._copy(address, array.ctypes.data, array.nbytes, runtime.cudaMemcpyKind.cudaMemcpyHostToDevice)

    def download(self, address: int, array: Array) -> None:
        self._copy(array.ctypes.data, address, array.nbytes, runtime.cudaMemcpyKind.cudaMemcpyDeviceToHost)

    def wait(self) -> None:
        checked(runtime.cudaStreamSynchronize(self._stream))

    def _copy(self, target: int, source: int, size: int, kind: Any) -> None:
        if size:
            checked(runtime.cudaMemcpyAsync(target, source, size, kind, self._stream))


class Buffer:
    """Device memory that only grows, since allocating it waits for the whole device."""

    def __init__(self) -> None:
        self.address, self._size = 0, 0
        self._free: Any = lambda: None

    def reserve(self, size: int) -> int:
        size = max(size, 1)  # An empty tensor needs an address too.
        if size > self._size:
            self._free()
            self._size = 0
            self.address, self._size = int(checked(runtime.cudaMalloc(size))), size
            self._free = weakref.finalize(self, runtime.cudaFree, self.address)
        return self.address
