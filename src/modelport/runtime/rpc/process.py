"""One worker process, from its start to its death."""

from __future__ import annotations

import codecs
import contextlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from pathlib import Path
from typing import Any, Protocol

import psutil

from modelport.runtime.core.errors import StepError
from modelport.runtime.core.progress import tell
from modelport.runtime.rpc import wire

POLL_SECONDS = 0.1
EXIT_SECONDS = 1.0
LOG_TAIL_LINES = 6
_LOG_CHARACTERS = 8192
_POLLS_PER_FAMILY_CHECK = 20  # Finding children scans every process, which would disturb timings.

# A process of its own, since no thread of the worker can act while native code holds the GIL. It leads the
# process group that the worker and its children live in, which also keeps the terminal's Ctrl-C from them.
_WATCHDOG = """
import os, sys, time
while os.getppid() == int(sys.argv[1]):
    time.sleep(0.2)
os.killpg(0, 9)
"""

# The package is loaded by its location, so another interpreter runs this very code with its own libraries.
_BOOTSTRAP = """
import importlib.util, json, sys
package, path, descriptor, verbose, preload, observer = json.loads(sys.argv.pop())
sys.path[:] = path or sys.path
spec = importlib.util.spec_from_file_location("modelport", package)
sys.modules["modelport"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["modelport"])
from modelport.runtime.rpc.serve import serve
serve(descriptor, verbose, preload, observer)
"""


class Observer(Protocol):
    """Watches each worker called `name`. That first gives its end of `follow()` to the function `in_worker`."""

    name: str
    in_worker: str

    def follow(self) -> socket.socket: ...


OBSERVER: ContextVar[Observer | None] = ContextVar("observer", default=None)


def launch(
    name: str, command: list[str], env: dict[str, str], passed: list[int], group: int
) -> subprocess.Popen[bytes]:
    """Start the worker called `name`, with the `passed` descriptors, in that process group."""
    output: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen(command, env=env, pass_fds=passed, process_group=group, **output)


class WorkerProcess:
    """`send` and `receive` raise StepError when the process dies or passes a limit; the caller then stops it."""

    def __init__(
        self,
        name: str,
        python: str | None,
        memory_limit: int,
        verbose: bool,
        preload: Sequence[str],
        variables: Mapping[str, str],
        emulator: Sequence[str],
    ) -> None:
        self.name = name
        self._unread = bytearray()
        self._memory_limit = memory_limit
        self._log = ""
        self._owner = os.getpid()
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WATCHDOG, str(self._owner)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            process_group=0,
        )
        self._channel, theirs = socket.socketpair()
        path = [str(entry) for entry in sys.path] if python in (None, sys.executable) else None
        passed, observed = [theirs], None
        if (observer := OBSERVER.get()) and observer.name == name:
            passed.append(observer.follow())
            observed = observer.in_worker, passed[1].fileno()
        package = str(Path(__file__).parents[2] / "__init__.py")
        settings = [package, path, theirs.fileno(), verbose, preload, observed]
        try:
            command = [*emulator, python or sys.executable, "-P", "-u", "-c", _BOOTSTRAP, json.dumps(settings)]
            descriptors = [each.fileno() for each in passed]
            self._child = launch(name, command, {**variables, **os.environ}, descriptors, self._watchdog.pid)
        except BaseException:
            self._channel.close()
            self._watchdog.kill()
            self._watchdog.wait()
            raise
        finally:
            for each in passed:
                each.close()
        self.pid = self._child.pid
        self._logger = threading.Thread(target=self._keep_log, args=(verbose,), daemon=True)
        self._logger.start()

    def is_running(self) -> bool:
        return self._child.poll() is None

    def rss(self) -> int:
        try:
            return int(psutil.Process(self.pid).memory_info().rss)
        except psutil.Error:
            return 0

    def send(self, line: bytes, seconds: float) -> None:
        self._log = ""
        self._channel.settimeout(min(max(seconds, 1.0), 3600.0))
        try:
            self._channel.sendall(line)
        except OSError:
            raise self._death() from None

    def receive(self, seconds: float) -> bytes:
        """The next answer. What the task tells of its progress meanwhile is passed on."""
        deadline = time.monotonic() + seconds
        while (detail := wire.decode_progress(line := self._read_line(deadline, seconds))) is not None:
            tell(detail)
        return line

    def _read_line(self, deadline: float, seconds: float) -> bytes:
        self._channel.settimeout(POLL_SECONDS)
        polls = itertools.count(1)
        while b"\n" not in self._unread:
            try:
                chunk = self._channel.recv(1 << 16)
            except TimeoutError:
                self._check_memory(with_children=next(polls) % _POLLS_PER_FAMILY_CHECK == 0)
                if not self.is_running():  # A child of the worker may be holding the channel open.
                    raise self._death() from None
                if time.monotonic() > deadline:
                    raise self._failure(f"timed out after {seconds:.4g} s") from None
                continue
            except OSError:
                chunk = b""
            if not chunk:
                raise self._death()
            self._unread += chunk
        line, _, self._unread = self._unread.partition(b"\n")
        return bytes(line)

    def stop(self, patience: float = 0.0) -> None:
        """Hang up, give the process `patience` seconds to clean up, then kill it and all that it started."""
        self._channel.close()
        if os.getpid() != self._owner or self._watchdog.returncode is not None:
            return
        strays = self._children()  # Those that left the process group.
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(patience)
        finally:
            with contextlib.suppress(OSError):
                os.killpg(self._watchdog.pid, signal.SIGKILL)
            self._child.kill()
            for stray in strays:
                with contextlib.suppress(psutil.Error):
                    stray.kill()
            self._watchdog.wait()
            self._child.wait()
        if threading.current_thread() is not self._logger:
            self._logger.join(EXIT_SECONDS)

    def _children(self) -> list[psutil.Process]:
        try:
            return psutil.Process(self.pid).children(recursive=True) if self.is_running() else []
        except psutil.Error:
            return []

    def _check_memory(self, with_children: bool) -> None:
        used = self.rss()
        for child in self._children() if with_children else ():
            with contextlib.suppress(psutil.Error):
                used += child.memory_full_info().uss  # A fork's RSS would count the worker's pages again.
        if used > self._memory_limit:
            limit = self._memory_limit
            raise self._failure(f"ran out of memory: it used {used / 1e6:,.0f} MB of {limit / 1e6:,.0f} MB allowed")

    def _death(self) -> StepError:
        try:
            status = self._child.wait(EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return self._failure("stopped answering")
        if status >= 0:
            return self._failure(f"exited with status {status}")
        if -status == signal.SIGKILL:
            return self._failure("was killed (SIGKILL), probably for want of memory")
        name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
        return self._failure(f"crashed with {name} ({signal.strsignal(-status)})")

    def _failure(self, what: str) -> StepError:
        self.stop()  # Also waits for the last of the log.
        lines = [line.strip()[:300] for line in re.sub(r"\x1b\[[0-9;]*m", "", self._log).splitlines()]
        tail = [line for line in lines if line][-LOG_TAIL_LINES:]
        return StepError("\n  ".join([f"the {self.name} worker {what}", *tail]))

    def _keep_log(self, verbose: bool) -> None:
        assert self._child.stdout is not None
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        with self._child.stdout as output:
            while chunk := os.read(output.fileno(), 1 << 16):
                text = decoder.decode(chunk)
                self._log = (self._log + text)[-_LOG_CHARACTERS:]
                if verbose:
                    with contextlib.suppress(OSError, ValueError):  # A closed stderr must not block the worker.
                        print(text, end="", file=sys.stderr, flush=True)
