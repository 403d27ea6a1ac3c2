"""A candidate's artifacts, opened by their runtime in a worker that is borrowed for as long as they are needed."""

import contextlib
import dataclasses
from collections.abc import Mapping

from modelport.build.candidates.steps import Stored
from modelport.build.core.job import Compilation
from modelport.build.core.plan import Plan
from modelport.build.core.table import Format, records
from modelport.build.system import stopwatch
from modelport.build.system.timing import Timing
from modelport.build.verify import on_artifact
from modelport.build.workers import artifact_tasks
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.rows import ROWS_APART, RowSplit
from modelport.runtime.engines.runner import COMPILED, Artifact
from modelport.runtime.rpc.worker import Worker


class Opened:
    """A candidate's open artifacts. With a `platform`, the worker runs them in that platform's emulator."""

    def __init__(self, workload: Workload, plan: Plan, platform: str | None = None) -> None:
        self._workload, self._run, self._plan, self.platform = workload, workload.run, plan, platform
        self._format = records(Format)[plan.format]
        self._is_compiled = bool(plan.options.get(COMPILED))
        self._is_alone = self._format.alone or plan.on_gpu or self._is_compiled or platform is not None
        self._worker: Worker | None = None
        self._pid: int | None = None
        self._keys: dict[str, str] = {}
        self._warm: set[str] = set()
        self._is_loaded = False
        self._splits: dict[str, RowSplit | None] = {}

    @property
    def row_options(self) -> dict[str, object]:
        splits = {entry: dataclasses.asdict(split) for entry, split in self._splits.items() if split}
        return {ROWS_APART: splits} if splits else {}

    def keep_rows_apart(self, entry: str, split: RowSplit | None) -> None:
        """From now on, the entry is opened to run one row at a time; with None, whole batches."""
        if self._splits.get(entry) != split:
            self._keys.pop(entry, None)
            self._splits[entry] = split

    def start(self) -> Worker:
        """Start the worker early, so that it comes up while the artifact is being built."""
        if self._worker is None:
            pool, name = self._run.pool, self._plan.name
            self._worker = pool.new(name) if self._is_alone else pool.take(self._format.engine.library, name)
            self._worker.start([on_artifact.__name__])
        return self._worker.limited(self._run.budget.patience)

    def worker(self, stored: Mapping[str, Stored]) -> Worker:
        """The worker with these entries open, even after a crash. Raises StepError."""
        worker = self.start()
        if worker.pid != self._pid:
            self._keys = {}
        for entry, each in stored.items():
            if self._keys.get(entry) != each.key:
                self._keys.pop(entry, None)
                self._open(worker, entry, each)
                self._keys[entry], self._pid = each.key, worker.pid
                self._warm.discard(entry)
        return worker

    def _open(self, worker: Worker, entry: str, stored: Stored) -> None:
        options = self._plan.options | self.row_options
        artifact = Artifact(self._format.runtime, {entry: stored.path}, options)
        threads = self._plan.options.get("threads", self._run.request.threads)
        reference, run = self._run.reference.entry(entry), self._run
        signature, gate, precision = reference.signature, run.request.gate, self._plan.precision
        try:
            if self._is_compiled:
                job = Compilation(stored.path, signature, precision, options, reference.golden, gate, threads)
                worker.limited(run.budget.step_limit()).call(artifact_tasks.compile_entry, self._format.name, job)
                worker.limited(run.budget.patience)
            worker.call(artifact_tasks.open_entry, artifact, entry, signature, threads, self.platform)
        except InputError as error:
            if not self._plan.on_gpu:
                raise
            raise StepError(str(error)) from None  # A faulty CUDA set-up costs only its candidates.

    def warm_up(self, entry: str, stored: Stored, limit: float) -> None:
        worker = self.worker({entry: stored}).limited(limit)
        if entry not in self._warm:
            self._workload.warm_up(worker, self._run.reference.entry(entry), self._plan.options.get("streams", 1))
            self._warm.add(entry)
            self._is_loaded = False

    def run_round(self, stored: Mapping[str, Stored], seconds: float) -> Timing:
        for entry, each in stored.items():
            self.warm_up(entry, each, self._run.budget.patience)
        if not self._is_loaded:
            self._workload.load_whole_for_timing(self.worker(stored), self._plan.options.get("streams", 1))
            self._is_loaded = True
        return self.worker(stored).call(stopwatch.run_round, self._run.folder, seconds)

    def emptied(self) -> Worker:
        """The worker, with the runtime imported and no artifact open."""
        worker, self._keys = self.start(), {}
        worker.call(artifact_tasks.close_all, self._run.folder)
        return worker

    def release(self) -> None:
        worker, self._worker, self._pid = self._worker, None, None
        if worker is None:
            return
        if self._is_alone or worker.pid is None:
            worker.close()
            return
        with contextlib.suppress(StepError):
            if self._keys:
                worker.call(artifact_tasks.close_all, self._run.folder)
        self._keys = {}
        self._run.pool.give_back(self._format.engine.library, worker)
