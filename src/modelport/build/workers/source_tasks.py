"""The tasks of the worker that holds the source model. `folder` is the run's own, and names its session."""

import dataclasses
import os
import pickle
from pathlib import Path

from modelport.build.core.job import Built, Job
from modelport.build.core.request import SourceRef
from modelport.build.core.table import Format, Step, records
from modelport.build.reference.initial_state import declare_state
from modelport.build.reference.reference import EntryReference
from modelport.build.reference.session import Session
from modelport.build.reference.task.settle import write_task_assets
from modelport.build.sources import live
from modelport.build.sources.open import open_source
from modelport.build.sources.source import Source
from modelport.build.system import stopwatch
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case, write_case
from modelport.runtime.engines.table import resolve
from modelport.runtime.rpc.memory import give_back_memory
from modelport.runtime.tasks.record import TaskRecord

LABELS = "labels.pickle"

_SESSIONS: dict[Path, Session] = {}


def open_session(folder: Path, ref: SourceRef, threads: int) -> None:
    if not live.is_held(folder):  # TensorFlow sizes its pool once, when the model's first weight is made.
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    objects = live.receive(folder)
    source = open_source(ref, objects, threads, live.is_held(folder))
    if ref.device == "cuda" and source.reference_generator:
        raise InputError(f"{source.name} generates, and generation runs only on the CPU. Drop --device cuda.")
    declare_state(source, ref.state)
    if ref.samples and ref.samples.sample_rate:
        source.constants.setdefault("sample_rate", ref.samples.sample_rate)
    if ref.chunk_seconds:
        source.constants["chunk_seconds"] = ref.chunk_seconds
    _SESSIONS[folder] = Session(ref, source, objects.samples)


def session_of(folder: Path) -> Session:
    return _SESSIONS[folder]


def source_of(folder: Path) -> Source:
    return _SESSIONS[folder].source


def title(folder: Path) -> str:
    return next(iter(source_of(folder).entries.values())).title


def is_open(folder: Path) -> bool:
    return folder in _SESSIONS


def close_session(folder: Path) -> None:
    _SESSIONS.pop(folder, None)
    stopwatch.unload(folder)


def entry_folder(folder: Path, entry: str) -> Path:
    return folder / f"entry-{list(source_of(folder).entries).index(entry)}"


def answer_first_samples(folder: Path, prefix: str) -> list[Path]:
    """Case files with each entry's answers to a few samples."""
    session, paths = _SESSIONS[folder], list[Path]()
    for name, inputs in session.first_calls(folder, 2):
        session.source.entries[name].check_copy([inputs], Gate())
        paths.append(folder / f"{prefix}-{len(paths)}.npz")
        write_case(paths[-1], Case(inputs, session.source.entries[name].first_answer(inputs)))
    return paths


def restore(folder: Path) -> dict[str, str]:
    """Bring a restarted worker's model back to what was probed. Returns each entry's hash."""
    session = _SESSIONS[folder]
    entries = session.source.entries
    return {name: entries[name].fingerprint(entry_folder(folder, name)) for name, _ in session.first_calls(folder, 1)}


def build(folder: Path, step: str, jobs: tuple[Job, ...]) -> Built:
    """Only a joint route has more than one job."""
    source, record = _SESSIONS[folder].source, records(Step)[step]
    if not record.on_device:
        source = dataclasses.replace(source, entries={name: each.on_cpu() for name, each in source.entries.items()})
    try:
        built: Built = record.load()(*((jobs, source) if record.joint else (jobs[0], source.entries[jobs[0].entry])))
        if jobs[0].kv_cache_pairs and not built.declined and (offer := records(Format)[record.gives].add_kv_cache):
            resolve(offer)(jobs[0])
    finally:
        give_back_memory()
    return built


def load_for_timing(folder: Path, entries: tuple[EntryReference, ...]) -> None:
    for each in entries:
        stopwatch.load(folder, each.name, source_of(folder).entries[each.name].as_served(), each.timing, 1, each.calls)


def save_assets(folder: Path, target: Path, task: TaskRecord | None) -> tuple[str, ...]:
    source = source_of(folder)
    for name, write in source.assets.items():
        target.mkdir(exist_ok=True)
        write(target / name)
    return (*source.assets, *(write_task_assets(source, task, target) if task else ()))


def labels_of(folder: Path, entry: str) -> dict[str, object]:
    """By the names of the samples' files."""
    labels: dict[str, object] = pickle.loads((entry_folder(folder, entry) / LABELS).read_bytes())  # noqa: S301
    return labels
