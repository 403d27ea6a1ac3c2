"""Run tasks where a crash, a hang or a leak costs only the task."""

from __future__ import annotations

import contextlib
import math
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import ParamSpec, Protocol, Self, TypeVar, cast

from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.rpc import wire
from modelport.runtime.rpc.memory import default_memory_limit
from modelport.runtime.rpc.process import EXIT_SECONDS, WorkerProcess

P = ParamSpec("P")
R = TypeVar("R")

START_SECONDS = 120.0


class Executor(Protocol):
    def call(self, task: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a module-level function. InputError, VerificationError and StepError pass; the rest become StepError."""

    def limited(self, seconds: float) -> Self:
        """Set the time limit of the calls that follow."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class InProcess(Executor):
    """For a live model that cannot be sent anywhere. Nothing can stop a call here, so limits do not apply."""

    def call(self, task: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        try:
            with contextlib.redirect_stdout(sys.stderr):
                return task(*args, **kwargs)
        except (Exception, SystemExit) as error:
            own = wire.as_own_error(error)
            if own is error:
                raise
            raise own from error

    def limited(self, seconds: float) -> Self:
        return self

    def close(self) -> None:
        pass


class Worker(Executor):
    """A subprocess that is kept for many tasks, and started again by the first call after it has ended.

    `on_start` restores what a new process lacks. It runs before the pending call and may itself use `call`.
    `memory_limit` is in bytes. `variables` are defaults for its environment, and `emulator` is a command that runs
    the interpreter. One thread at a time may use a worker.
    """

    def __init__(
        self,
        name: str,
        *,
        python: str | None = None,
        memory_limit: int | None = None,
        verbose: bool = False,
        on_start: Callable[[Worker], None] | None = None,
        variables: Mapping[str, str] = {},
        emulator: Sequence[str] = (),
    ) -> None:
        self.name = name
        self._emulator = emulator
        self._python = python
        self._memory_limit = memory_limit or default_memory_limit()
        self._verbose = verbose
        self._on_start, self._variables = on_start, variables
        self._seconds = math.inf
        self._process: WorkerProcess | None = None
        self._ready = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.is_running() else None

    def rss(self) -> int:
        """Resident memory in bytes; 0 when not running."""
        return self._process.rss() if self._process and self._process.is_running() else 0

    def limited(self, seconds: float) -> Self:
        self._seconds = seconds
        return self

    def start(self, preload: Sequence[str] = ()) -> None:
        """Launch the process without waiting for it. It imports the modules in `preload` meanwhile."""
        if self.pid is not None:
            return
        self._stop()
        try:
            self._process = WorkerProcess(
                self.name, self._python, self._memory_limit, self._verbose, preload, self._variables, self._emulator
            )
        except OSError as error:
            if self._python is None:
                raise StepError(f"the {self.name} worker could not start: {error.strerror}") from None
            raise InputError(f"cannot run {self._python}: {error.strerror}. Give --python an interpreter.") from None
        self._on_collection = weakref.finalize(self, self._process.stop)

    def call(self, task: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
        request = wire.encode_call(task, args, kwargs)
        process = self._prepared()
        process.name = self.name
        try:
            process.send(request, self._seconds)
            outcome = process.receive(self._seconds)
        except BaseException:  # Ctrl-C too: a late answer would be taken for the next call's.
            self._stop()
            raise
        return cast(R, wire.decode_outcome(task, outcome))

    def close(self) -> None:
        self._stop(EXIT_SECONDS if self._ready else 0.0)

    def _prepared(self) -> WorkerProcess:
        self.start()
        process = self._process
        assert process is not None
        if self._ready:
            return process
        seconds, on_start = self._seconds, self._on_start
        self._on_start = None  # A crash inside the hook must not run the hook again from within itself.
        try:
            self._await_greeting(process)
            self._ready = True
            if on_start:
                on_start(self)
        except BaseException:
            self._stop()
            raise
        finally:
            self._seconds, self._on_start = seconds, on_start
        return self._process or process

    def _await_greeting(self, process: WorkerProcess) -> None:
        try:
            process.receive(START_SECONDS)
        except StepError as error:
            if self._python is None:
                raise
            raise InputError(
                f"{self._python} cannot run a worker: it needs Python 3.11 or later and modelport's dependencies.\n"
                f"  {error}"
            ) from None

    def _stop(self, patience: float = 0.0) -> None:
        process, self._process, self._ready = self._process, None, False
        if process:
            self._on_collection.detach()
            process.stop(patience)
