"""Log the files that a worker reads, the folders that it lists and the paths that it looks up."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from modelport.batch import seccomp
from modelport.runtime.rpc.process import OBSERVER

# A worker looks this path up just before Python lists a folder for modules. No model depends on such a listing.
_BEFORE_A_SEARCH_FOR_MODULES = "/proc/modelport-searches-for-modules"
_MODULE_FINDERS = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources")


class Stamp(NamedTuple):
    inode: int
    size: int
    changed_ns: int


class FileLog:
    """Of each worker called `name`. `opened` has the stamp that a file or folder had when it was first opened."""

    in_worker = f"{__name__}:report_to"

    def __init__(self, name: str) -> None:
        self.name = name
        self.started_ns = time.time_ns()
        self.opened: dict[str, Stamp | None] = {}
        self.looked_up: set[str] = set()
        self.written: set[str] = set()  # Before it was ever read.
        self._searching: set[int] = set()
        self._started = self._reported = 0
        self._has_gap = False

    @property
    def is_complete(self) -> bool:
        return 0 < self._started == self._reported and not self._has_gap

    def follow(self) -> socket.socket:
        """The socket for a new worker to give to `report_to`."""
        ours, theirs = socket.socketpair()
        threading.Thread(target=self._listen, args=(ours,), daemon=True).start()
        self._started += 1
        return theirs

    def _listen(self, channel: socket.socket) -> None:
        with channel:
            _, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
        if not descriptors:
            return
        self._reported += 1
        (listener,), events = descriptors, select.poll()
        events.register(listener, select.POLLIN)
        try:
            while events.poll()[0][1] & select.POLLIN:  # Until the last process has gone.
                seccomp.answer(listener, self._note)
        except BaseException:
            self._has_gap = True
            raise
        finally:
            os.close(listener)

    def _note(self, call: seccomp.PathCall | None) -> None:
        if call is None:
            self._has_gap = True
        elif call.path == _BEFORE_A_SEARCH_FOR_MODULES:
            self._searching.add(call.thread)
        elif call.thread in self._searching:
            self._searching.remove(call.thread)
        elif not call.path or call.path in self.opened or call.path in self.written:
            pass
        elif call.flags is None or call.flags & os.O_PATH:
            self.looked_up.add(call.path)
        elif _writes_afresh(call.path, call.flags):
            self.written.add(call.path)
        else:
            self.opened[call.path] = stamp_of(call.path)


def _writes_afresh(path: str, flags: int) -> bool:
    if flags & os.O_ACCMODE == os.O_WRONLY or flags & (os.O_TRUNC | os.O_EXCL) or flags & os.O_TMPFILE == os.O_TMPFILE:
        return True
    return bool(flags & os.O_CREAT) and stamp_of(path) is None


def stamp_of(path: str) -> Stamp | None:
    try:
        status = os.stat(path)  # noqa: PTH116 - thousands of calls a second
    except OSError:
        return None
    return Stamp(status.st_ino, status.st_size, status.st_ctime_ns)


@contextlib.contextmanager
def logging_files(name: str) -> Iterator[FileLog]:
    """Follow the workers of this name that the block starts."""
    token = OBSERVER.set(log := FileLog(name))
    try:
        yield log
    finally:
        OBSERVER.reset(token)


def report_to(descriptor: int) -> None:
    """The worker's side. Call it before any other thread is started."""
    with socket.socket(fileno=descriptor) as channel:
        listener = seccomp.start_reporting()
        if listener is not None:
            socket.send_fds(channel, [b"\n"], [listener])
            os.close(listener)
            sys.addaudithook(_announce_search_for_modules)


def _announce_search_for_modules(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "os.listdir" and sys._getframe(1).f_globals.get("__name__", "").startswith(_MODULE_FINDERS):
        os.access(_BEFORE_A_SEARCH_FOR_MODULES, os.F_OK)
