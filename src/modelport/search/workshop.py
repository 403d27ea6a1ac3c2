"""The workers and the cache of one run: hold the source model, and build chains of steps."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from pydantic import TypeAdapter

from modelport.core.cpu import this_cpu
from modelport.core.errors import InputError, StepError, install_hint, is_installed
from modelport.core.job import Built, Job
from modelport.core.request import Request, SourceRef
from modelport.core.signature import Signature
from modelport.core.table import Format, Step, records
from modelport.core.tensors import read_case
from modelport.core.tolerance import first_difference
from modelport.reference.evidence import EntryReference, Reference
from modelport.search import artifact_tasks, source_tasks
from modelport.search.plans import Chain
from modelport.sources import live
from modelport.sources.live import Live
from modelport.system.cache import Cache, digest
from modelport.system.worker import Executor, InProcess, Worker

Progress = Callable[[str], None]

_SAMPLES_SHARE = 0.08  # Of the budget, for the source's answers to the samples.
_RECORD = "built.json"


@dataclass(frozen=True)
class Product:
    """One entry's artifact. `folder` holds its files and nothing else. `export` is what the first step said."""

    folder: Path
    path: Path
    key: str
    notes: tuple[str, ...]
    export: Built
    declined: str | None = None

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.folder.rglob("*") if file.is_file())


