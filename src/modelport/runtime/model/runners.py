"""An artifact's open entries, in whichever process calls them."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any, Self

from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle, files_of
from modelport.runtime.core.errors import InputError, ModelportError, VerificationError, first_line
from modelport.runtime.engines.runner import AfterFork, Runner, Settings, find_runtime, open_runner
from modelport.runtime.engines.table import engine_of
from modelport.runtime.model.outside import open_outside
from modelport.runtime.system.forks import imported_before_fork, never_destroy, spared_in_forks


class Runners:
    """Once `open`, it gives each entry's runner by name, also in a forked child."""

    def __init__(self, bundle: Bundle, record: ArtifactRecord, threads: int) -> None:
        self.bundle, self.record, self.threads = bundle, record, threads
        self._engine = engine_of(record.runtime)
        self._runners: dict[str, Runner] = {}
        self._process: int | None = None
        self._locks: dict[int, threading.Lock] = {}  # By process, since a child may inherit one that is held.
        self.refusal: ModelportError | None = None  # Why it could not be opened. Each call raises it.
        self.fallback_record: ArtifactRecord | None = None
        self._open_fallback: Callable[[], Runners] | None = None
        self._fallback: Runners | None = None
        spared_in_forks(self)

    def __getitem__(self, entry: str) -> Runner:
        if self._process != os.getpid():
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._process != os.getpid():
                    self._take_over()
        return self._runners[entry]

    def fall_back_on(self, record: ArtifactRecord, open_it: Callable[[], Runners]) -> None:
        """Set the artifact for calls outside this one's domain. It is opened at the first of them."""
        self.fallback_record, self._open_fallback = record, open_it

    def fallback(self) -> Runners:
        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._fallback is None:
                assert self._open_fallback is not None
                self._fallback = self._open_fallback()
            return self._fallback

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Runners keep nothing from call to call, and serve any number of threads."""
        return self

    def open(self) -> None:
        """Open the entries. The caller has checked the files."""
        if self._is_unusable_here():
            self._runners = open_outside(self.bundle, self.record, self.threads)
        else:
            self._runners = {name: self._open_entry(name) for name in self.bundle.manifest.entries}
        self._process = os.getpid()

    def _open_entry(self, name: str) -> Runner:
        manifest, record = self.bundle.manifest, self.record
        try:
            return open_runner(files_of(self.bundle, record), name, manifest.entries[name].signature, self.threads)
        except ModelportError:
            raise
        except Exception as error:
            version = manifest.versions.get(self._engine.distribution or record.runtime)
            raise VerificationError(
                f"{record.runtime} cannot open {record.files[name]}: {first_line(error)}. "
                f"Use the version that built it, {version}."
            ) from error

    def _is_unusable_here(self) -> bool:
        return imported_before_fork(self._engine.library) and self._after_fork() == "needs a new process"

    def _after_fork(self) -> AfterFork:
        options = self.record.options
        settings = Settings(self.threads, min(options.get("streams", 1), self.threads), options=options)
        tell = getattr(find_runtime(self.record.runtime), "after_fork", None)
        return tell(settings) if tell else "needs reopening"

    def _take_over(self) -> None:
        """Make the runners, which another process opened, fit for this one."""
        if self.refusal:
            raise self.refusal.with_traceback(None)
        if self.record.options.get("device") == "cuda":
            raise InputError(
                f"{self.record.name} was loaded before this process was forked, and CUDA does not survive a fork. "
                'Load it only after the fork, or start processes with the method "spawn".'
            )
        state = self._after_fork()
        if state != "works":
            try:
                check_artifact(self.bundle, self.record, with_golden=False)
            except ModelportError as error:
                if state != "works on one thread":
                    raise VerificationError(
                        f"A forked process has to open {self.record.name} again, but {self.bundle.folder} has changed "
                        "since it was loaded. Load it again."
                    ) from error
            else:
                never_destroy(self._runners)
                self.open()
        self._process = os.getpid()
