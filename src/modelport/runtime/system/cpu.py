"""This machine's processor: timings and 8-bit arithmetic both depend on it."""

import contextlib
import functools
import os
import platform
from dataclasses import dataclass
from pathlib import Path

import psutil

from modelport.runtime.system.cgroups import cpu_quota

# The instruction sets that change which kernels run, and so what they compute.
_FEATURES = (
    "avx2", "avx512f", "avx512_vnni", "avx_vnni", "avx512_bf16", "avx512_fp16", "amx_int8", "amx_bf16",
    "asimddp", "i8mm", "bf16", "sve",
)  # fmt: skip


@dataclass(frozen=True)
class Cpu:
    name: str
    architecture: str
    features: tuple[str, ...]

    @property
    def saturates_int8(self) -> bool:
        """Without VNNI, x86 sums u8 x s8 products in 16 bits, which full 8-bit weights overflow."""
        is_x86 = self.architecture.lower() in ("x86_64", "amd64")
        return is_x86 and not {"avx512_vnni", "avx_vnni", "amx_int8"} & set(self.features)

    @property
    def has_bf16(self) -> bool:
        return bool({"avx512_bf16", "amx_bf16", "bf16"} & set(self.features))

    def __str__(self) -> str:
        return f"{self.name} ({', '.join(self.features) or self.architecture})"


@functools.cache
def this_cpu() -> Cpu:
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            key, _, value = line.partition(":")
            fields.setdefault(key.strip().lower(), value.strip())
    flags = set(fields.get("flags", fields.get("features", "")).split())
    name = fields.get("model name") or platform.processor() or platform.machine()
    return Cpu(name, platform.machine(), tuple(feature for feature in _FEATURES if feature in flags))


def default_threads() -> int:
    """One thread for each physical core that this process may use, within its container's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    # Rounded down: threads that use up the quota are all stopped until its next period, in the middle of a call.
    return max(1, int(min(cores, cpu_quota() or cores)))
