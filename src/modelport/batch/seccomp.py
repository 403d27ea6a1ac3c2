"""Have Linux report each path that a process and its children open or look up, from Python or from native code.

This is seccomp's user notification, which needs Linux 5.5 and no privileges. Nothing is ever denied.
"""

import contextlib
import ctypes
import fcntl
import os
import platform
import re
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class _Syscall:
    """The places of its arguments. One with no `flags` only looks a path up."""

    path: int
    folder: int | None = None
    flags: int | None = None


@dataclass(frozen=True)
class _Architecture:
    audit_code: int
    seccomp: int
    syscalls: dict[int, _Syscall]


@dataclass(frozen=True)
class PathCall:
    """`path` is absolute, or empty for a call on a descriptor. `flags` are `open`'s, and None for a look-up."""

    thread: int
    path: str
    flags: int | None


_OPEN, _OPENAT, _LOOK, _LOOKAT = _Syscall(0, flags=1), _Syscall(1, 0, 2), _Syscall(0), _Syscall(1, 0)
_OPENAT2 = _Syscall(1, 0, 2)  # Its flags are behind a pointer.
# The look-ups are stat, lstat, access and readlink; and newfstatat, readlinkat, faccessat, statx and faccessat2.
_ARCHITECTURES = {
    "x86_64": _Architecture(
        0xC000003E,
        317,
        {2: _OPEN, 257: _OPENAT, 437: _OPENAT2}
        | dict.fromkeys((4, 6, 21, 89), _LOOK)
        | dict.fromkeys((262, 267, 269, 332, 439), _LOOKAT),
    ),
    "aarch64": _Architecture(
        0xC00000B7, 277, {56: _OPENAT, 437: _OPENAT2} | dict.fromkeys((79, 78, 48, 291, 439), _LOOKAT)
    ),
}
_LEAST_KERNEL = (5, 5)

_PR_SET_NO_NEW_PRIVS = 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW_AND_NEW_LISTENER = 4 | 8  # Without the first, older kernels slow the process with a Spectre mitigation.
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_NUMBER_OFFSET, _ARCHITECTURE_OFFSET = 0, 4
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_NOTIFICATION = struct.Struct("QIIiIQ6Q")  # id, thread, flags, syscall, architecture, instruction, arguments
_RESPONSE = struct.Struct("QqiI")  # id, value, error, flags
_AT_FDCWD = -100
_PATH_MAX = 4096


def start_reporting() -> int | None:
    """From now on, this thread and all that it starts wait at each such call until `answer` has seen it.

    Returns the descriptor to give to the process that answers, or None where the system cannot do this.
    """
    architecture = _ARCHITECTURES.get(platform.machine())
    if architecture is None or platform.system() != "Linux" or _kernel() < _LEAST_KERNEL:
        return None
    instructions = _filter(architecture)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in instructions))
    program = struct.pack("HP", len(instructions), ctypes.addressof(code))
    libc, word = ctypes.CDLL(None), ctypes.c_long
    libc.prctl(_PR_SET_NO_NEW_PRIVS, word(1), word(0), word(0), word(0))
    mode, flags = word(_SET_MODE_FILTER), word(_SPEC_ALLOW_AND_NEW_LISTENER)
    listener: int = libc.syscall(word(architecture.seccomp), mode, flags, program)
    return listener if listener >= 0 else None


def _kernel() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", platform.release())[:2]))


def _filter(architecture: _Architecture) -> list[tuple[int, int, int, int]]:
    """Classic BPF: an operation, how far to jump if true and if false, and an operand."""
    count = len(architecture.syscalls)
    return [
        (_LOAD, 0, 0, _ARCHITECTURE_OFFSET),
        (_JUMP_IF_EQUAL, 0, count + 1, architecture.audit_code),
        (_LOAD, 0, 0, _NUMBER_OFFSET),
        *((_JUMP_IF_EQUAL, count - index, 0, number) for index, number in enumerate(architecture.syscalls)),
        (_RETURN, 0, 0, _ALLOW),
        (_RETURN, 0, 0, _NOTIFY),
    ]


def answer(listener: int, see: Callable[[PathCall | None], None]) -> None:
    """Show the next call to `see`, and then let it go on. `see` gets None if its path cannot be read."""
    notification = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, notification)
    except (FileNotFoundError, InterruptedError):  # The caller was interrupted, or has died.
        return
    identifier, thread, _, number, _, _, *arguments = _NOTIFICATION.unpack(notification)
    try:
        see(_described(thread, _ARCHITECTURES[platform.machine()].syscalls[number], arguments))
    finally:
        with contextlib.suppress(FileNotFoundError):
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(identifier, 0, 0, _CONTINUE))


def _described(thread: int, syscall: _Syscall, arguments: list[int]) -> PathCall | None:
    address = arguments[syscall.path]
    flags = None if syscall.flags is None else arguments[syscall.flags]
    try:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:  # noqa: PTH123 - thousands of calls a second
            name = os.pread(memory.fileno(), _PATH_MAX, address).partition(b"\0")[0] if address else b""
            if syscall is _OPENAT2 and flags is not None:
                (flags,) = struct.unpack("Q", os.pread(memory.fileno(), 8, flags))
        if name and not name.startswith(b"/"):
            folder = _AT_FDCWD if syscall.folder is None else ctypes.c_int(arguments[syscall.folder]).value
            link = f"/proc/{thread}/cwd" if folder == _AT_FDCWD else f"/proc/{thread}/fd/{folder}"
            name = bytes(Path(link).readlink()) + b"/" + name
    except (FileNotFoundError, ProcessLookupError):  # The caller has died, or its call will fail.
        name = b""
    except (OSError, OverflowError, struct.error):
        return None
    return PathCall(thread, os.fsdecode(name), flags)
