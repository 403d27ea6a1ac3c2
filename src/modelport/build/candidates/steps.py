"""Run one step in a worker, or take its result from the cache."""

from __future__ import annotations

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from modelport.build.core.job import Built, Job
from modelport.build.core.plan import Move, Route
from modelport.build.core.table import Format, Step, records
from modelport.build.reference.reference import EntryReference
from modelport.build.system.cache import our_code
from modelport.build.system.records import load_record, save_record
from modelport.build.workers import artifact_tasks, source_tasks
from modelport.build.workloads.calls import Workload
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import StepError, is_installed
from modelport.runtime.core.signature import Signature
from modelport.runtime.engines.onnx.kernels import PATH_VARIABLE
from modelport.runtime.system.cpu import this_cpu

_DRAFT_CASES = 2
# In nominal seconds: judging one call's outputs, and writing and opening one trial.
_JUDGING_WORK = 0.002
_BUILD_WORK, _BUILT_BYTES_PER_SECOND = 0.3, 2e8


@dataclass(frozen=True)
class Stored:
    """One entry's artifact in the cache, as `move` made it from `parent`. Its folder holds nothing else."""

    path: Path
    key: str
    format: Format
    move: Move
    built: Built
    parent: Stored | None

    @property
    def lineage(self) -> tuple[Stored, ...]:
        """The artifacts from the first step to this one."""
        return (*self.parent.lineage, self) if self.parent else (self,)

    @property
    def has_kv_cache(self) -> bool:
        names = (each.format(name=self.path.name, stem=self.path.stem) for each in self.format.engine.kv_cache_files)
        return any(self.path.with_name(name).exists() for name in names)

    @property
    def size_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.path.parent.rglob("*") if file.is_file())


class Steps:
    """`export_seconds` is the longest that a step from the source has taken."""

    def __init__(self, workload: Workload) -> None:
        self._workload, self._run = workload, workload.run
        self._failures: dict[str, StepError] = {}
        self.export_seconds = 0.0

    def follow(
        self, route: Route, start: Stored | None, entry: str, lossy: bool = False, draft: bool = False
    ) -> Stored:
        """Run a route's steps, up to one that declines. Only the last makes a `draft`. Raises StepError."""
        stored = start
        for number, move in enumerate(route, 1):
            is_draft = draft and number == len(route)
            stored = self._take(move, stored, self._entry_for(move, entry, lossy and not is_draft), is_draft)
            if stored.built.declined:
                break
        assert stored is not None
        return stored

    def _entry_for(self, move: Move, name: str, is_tuned: bool) -> EntryReference:
        shared = self._workload.samples_for(records(Step)[move.step], name, is_tuned)
        return dataclasses.replace(self._run.reference.entry(name), shared=shared)

    def _take(self, move: Move, parent: Stored | None, entry: EntryReference, draft: bool) -> Stored:
        run, step = self._run, records(Step)[move.step]
        for need in () if run.request.python else step.needs:
            if not is_installed(need.module):
                raise StepError(f"it {need.lack}")
        covered = run.reference.entries if step.joint else (entry,)
        format = records(Format)[step.gives]
        name = (entry.name if len(covered) == 1 else "model") + format.suffix
        origin = parent.key if parent else self._origin(covered, step)
        key = digest(origin, move, draft, self._tuning(entry, step), run.reference.versions, our_code())

        def make(folder: Path) -> None:
            (folder / "files").mkdir()
            jobs = tuple(self._job(each, folder / "files" / name, parent, move, draft) for each in covered)
            save_record(folder, self._from_parent(step, jobs[0]) if parent else self._from_source(step, jobs))

        if key in self._failures:
            raise self._failures[key]
        try:
            with run.budget.phase("building"):
                folder = run.cache.fetch(key, make)
        except StepError as error:
            self._failures[key] = error
            raise
        return Stored(folder / "files" / name, key, format, move, load_record(folder, Built), parent)

    def _origin(self, covered: tuple[EntryReference, ...], step: Step) -> object:
        entries = [(each.name, each.fingerprint, _unprobed(each.signature)) for each in covered]
        return entries, self._run.ref.flags, self._run.reference.constants if step.joint else None

    def _tuning(self, entry: EntryReference, step: Step) -> object:
        request = self._run.request
        samples = entry.shared.digest, entry.shared.meanings, entry.shared.lacks
        machine = request.threads, this_cpu(), request.platform, os.environ.get(PATH_VARIABLE)
        tuned_to = (samples, request.gate, request.budget, machine) * step.uses_samples
        return tuned_to, step.precision == "int8" and self._run.saturates_int8

    def _job(self, entry: EntryReference, target: Path, parent: Stored | None, move: Move, draft: bool) -> Job:
        run, shared = self._run, entry.shared
        call_work = records(Step)[move.step].call_share * entry.call_work + _JUDGING_WORK
        build_work = _BUILD_WORK + (parent.size_bytes if parent else 0) / _BUILT_BYTES_PER_SECOND
        return Job(
            entry=entry.name,
            signature=_unprobed(entry.signature),
            target=target,
            parent=parent.path if parent else None,
            options=move.options,
            calibration=(shared.calibration or entry.timing)[:_DRAFT_CASES] if draft else shared.calibration,
            search=() if draft else shared.search,
            gate=run.request.gate,
            threads=run.request.threads,
            calls=run.budget.step_work / len(run.reference.entries) / call_work,
            calls_per_build=build_work / call_work,
            examples=entry.examples,
            draft=draft,
            louder=shared.louder,
            quieter=shared.quieter,
            meanings=shared.meanings,
            lack_classes=shared.lack("narrow") is not None,
            has_made_up_samples=shared.is_made_up,
            feeds_generation=self._workload.feeds_generation(entry.name),
            padding_mask=shared.rows.split.mask if shared.rows and shared.rows.split else None,
            kv_cache_pairs=self._workload.kv_cache_pairs(entry),
            kernels_path=run.elsewhere.kernels_path if run.elsewhere else None,
            saturates_int8=run.saturates_int8,
        )

    def _from_source(self, step: Step, jobs: tuple[Job, ...]) -> Built:
        run, started = self._run, self._run.budget.elapsed
        built = run.source.limited(run.budget.step_limit()).call(source_tasks.build, run.folder, step.name, jobs)
        self.export_seconds = max(self.export_seconds, run.budget.elapsed - started)
        return built

    def _from_parent(self, step: Step, job: Job) -> Built:
        pool = self._run.pool
        with pool.new(step.name) if step.alone else pool.borrowed(step.library, step.name) as worker:
            return worker.limited(self._run.budget.step_limit(has_quota=step.uses_samples)).call(
                artifact_tasks.build, step.name, job
            )


def _unprobed(signature: Signature) -> Signature:
    """The signature without its probed sizes, which do not change an artifact."""
    axes = {name: dataclasses.replace(axis, probed=()) for name, axis in signature.axes.items()}
    return dataclasses.replace(signature, axes=axes)
