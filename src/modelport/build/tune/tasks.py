"""The tasks of `tune`'s workers. Each holds one artifact of a bundle, so that a crash costs only that artifact."""

import tempfile
from dataclasses import dataclass
from pathlib import Path

from modelport.build.core.job import Compilation
from modelport.build.system import stopwatch
from modelport.build.tune.stored_gate import StoredCheck
from modelport.build.verify.generation import check_generation
from modelport.build.verify.stored import read_stored_gate
from modelport.build.workers.artifact_tasks import close_all, compile_entry, hold
from modelport.build.workloads.generation_tasks import time_generator
from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.golden import replay
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import open_bundle
from modelport.runtime.engines.runner import find_runtime, kv_cache_of
from modelport.runtime.generation.generator import TokenGenerator
from modelport.runtime.model.entries import open_entries
from modelport.runtime.model.generating import open_generator
from modelport.runtime.model.runners import Runners
from modelport.runtime.system.gpu import require_gpu


@dataclass(frozen=True)
class Examined:
    problem: str | None = None
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class TimedInputs:
    """Case files for one entry, which is called `calls` times in a run of the model. No `entry` means generating."""

    entry: str | None
    paths: tuple[Path, ...]
    calls: float = 1.0


def compile_artifact(folder: Path, record: ArtifactRecord, threads: int) -> None:
    bundle = open_bundle(folder)
    if record.options.get("device") == "cuda":
        require_gpu(record.name)
    find_runtime(record.runtime)
    for name, entry in bundle.manifest.entries.items():
        examples = tuple(folder / golden.path for golden in record.golden if golden.entry == name)
        path, gate = folder / record.files[name], bundle.manifest.gate
        job = Compilation(path, entry.signature, record.precision, record.options, examples, gate, threads)
        compile_entry(record.format, job)


def examine(folder: Path, record: ArtifactRecord, threads: int) -> Examined:
    bundle = open_bundle(folder)
    check_artifact(bundle, record, with_golden=True)
    runners = Runners(bundle, record, threads)
    runners.open()
    problem, stored = replay(bundle, record, lambda entry: runners[entry]), read_stored_gate(bundle)
    if problem or stored is None:
        return Examined(problem)
    notes: list[str] = []
    for entry in stored.entries:
        hold(entry.name, runners[entry.name], bundle.manifest.entries[entry.name].signature)
        with tempfile.TemporaryDirectory() as scratch:
            check = StoredCheck(entry, bundle.manifest, record, Path(scratch))
            problem = check.problem()
        close_all(folder)
        if problem:
            return Examined(f"{entry.name}: {problem}" if stored.entries[1:] else problem)
        notes += check.notes
    if any(kv_cache_of(runners[entry.name]) for entry in stored.entries):
        generator, gate = _generator(runners), bundle.manifest.gate
        verdict = check_generation(generator, stored.passages, stored.held, record.precision, gate)
        problem = verdict.reason if verdict.status == "rejected" else None
    elif stored.is_chained:
        notes.append("The parts were held to the gate one by one. Chaining them takes the source, and was not run.")
    return Examined(problem, tuple(notes))


def load_for_timing(
    clock: Path, folder: Path, record: ArtifactRecord, threads: int, timed: tuple[TimedInputs, ...]
) -> None:
    runners, streams = Runners(open_bundle(folder), record, threads), record.options.get("streams", 1)
    runners.open()
    for each in timed:
        if each.entry is None:
            time_generator(clock, _generator(runners), runners.bundle.manifest.constants, each.paths[0], streams)
        else:
            stopwatch.load(clock, each.entry, runners[each.entry], each.paths, streams, each.calls)


def _generator(runners: Runners) -> TokenGenerator:
    return open_generator(runners, open_entries(runners), runners.bundle.manifest.constants)
