"""The workers of one run. One that has done its work waits for the next, so that its libraries are imported once."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence

from modelport.runtime.rpc.worker import Worker

_MAX_IDLE_BYTES = 800 << 20  # More than any library takes by itself, so it is still holding on to a model.
# The quantizers give each thread a layer of its own. BLAS's threads would only spin beside those, and beside a timing.
_WITHOUT_LIBRARY = {"OPENBLAS_NUM_THREADS": "1"}
# Left alone, glibc hands each large array back when it is freed, and the next one faults every page in again.
_REUSING_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(256 << 20)}


class Pool:
    """Workers are kept apart by the `library` that they have imported, since some cannot share a process."""

    def __init__(self, python: str | None, verbose: bool, seconds: float) -> None:
        self._python, self._verbose, self._seconds = python, verbose, seconds
        self._all: list[Worker] = []
        self._idle: dict[str, list[Worker]] = defaultdict(list)

    def new(
        self, name: str, on_start: Callable[[Worker], None] | None = None, variables: Mapping[str, str] = {}
    ) -> Worker:
        """A worker that nothing has used. Its process starts with the first call."""
        variables = {**_REUSING_MEMORY, **variables}
        worker = Worker(name, python=self._python, verbose=self._verbose, on_start=on_start, variables=variables)
        self._all.append(worker)
        return worker.limited(self._seconds)

    def start_ahead(self, library: str, preload: Sequence[str]) -> None:
        """Have one worker import these modules while the run is busy elsewhere."""
        worker = self._new_for(library, "spare")
        worker.start(preload)
        self._idle[library].append(worker)

    def _new_for(self, library: str, name: str) -> Worker:
        return self.new(name, variables={} if library else _WITHOUT_LIBRARY)

    def take(self, library: str, name: str) -> Worker:
        worker = self._idle[library].pop() if self._idle[library] else self._new_for(library, name)
        worker.name = name
        return worker.limited(self._seconds)

    def give_back(self, library: str, worker: Worker) -> None:
        if 0 < worker.rss() < _MAX_IDLE_BYTES:
            self._idle[library].append(worker)
        else:
            worker.close()

    @contextlib.contextmanager
    def borrowed(self, library: str, name: str) -> Iterator[Worker]:
        worker = self.take(library, name)
        try:
            yield worker
        finally:
            self.give_back(library, worker)

    def close(self) -> None:
        for worker in self._all:
            worker.close()
