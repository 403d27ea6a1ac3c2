"""This machine's NVIDIA GPU, asked of the driver itself, so that a machine without one pays nothing."""

import ctypes
import functools
from dataclasses import dataclass

from modelport.runtime.core.errors import InputError

DEVICES = ("cpu", "cuda")
_NO_DEVICE = 100
_CAPABILITY_ATTRIBUTES = (75, 76)


@dataclass(frozen=True)
class Gpu:
    """The first visible device. Where there is none, `name` is None and `missing` says why."""

    name: str | None = None
    missing: str | None = None


@functools.cache
def this_gpu() -> Gpu:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return Gpu(missing="an NVIDIA GPU: this machine has no NVIDIA driver (libcuda.so.1)")
    device, name = ctypes.c_int(), ctypes.create_string_buffer(256)
    if code := driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), 0):
        why = "sees none; check CUDA_VISIBLE_DEVICES" if code == _NO_DEVICE else f"fails with CUDA error {code}"
        return Gpu(missing=f"an NVIDIA GPU: the driver {why}")
    driver.cuDeviceGetName(name, len(name), device)
    major, minor = ctypes.c_int(), ctypes.c_int()
    for part, attribute in zip((major, minor), _CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.byref(part), attribute, device)
    return Gpu(f"{name.value.decode(errors='replace')} (compute capability {major.value}.{minor.value})")


def check_device(device: str) -> None:
    if device not in DEVICES:
        raise InputError(f'--device "{device}" is unknown. Choose cpu or cuda; CUDA_VISIBLE_DEVICES picks the GPU.')
    if device == "cuda" and (missing := this_gpu().missing):
        raise InputError(f"--device cuda needs {missing}. Use a machine with one, or --device cpu.")


def require_gpu(purpose: str) -> None:
    if missing := this_gpu().missing:
        raise InputError(f"{purpose} needs {missing}. Use a machine with one, or an artifact for the CPU.")
