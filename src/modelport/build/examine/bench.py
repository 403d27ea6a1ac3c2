"""Time finished bundles side by side, each artifact in a process of its own."""

import contextlib
import functools
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.build.system import stopwatch
from modelport.build.system.timing import Timing, interleave, typical
from modelport.build.workers import artifact_tasks
from modelport.runtime.bundle.checks import check_artifact
from modelport.runtime.bundle.manifest import ArtifactRecord
from modelport.runtime.bundle.open import Bundle, files_of
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.progress import Progress
from modelport.runtime.core.tensors import Case, Tensors, describe_shapes, read_case, write_case
from modelport.runtime.model.load import default_thread_count
from modelport.runtime.rpc.worker import Worker


@dataclass(frozen=True)
class Contender:
    """With no `inputs` (by entry), it is timed on its first golden vector."""

    name: str
    bundle: Bundle
    record: ArtifactRecord
    inputs: dict[str, list[Tensors]]


@dataclass(frozen=True)
class BenchResult:
    """`memory_bytes` is the whole process's, runtime included. `throughput` is in calls per second."""

    bundle: str
    artifact: str
    threads: int
    latency_ms: float
    throughput: float
    memory_bytes: int
    inputs: str


@dataclass(frozen=True)
class Rounds:
    result: BenchResult
    rounds: list[Timing]


def benchmark(
    contenders: Sequence[Contender], threads: int | None, seconds: float, progress: Progress
) -> list[BenchResult]:
    return [each.result for each in timed_rounds(contenders, threads, seconds, progress)]


def timed_rounds(
    contenders: Sequence[Contender], threads: int | None, seconds: float, progress: Progress
) -> list[Rounds]:
    if not contenders:
        raise InputError("No artifact there can run on this machine.")
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = [stack.enter_context(Worker(each.record.name)) for each in contenders]
        counts = [threads or default_thread_count(each.bundle, each.record) for each in contenders]
        shapes = []
        for each, worker, count in zip(contenders, workers, counts, strict=True):
            progress(f"Loading {each.record.name} of {each.name}")
            shapes.append(_load(each, worker, count, folder))
        progress("Timing")
        rounds = interleave([functools.partial(_run_round, worker, folder) for worker in workers], seconds)
        results = [
            BenchResult(
                each.name, each.record.name, count, 1000 * timing.latency, 1 / timing.interval, worker.rss(), shape
            )
            for each, count, timing, worker, shape in zip(
                contenders, counts, map(typical, rounds), workers, shapes, strict=True
            )
        ]
    return list(map(Rounds, results, rounds))


def _run_round(worker: Worker, folder: Path, seconds: float) -> Timing:
    return worker.call(stopwatch.run_round, folder, seconds)


def _load(contender: Contender, worker: Worker, threads: int, folder: Path) -> str:
    bundle, record = contender.bundle, contender.record
    check_artifact(bundle, record, with_golden=True)
    artifact = files_of(bundle, record)
    cases: dict[str, tuple[Path, ...]] = {}
    for name, entry in bundle.manifest.entries.items():
        worker.call(artifact_tasks.open_entry, artifact, name, entry.signature, threads)
        cases[name] = tuple(bundle.folder / golden.path for golden in record.golden if golden.entry == name)[:1]
        if name in contender.inputs:
            cases[name] = tuple(folder / f"{len(cases)}-{n}.npz" for n in range(len(contender.inputs[name])))
            for path, inputs in zip(cases[name], contender.inputs[name], strict=True):
                write_case(path, Case(inputs))
        if not cases[name]:
            raise InputError(f"{contender.name} has no golden vectors to time. Add --samples.")
        worker.call(artifact_tasks.load_for_timing, folder, name, cases[name], record.options.get("streams", 1), 1.0)
    first = next(iter(cases.values()))
    return describe_shapes(read_case(first[0]).inputs) + (f" and {len(first) - 1} more" if first[1:] else "")
