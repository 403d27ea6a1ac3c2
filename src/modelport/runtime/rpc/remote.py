"""Call an artifact that is open in a worker, as if it were open here."""

import contextlib
import functools
import tempfile
import threading
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path

from modelport.runtime.core.errors import StepError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Case, Tensors, read_case, write_case
from modelport.runtime.engines.runner import Artifact, KvCacheRun, KvCacheRunner, Runner, kv_cache_of, open_runner
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.workspace import workspace

# In the worker. It keeps one generation's cache at a time.
_RUNNERS: dict[str, Runner] = {}
_CACHES: dict[str, KvCacheRun] = {}


class Remote:
    """The `worker` opens each entry with the task `open_there`."""

    def __init__(self, worker: Worker) -> None:
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        self._file = cleanup.enter_context(workspace(Path(tempfile.gettempdir()))) / "call.npz"
        self._worker, self._lock = worker, threading.Lock()

    def runner(self, entry: str, with_cache: bool = False) -> Runner:
        run = functools.partial(self.exchange, _answer, entry)
        return KvCacheRunner(run, functools.partial(_RemoteCache, self, entry)) if with_cache else run

    def exchange(self, task: Callable[..., None], entry: str, inputs: Tensors, *more: int) -> Sequence[Array]:
        with self._lock:
            write_case(self._file, Case(inputs))
            try:
                self._worker.call(task, entry, self._file, *more)
            except StepError as error:
                raise RuntimeError(str(error)) from None
            return list(read_case(self._file).outputs.values())


class _RemoteCache:
    def __init__(self, remote: Remote, entry: str, fixed: Tensors, rows: int) -> None:
        self._remote, self._entry = remote, entry
        remote.exchange(_start_cache, entry, fixed, rows)

    def __call__(self, inputs: Tensors, count: int, kept: int) -> Array:
        return self._remote.exchange(_advance, self._entry, inputs, count, kept)[0]

    def reorder(self, rows: Array) -> None:
        self._remote.exchange(_reorder, self._entry, {"rows": rows})


def open_there(artifact: Artifact, entry: str, signature: Signature, threads: int) -> bool:
    """Open an entry in the worker, and tell whether its runtime keeps a KV cache."""
    _RUNNERS[entry] = open_runner(artifact, entry, signature, threads)
    return kv_cache_of(_RUNNERS[entry]) is not None


def _answer(entry: str, file: Path) -> None:
    _reply(file, _RUNNERS[entry](read_case(file).inputs))


def _start_cache(entry: str, file: Path, rows: int) -> None:
    start = kv_cache_of(_RUNNERS[entry])
    assert start is not None
    _CACHES[entry] = start(read_case(file).inputs, rows)


def _advance(entry: str, file: Path, count: int, kept: int) -> None:
    _reply(file, [_CACHES[entry](read_case(file).inputs, count, kept)])


def _reorder(entry: str, file: Path) -> None:
    _CACHES[entry].reorder(read_case(file).inputs["rows"])


def _reply(file: Path, outputs: Sequence[Array]) -> None:
    write_case(file, Case({}, {str(index): array for index, array in enumerate(outputs)}))
