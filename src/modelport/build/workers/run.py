"""What one run has at hand: its workers, its cache, its budget, and the source model with its reference."""

import contextlib
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from modelport.build.core.budget import Budget, Phase
from modelport.build.core.request import Request, SourceRef
from modelport.build.core.table import Format, Platform, records
from modelport.build.reference.probes import Probe, Probes
from modelport.build.reference.reference import EntryReference, Reference, SharedSamples
from modelport.build.reference.task.settle import SettledTask
from modelport.build.sources import live
from modelport.build.sources.live import Live
from modelport.build.system.cache import Cache
from modelport.build.system.records import load_record
from modelport.build.targets.platforms import emulator_for
from modelport.build.workers import artifact_tasks, reference_tasks, source_tasks
from modelport.build.workers.pool import Pool
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.progress import Progress, listening
from modelport.runtime.core.tensors import read_case
from modelport.runtime.core.tolerance import first_difference
from modelport.runtime.rpc.worker import Executor, InProcess, Worker
from modelport.runtime.system.cpu import this_cpu

_TELLING_SECONDS = 4.0
_LOADING_SECONDS = 3600.0
_EXTREMES_SECONDS = 60.0
_CACHE_SAMPLES = "MODELPORT_CACHE_SAMPLES"


class Run:
    def __init__(self, ref: SourceRef, request: Request, cache: Cache, folder: Path, progress: Progress) -> None:
        self.ref, self.request, self.cache, self.folder, self.progress = ref, request, cache, folder, progress
        self.budget = Budget(request.budget)
        self.pool = Pool(request.python, request.verbose, self.budget.patience)
        self.platform = records(Platform)[request.platform] if request.platform else None
        is_here = self.platform is None or emulator_for(self.platform.name).is_this_machine()
        self.elsewhere = None if is_here else self.platform  # Where the gate has to run as well.
        self.emulated_cpu = emulator_for(self.elsewhere.name).find() if self.elsewhere else None
        self.warnings: list[str] = []
        self.has_holdout = False
        self.task = SettledTask()
        self._reference: Reference | None = None
        self._libraries: dict[str, str | InputError] = {}
        self._source: Executor = self.pool.new("source", self._open_source)

    @property
    def source(self) -> Executor:
        """The worker that holds the model."""
        return self._source.limited(self.budget.patience)

    @property
    def reference(self) -> Reference:
        assert self._reference is not None
        return self._reference

    @property
    def call_seconds(self) -> float:
        return sum(entry.seconds_per_call for entry in self.reference.entries)

    @property
    def saturates_int8(self) -> bool:
        """An artifact is tuned and verified here, so it has to suit this CPU as well as the platform's."""
        return this_cpu().saturates_int8 or (self.platform is not None and self.platform.cpu.saturates_int8)

    @contextlib.contextmanager
    def doing(self, phase: Phase, title: str) -> Iterator[None]:
        """Say what is going on, pass on how far it has got, and count its time."""
        self.progress(title)
        with self.budget.phase(phase), listening(lambda detail: self.progress(f"{title}: {detail}"), _TELLING_SECONDS):
            yield

    def start_ahead(self, formats: Sequence[Format], tasks: str) -> None:
        """While the model is loading, a core is free to import the runtimes, their passes and the module of `tasks`."""
        engines = {each.engine.library: each.engine for each in formats if not each.alone and not each.gpu}
        for library, engine in engines.items():
            self.pool.start_ahead(library, [tasks, engine.module])
        if graphs := [each.hash_graph.partition(":")[0] for each in formats if each.hash_graph]:
            self.pool.start_ahead("", [artifact_tasks.__name__, *graphs])

    def gpu_library(self, format: str) -> str:
        """Raises InputError if the format cannot use the GPU."""
        if format not in self._libraries:
            try:
                with self.pool.new("gpu") as worker:
                    self._libraries[format] = worker.call(artifact_tasks.gpu_library, records(Format)[format].runtime)
            except StepError as error:
                self._libraries[format] = InputError(f"The format {format} cannot use the GPU: {error}")
            except InputError as error:
                self._libraries[format] = error
        if isinstance(found := self._libraries[format], InputError):
            raise found
        return found

    def load(self, objects: Live) -> None:
        with self.doing("loading", "Loading the model"):
            try:
                if objects:
                    live.send(objects, self.folder)
                self.source.call(source_tasks.is_open, self.folder)
                if objects.model is not None:
                    self._check_arrival(objects)
            except StepError as error:
                if not objects:
                    raise InputError(f"The model could not be loaded: {error}") from error
                self._load_here(objects, error)

    def _open_source(self, worker: Worker) -> None:
        worker.limited(_LOADING_SECONDS).call(source_tasks.open_session, self.folder, self.ref, self.request.threads)
        if self._reference:
            hashes = worker.call(source_tasks.restore, self.folder)
            if not all(entry.fingerprint.startswith(hashes[entry.name]) for entry in self._reference.entries):
                raise StepError("the model is not the same after its worker was restarted. Seed get_model().")

    def _check_arrival(self, objects: Live) -> None:
        """A worker imports the model's classes afresh, and so misses any patch or global that the caller has set."""
        task = source_tasks.answer_first_samples
        live.hold(objects, self.folder)
        try:
            InProcess().call(source_tasks.open_session, self.folder, self.ref, self.request.threads)
            here = InProcess().call(task, self.folder, "here")
        except StepError:
            return  # Running the samples will say what is wrong with them.
        finally:
            source_tasks.close_session(self.folder)
            live.release(self.folder)
        for ours, theirs in zip(here, self.source.call(task, self.folder, "there"), strict=True):
            if first_difference(read_case(ours).outputs, read_case(theirs).outputs, self.request.gate):
                raise StepError("it gives other answers there")

    def _load_here(self, objects: Live, why: StepError) -> None:
        self._source.close()
        live.hold(objects, self.folder)
        self._source = InProcess()
        self._source.call(source_tasks.open_session, self.folder, self.ref, self.request.threads)
        self.warnings.append(
            "The model or its samples could not be sent to a worker, so it was exported in this process, with no "
            f"time or memory limit ({why}). Define its classes in an importable module to avoid that."
        )

    @contextlib.contextmanager
    def probing(self) -> Iterator[None]:
        try:
            with self.doing("probing", "Running the samples and probing the model"):
                yield
        except StepError as error:
            raise InputError(f"The model could not be run on its samples and on probes: {error}") from error

    def make_reference(self, lossy: bool) -> Reference:
        """Probe the loaded model. With `lossy`, enough samples are kept for `run_holdout`."""
        keeps_samples = os.environ.get(_CACHE_SAMPLES) == "1"
        keys = self.source.call(reference_tasks.prepare, self.folder, self.request.gate, lossy, keeps_samples)
        found = {entry: self._probe(entry, key) for entry, key in keys.items()}
        self._reference = self.source.call(reference_tasks.assemble, self.folder, found)
        return self._reference

    def drop_constants(self, *names: str) -> None:
        constants = {name: value for name, value in self.reference.constants.items() if name not in names}
        self._reference = dataclasses.replace(self.reference, constants=constants)

    def add_extremes(self, takes_empty_axes: Callable[[EntryReference], bool]) -> None:
        entries = tuple(self._with_extremes(each, takes_empty_axes(each)) for each in self.reference.entries)
        self._reference = dataclasses.replace(self.reference, entries=entries)

    def _with_extremes(self, entry: EntryReference, takes_empty_axes: bool) -> EntryReference:
        """They have calls of their own, since a source may crash on them, or not end. It has then refused them."""

        def probes(empty: bool) -> tuple[Probe, ...]:
            def fill(target: Path) -> None:
                source = self.source.limited(_EXTREMES_SECONDS + 100 * entry.seconds_per_call)
                source.call(reference_tasks.probe_extremes, self.folder, entry.name, entry.prober, empty, target)

            try:
                return load_record(self.kept(entry.key, ("extremes", empty), fill), Probes).probes
            except StepError:
                return ()

        large = probes(empty=False) if entry.prober.unbounded else ()
        # Other runtimes than torch abort on some, which in this process would end the caller's.
        is_safe = entry.framework == "torch" or not live.is_held(self.folder)
        empty_axes = probes(empty=True) if takes_empty_axes and is_safe else ()
        return dataclasses.replace(entry, large_integers=large, empty_axes=empty_axes)

    def settle_task(self) -> None:
        signatures = {entry.name: entry.signature for entry in self.reference.entries}
        with self.budget.phase("probing"):
            try:
                self.task = self.source.call(reference_tasks.settle, self.folder, signatures)
            except StepError as error:
                raise InputError(f"The model's task could not be tried: {error}") from error
        self.warnings += self.task.warnings

    def _probe(self, entry: str, key: str | None) -> tuple[Path, str | None]:
        """The folder with the entry's probes, and the key that it is kept under."""
        is_fresh = False

        def explore(target: Path) -> None:
            nonlocal is_fresh
            self.source.call(reference_tasks.explore, self.folder, entry, target, self.request.gate)
            is_fresh = True

        while True:
            found = self.kept(key, (), explore)
            if is_fresh:
                return found, key
            # Which files of code the probes ran through is known only from the probes.
            changes = self.source.call(reference_tasks.find_changes, self.folder, entry, found, self.request.gate)
            if changes is None:
                self.progress(f"Taking the probes of {entry} from the cache")
                return found, key
            key = digest(key, changes)

    def run_holdout(self) -> None:
        """Get the source's answers to the rest of the samples, once."""
        if self.has_holdout:
            return
        try:
            with self.doing("hold-out", "Running the rest of the samples"):
                entries = tuple(map(self._with_holdout, self.reference.entries))
        except StepError as error:
            raise InputError(f"The model could not be run on its samples: {error}") from error
        self._reference, self.has_holdout = dataclasses.replace(self.reference, entries=entries), True

    def _with_holdout(self, entry: EntryReference) -> EntryReference:
        hints = self.source.call(reference_tasks.hints, self.folder, entry, self.request.gate, self.task.record)

        def answer(target: Path) -> None:
            self.source.call(reference_tasks.answer_holdout, self.folder, entry, hints, target)

        shared = load_record(self.kept(entry.key, ("hold-out", hints), answer), SharedSamples)
        return dataclasses.replace(entry, shared=shared, expected_rows=shared.holdout_rows)

    def aim(self, entry: EntryReference, sizes: tuple[int, ...], known: tuple[Probe, ...]) -> tuple[Probe, ...]:
        """More probes, around these sizes."""

        def aim(target: Path) -> None:
            self.source.call(reference_tasks.aim, self.folder, entry, sizes, known, target)

        with self.budget.phase("probing"):
            folder = self.kept(entry.key, (sizes, [probe.label for probe in known]), aim)
        return load_record(folder, Probes).probes

    def redraw(self, entry: EntryReference, probe: Probe) -> tuple[Probe, ...]:
        """The probe to take this one's place, unless there is none."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        self.source.call(reference_tasks.redraw, self.folder, entry.name, entry.prober, probe, folder)
        return load_record(folder, Probes).probes

    def kept(self, key: str | None, details: tuple[object, ...], fill: Callable[[Path], None]) -> Path:
        """With no `key`, the folder goes with the run: it holds samples, or nothing tells when it is out of date."""
        if key is not None:
            return self.cache.fetch(digest(key, details), fill)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        fill(folder)
        return folder

    def close(self) -> None:
        self.pool.close()
        source_tasks.close_session(self.folder)
        live.release(self.folder)


@contextlib.contextmanager
def open_run(ref: SourceRef, request: Request, progress: Progress) -> Iterator[Run]:
    cache = Cache()
    try:
        with cache.scratch() as folder, contextlib.closing(Run(ref, request, cache, folder, progress)) as run:
            yield run
    finally:
        cache.release()
        cache.trim()
