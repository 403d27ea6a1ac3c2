"""The tasks of the worker that holds the source model. `folder` is the run's own, and names its session."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import gc
import itertools
import os
import pickle
import sys
from importlib import metadata
from pathlib import Path
from typing import Any

from modelport.core.errors import InputError
from modelport.core.gate import Gate
from modelport.core.job import Built, Job
from modelport.core.report import TaskMetric
from modelport.core.request import Artifact, SourceRef
from modelport.core.runtime import find_runtime
from modelport.core.signature import Signature
from modelport.core.table import Step, records
from modelport.core.tensors import Case, read_case, write_case
from modelport.core.tolerance import Noise
from modelport.reference.evidence import EntryReference, Reference
from modelport.reference.initial_state import declare_state
from modelport.reference.parts import share_axis_names
from modelport.reference.probes import Probe
from modelport.reference.session import Session
from modelport.sources import live
from modelport.sources.open import open_source
from modelport.sources.source import Source
from modelport.system import stopwatch
from modelport.verify import metrics

_LIBRARIES = (
    "modelport", "numpy", "onnx", "onnx-ir", "onnxruntime", "onnxscript", "torch", "transformers", "openvino", "nncf",
    "tensorflow", "tensorflow-cpu", "keras", "tf-keras", "tf2onnx", "ai-edge-litert", "paddlepaddle", "paddle2onnx",
)  # fmt: skip


_SESSIONS: dict[Path, Session] = {}


def open_session(folder: Path, ref: SourceRef, threads: int) -> None:
    if not live.is_held(folder):  # TensorFlow sizes its pool once, when the model's first weight is made.
        os.environ["TF_NUM_INTRAOP_THREADS"] = str(threads)
    objects = live.receive(folder)
    source = open_source(ref, objects, threads, live.is_held(folder))
    declare_state(source, ref.state)
    if ref.samples and ref.samples.sample_rate:
        source.constants.setdefault("sample_rate", ref.samples.sample_rate)
    if ref.chunk_seconds:
        source.constants["chunk_seconds"] = ref.chunk_seconds
    _SESSIONS[folder] = Session(ref, source, objects.samples)


def source_of(folder: Path) -> Source:
    return _SESSIONS[folder].source


def is_open(folder: Path) -> bool:
    return folder in _SESSIONS


def close_session(folder: Path) -> None:
    _SESSIONS.pop(folder, None)
    stopwatch.unload(folder)


def _entry_folder(folder: Path, session: Session, entry: str) -> Path:
    return folder / f"entry-{list(session.source.entries).index(entry)}"


def answer_first_samples(folder: Path, gate: Gate, prefix: str) -> list[Path]:
    """Case files with each entry's answers to a few samples."""
    session, paths = _SESSIONS[folder], list[Path]()
    for name, _, inputs in session.first_calls(folder, gate, 2):
        paths.append(folder / f"{prefix}-{len(paths)}.npz")
        write_case(paths[-1], Case(inputs, session.source.entries[name].first_answer(inputs)))
    return paths


def study(folder: Path, gate: Gate, seconds: float, lossy: bool) -> Reference:
    session = _SESSIONS[folder]
    source, real, entries, movements = session.source, session.has_real_samples, [], {}
    if parts := session.parts():
        parts.run(session.samples(None), folder / "whole", seconds / 2 if lossy else 0)
    calls, owners = parts.calls if parts else {}, dict[int, str]()
    for name in source.entries:
        place = _entry_folder(folder, session, name)
        place.mkdir()
        entry = session.studies[name] = session.entry_study(name, place, gate, parts)
        evidence = entry.run(session.samples(name, parts), real, session.ref, seconds / len(source.entries), lossy)
        owner = id(getattr(source.entries[name], "module", entry))  # Two methods of one module share its weights.
        size = evidence.size_bytes if owners.setdefault(owner, name) == name else 0
        entries.append(dataclasses.replace(evidence, calls=calls.get(name, 1.0), size_bytes=size))
        movements[name] = entry.movements(evidence.signature) if name in calls else {}
        (place / "labels.pickle").write_bytes(pickle.dumps(entry.labels()))
        if not real and not session.ref.synthetic:
            source.warnings.append(f'No samples were given, so "{name}" was checked on made-up inputs only.')
    known = {name for entry in entries for name in entry.signature.output_names}
    if unknown := set(gate.scores) - known:
        raise InputError(
            f"--scores {min(unknown)}: there is no such output. The outputs are {', '.join(sorted(known))}."
        )
    _give_back_memory()
    chain = parts.probes({group for name in calls for group in session.studies[name].tuned_on}) if parts else ()
    shared = tuple(share_axis_names(entries, movements))
    return Reference(source.name, shared, source.constants, tuple(source.warnings), _versions(), chain, tuple(calls))