class Workshop:
    def __init__(self, ref: SourceRef, request: Request, cache: Cache, folder: Path, progress: Progress) -> None:
        self.request, self.folder, self.progress = request, folder, progress
        self.started = time.monotonic()
        self.warnings: list[str] = []
        self._ref, self._cache = ref, cache
        self._study: Reference | None = None
        self._workers: list[Executor] = []
        self._failures: dict[str, StepError] = {}
        self.source: Executor = self.worker("source", self._prepare)

    def worker(self, name: str, on_start: Callable[[Worker], None] | None = None) -> Worker:
        worker = Worker(name, python=self.request.python, verbose=self.request.verbose, on_start=on_start)
        self._workers.append(worker)
        return worker.limited(self.patience)

    @property
    def studied(self) -> Reference:
        assert self._study is not None
        return self._study

    @property
    def patience(self) -> float:
        """The time limit of a step that the run cannot do without."""
        return max(600.0, 3 * self.request.budget)

    @property
    def remaining(self) -> float:
        return self.request.budget - (time.monotonic() - self.started)

    def _prepare(self, worker: Worker) -> None:
        worker.limited(3600).call(source_tasks.open_session, self.folder, self._ref, self.request.threads)
        if self._study:
            hashes = worker.call(source_tasks.restore, self.folder, self.request.gate)
            if not all(entry.fingerprint.startswith(hashes[entry.name]) for entry in self._study.entries):
                raise StepError("the model is not the same after its worker was restarted. Seed get_model().")

    def study(self, objects: Live, lossy: bool) -> Reference:
        self.progress("Loading the model")
        try:
            if objects:
                live.send(objects, self.folder)
            self.source.call(source_tasks.is_open, self.folder)
            if objects.model is not None:
                self._check_arrival(objects)
        except StepError as error:
            if not objects:
                raise InputError(f"The model could not be loaded: {error}") from error
            self.source.close()
            live.hold(objects, self.folder)
            self.source = InProcess()
            self.source.call(source_tasks.open_session, self.folder, self._ref, self.request.threads)
            self.warnings.append(
                "The model or its samples could not be sent to a worker, so it was exported in this process, with no "
                f"time or memory limit ({error}). Define its classes in an importable module to avoid that."
            )
        self.started = time.monotonic()  # A download is not the search's time.
        self.progress("Running the samples and probing the model")
        seconds = _SAMPLES_SHARE * self.request.budget
        try:
            study = self.source.limited(self.patience).call(
                source_tasks.study, self.folder, self.request.gate, seconds, lossy
            )
        except StepError as error:
            raise InputError(f"The model could not be run on its samples and on probes: {error}") from error
        self._study = study
        return study

    def _check_arrival(self, objects: Live) -> None:
        """A worker imports the model's classes afresh, and so misses any patch or global that the caller has set."""
        task, gate = source_tasks.answer_first_samples, self.request.gate
        live.hold(objects, self.folder)
        try:
            InProcess().call(source_tasks.open_session, self.folder, self._ref, self.request.threads)
            here = InProcess().call(task, self.folder, gate, "here")
        except StepError:
            return  # The study says what is wrong with those samples.
        finally:
            source_tasks.close_session(self.folder)
            live.release(self.folder)
        for ours, theirs in zip(here, self.source.call(task, self.folder, gate, "there"), strict=True):
            if first_difference(read_case(ours).outputs, read_case(theirs).outputs, gate):
                raise StepError("it gives other answers there")

    def build(self, chain: Chain, evidence: EntryReference, seconds: float, limit: float) -> Product:
        """A step may spend `seconds` searching, and is stopped after `limit`. Raises StepError."""
        parent = self.build(chain[:-1], evidence, seconds, limit) if len(chain) > 1 else None
        if parent and parent.declined:
            return parent
        move, request = chain[-1], self.request
        step = records(Step)[move.step]
        for need in step.needs:
            if not request.python and not is_installed(need.module):
                raise StepError(f"it needs {need.module}: {install_hint(need.extra)}")
        covered = self.studied.entries if step.joint else (evidence,)
        origins = [(each.name, each.fingerprint, _unprobed(each.signature), self._ref.flags) for each in covered]
        origin = parent.key if parent else (origins, self.studied.constants if step.joint else None)
        tuning = (evidence.samples_hash, request.gate, request.threads, request.budget, this_cpu())
        key = digest(origin, move, tuning if step.uses_samples else None, self.studied.versions, _our_code())
        name = (evidence.name if len(covered) == 1 else "model") + records(Format)[step.gives].suffix

        def make(folder: Path) -> None:
            (folder / "files").mkdir()
            jobs = tuple(
                Job(
                    each.name, _unprobed(each.signature), folder / "files" / name, parent.path if parent else None,
                    move.options, each.calibration, each.search, request.gate, request.threads, seconds, each.examples,
                )
                for each in covered
            )  # fmt: skip
            if parent:
                with self.worker(move.step) as worker:  # Its own process, so that its memory is returned.
                    built = worker.limited(limit).call(artifact_tasks.build, move.step, jobs[0])
            else:
                built = self.source.limited(limit).call(source_tasks.build, self.folder, move.step, jobs)
            (folder / _RECORD).write_text(json.dumps(dataclasses.asdict(built)))

        if key in self._failures:
            raise self._failures[key]
        try:
            folder = self._cache.fetch(key, make)
        except StepError as error:
            self._failures[key] = error
            raise
        built = TypeAdapter(Built).validate_json((folder / _RECORD).read_bytes())
        if built.declined and parent:
            return dataclasses.replace(parent, declined=built.declined)
        notes = (*parent.notes, built.note) if parent else (built.note,)
        return Product(
            folder / "files", folder / "files" / name, key, notes, parent.export if parent else built, built.declined
        )

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
        source_tasks.close_session(self.folder)
        live.release(self.folder)


@contextlib.contextmanager
def open_workshop(ref: SourceRef, request: Request, progress: Progress) -> Iterator[Workshop]:
    cache = Cache()
    try:
        with cache.scratch() as folder, contextlib.closing(Workshop(ref, request, cache, folder, progress)) as workshop:
            yield workshop
    finally:
        cache.release()
        cache.trim()


def _unprobed(signature: Signature) -> Signature:
    """Which sizes were probed depends on the clock, and must not change a cache key."""
    axes = {name: dataclasses.replace(axis, probed=()) for name, axis in signature.axes.items()}
    return dataclasses.replace(signature, axes=axes)


@functools.cache
def _our_code() -> str:
    """A checkout changes without its version changing."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
