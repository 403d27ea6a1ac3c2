"""Run an artifact in a worker, for a forked process in which its runtime cannot run."""

from __future__ import annotations

import contextlib
import functools
import tempfile
import threading
import weakref
from collections.abc import Sequence
from pathlib import Path

from modelport.bundle.checks import check_artifact
from modelport.bundle.manifest import ArtifactRecord
from modelport.bundle.open import Bundle, files_of
from modelport.core.errors import StepError, VerificationError
from modelport.core.request import Artifact
from modelport.core.runtime import Runner, open_runner
from modelport.core.signature import Signature
from modelport.core.tensors import Array, Case, Tensors, read_case, write_case
from modelport.system.worker import Worker
from modelport.system.workspace import workspace

_IN_WORKER: dict[str, Runner] = {}


def open_outside(bundle: Bundle, record: ArtifactRecord, threads: int) -> dict[str, Runner]:
    """A runner for each entry. They share one worker, which the first call starts."""
    outside = _Outside(bundle, record, threads)
    return {entry: functools.partial(outside.call, entry) for entry in bundle.manifest.entries}


class _Outside:
    def __init__(self, bundle: Bundle, record: ArtifactRecord, threads: int) -> None:
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        self._file = cleanup.enter_context(workspace(Path(tempfile.gettempdir()))) / "call.npz"
        self._worker = Worker(record.runtime, on_start=functools.partial(_prepare, bundle, record, threads))
        self._lock = threading.Lock()

    def call(self, entry: str, inputs: Tensors) -> Sequence[Array]:
        with self._lock:
            write_case(self._file, Case(inputs))
            try:
                self._worker.call(_answer, entry, self._file)
            except StepError as error:
                raise RuntimeError(str(error)) from None
            return list(read_case(self._file).outputs.values())


def _prepare(bundle: Bundle, record: ArtifactRecord, threads: int, worker: Worker) -> None:
    check_artifact(bundle, record, with_golden=False)  # A worker may start long after the bundle was loaded.
    for name, entry in bundle.manifest.entries.items():
        try:
            worker.call(_open, files_of(bundle, record), name, entry.signature, threads)
        except StepError as error:
            raise VerificationError(
                f"{record.runtime} cannot open {record.files[name]}: {error}. Use the version that built it."
            ) from None


def _open(artifact: Artifact, entry: str, signature: Signature, threads: int) -> None:
    _IN_WORKER[entry] = open_runner(artifact, entry, signature, threads)


def _answer(entry: str, file: Path) -> None:
    outputs = _IN_WORKER[entry](read_case(file).inputs)
    write_case(file, Case({}, {str(index): array for index, array in enumerate(outputs)}))