def restore(folder: Path, gate: Gate) -> dict[str, str]:
    """Bring a restarted worker's model back to what was studied. Returns each entry's hash."""
    session, hashes = _SESSIONS[folder], {}
    for name, entry, _ in session.first_calls(folder, gate, 1):
        session.studies[name] = entry
        hashes[name] = session.source.entries[name].fingerprint(_entry_folder(folder, session, name))
    return hashes


def build(folder: Path, step: str, jobs: tuple[Job, ...]) -> Built:
    """Only a joint route has more than one job."""
    source, record = _SESSIONS[folder].source, records(Step)[step]
    try:
        built: Built = record.load()(*((jobs, source) if record.joint else (jobs[0], source.entries[jobs[0].entry])))
    finally:
        _give_back_memory()
    return built


def aim(folder: Path, evidence: EntryReference, sizes: tuple[int, ...]) -> tuple[Probe, ...]:
    """More probes, around these sizes."""
    session = _SESSIONS[folder]
    entry = session.studies[evidence.name]
    if entry.prober is None:  # This worker was restarted.
        place = _entry_folder(folder, session, evidence.name)
        place = next(path for n in itertools.count() if not (path := place / f"again-{n}").exists())
        place.mkdir()
        inputs = [read_case(check.path).inputs for check in evidence.checks[:6] if check.kind == "sample"]
        entry.prober = entry.make_prober(inputs, evidence.signature, place)
        entry.prober.explore([evidence.signature.sizes(each) for each in inputs])
    known = len(entry.prober.probes)
    entry.prober.aim_at(sizes)
    return tuple(entry.prober.probes[known:])


def noise(folder: Path, entry: str, case: Path) -> Noise:
    model: Any = _SESSIONS[folder].source.entries[entry]
    if model.framework == "tensorflow":
        from modelport.backends.tensorflow.diagnose.noise import estimate_noise

        return estimate_noise(model, read_case(case))
    if model.framework != "torch":
        return Noise({})
    from modelport.backends.torch.diagnose.noise import measure_noise

    return measure_noise(model, read_case(case))


def score(folder: Path, evidence: EntryReference, gate: Gate, outputs: Path | None) -> TaskMetric | None:
    """The task metric of the hold-out's outputs that are kept in the folder `outputs`; or else the source's own."""
    session = _SESSIONS[folder]
    by_name = pickle.loads((_entry_folder(folder, session, evidence.name) / "labels.pickle").read_bytes())  # noqa: S301
    paths = [probe.path for probe in evidence.holdout]
    labels = [by_name[path.name] for path in paths]
    source = session.source
    task = (
        metrics.choose_scorer(read_case(paths[0]).outputs, labels, gate, source.encoder, source.metric)
        if paths
        else None
    )
    if task is None:
        return None
    answers = (read_case(outputs / path.name if outputs else path).outputs for path in paths)
    return metrics.measure(task, zip(map(read_case, paths), answers, labels, strict=True))


def locate(folder: Path, entry: str, artifact: Artifact, signature: Signature, case: Path, tolerance: float) -> str:
    """Where an artifact first departs from the source on this case; "" if that cannot be told."""
    model: Any = _SESSIONS[folder].source.entries[entry]
    is_keras = model.framework == "tensorflow" and model.layers
    if not is_keras and (model.framework != "torch" or model.origin):
        return ""
    inputs = read_case(case).inputs
    computed = find_runtime(artifact.runtime).intermediates(artifact.files[entry], signature, inputs)
    if is_keras:
        from modelport.backends.tensorflow.diagnose.diverge import find_diverging_layer

        return find_diverging_layer(model, inputs, computed, tolerance)
    from modelport.backends.torch.diagnose.diverge import find_divergence

    return str(find_divergence(model, inputs, computed, tolerance))


def load_for_timing(folder: Path, entries: tuple[EntryReference, ...]) -> None:
    for each in entries:
        stopwatch.load(folder, each.name, source_of(folder).entries[each.name].as_served(), each.timing, 1, each.calls)


def save_assets(folder: Path, target: Path) -> tuple[str, ...]:
    assets = _SESSIONS[folder].source.assets
    for name, write in assets.items():
        target.mkdir(exist_ok=True)
        write(target / name)
    return tuple(assets)


@functools.cache
def _versions() -> dict[str, str]:
    found = {
        dist.name.lower().replace("_", "-"): dist.version
        for name in _LIBRARIES
        for dist in metadata.distributions(name=name)
    }
    return {"python": ".".join(map(str, sys.version_info[:3])), **found}


def _give_back_memory() -> None:
    """glibc keeps what an exporter freed, which would add to every later step's peak."""
    gc.collect(1)
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
