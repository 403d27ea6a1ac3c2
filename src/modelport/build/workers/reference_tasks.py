"""The source worker's tasks for making the reference. A `target` is an empty folder, which may go into the cache."""

import dataclasses
import functools
import pickle
import sys
from importlib import metadata
from pathlib import Path

from modelport.build.core.fidelity import Hint
from modelport.build.core.table import backends
from modelport.build.reference.code import hash_code
from modelport.build.reference.explore import AFTER_PROBES, Exploration
from modelport.build.reference.extremes import probe_empty_axes, probe_large_integers
from modelport.build.reference.hints import find_hints
from modelport.build.reference.holdout import answer_samples
from modelport.build.reference.parts import movements_of, share_axis_names
from modelport.build.reference.probes import Probe, Prober, ProberState, Probes
from modelport.build.reference.reference import EntryReference, Reference
from modelport.build.reference.session import Session
from modelport.build.reference.task.settle import SettledTask, settle_task
from modelport.build.sources import live
from modelport.build.system.cache import our_code
from modelport.build.system.records import load_record, save_record
from modelport.build.workers.source_tasks import LABELS, entry_folder, labels_of, session_of
from modelport.runtime.core.digest import digest
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import read_case
from modelport.runtime.core.tolerance import first_difference
from modelport.runtime.rpc.memory import give_back_memory
from modelport.runtime.tasks.record import TaskRecord


def prepare(folder: Path, gate: Gate, lossy: bool, keeps_samples: bool) -> dict[str, str | None]:
    """Store the samples. Gives each entry's key in the cache, or None if its probes must not be kept."""
    session, keys = session_of(folder), dict[str, str | None]()
    session.lift()
    parts = session.captured = session.parts()
    if parts:
        parts.run(session.samples(None), folder / "whole", lossy)
    # Probes are cut from the samples, and hold most of what those do.
    may_keep = (keeps_samples and not session.source.entry_samples) or not session.has_real_samples
    for name in session.source.entries:
        place = entry_folder(folder, name)
        place.mkdir()
        prepared = session.prepared[name] = session.new_entry(name, place, parts)
        prepared.store(session.samples(name, parts), gate, lossy)
        (place / LABELS).write_bytes(pickle.dumps({kept.path.name: kept.label for kept in prepared.kept}))
        # In the caller's own process, anything at all may have been patched.
        can_be_cached = prepared.can_be_cached and not live.is_held(folder) and may_keep
        keys[name] = None
        if can_be_cached:
            keys[name] = digest(prepared.key(session.ref, session.has_real_samples), _versions(), our_code())
    return keys


def explore(folder: Path, entry: str, target: Path, gate: Gate) -> None:
    session = session_of(folder)
    exploration = Exploration(session.prepared[entry], target, session.ref, session.has_real_samples_for(entry))
    save_record(target, exploration.run(gate))


def find_changes(folder: Path, entry: str, kept: Path, gate: Gate) -> str | None:
    """None if the probes in the folder `kept` still hold. Otherwise a hash of what is different now."""
    reference, first = load_record(kept, EntryReference), session_of(folder).prepared[entry].first
    code = hash_code(reference.code)
    is_steady = not first_difference(first.outputs, read_case(kept / AFTER_PROBES).outputs, gate)
    return None if is_steady and reference.fingerprint.endswith(code) else digest(code, gate.rtol, gate.atol)


def assemble(folder: Path, found: dict[str, tuple[Path, str | None]]) -> Reference:
    """`found` has the folder of each entry's probes, and its key."""
    session = session_of(folder)
    source, parts = session.source, session.captured
    calls, owners = parts.calls if parts else {}, dict[int, str]()
    entries = []
    for name, (kept, key) in found.items():
        prepared, entry = session.prepared[name], load_record(kept, EntryReference)
        is_first_owner = owners.setdefault(id(prepared.entry.owner()), name) == name
        entries.append(
            dataclasses.replace(
                entry,
                key=key,
                samples=tuple(dataclasses.replace(sample, label=None) for sample in prepared.kept),
                seconds_per_call=prepared.time_call(entry.timing),
                device=prepared.entry.device_type(),
                size_bytes=prepared.entry.size_bytes() if is_first_owner else 0,
                streams=prepared.streams.streams(source.constants) if prepared.streams else None,
                form=source.forms.get(name),
                calls=calls.get(name, 1.0),
            )
        )
    give_back_memory()
    shared = share_axis_names(entries, {entry.name: movements_of(entry) for entry in entries if entry.name in calls})
    runs = parts.runs() if parts else ()
    warnings = _warnings(session, entries)
    return Reference(source.name, tuple(shared), source.constants, warnings, _versions(), runs, tuple(calls))


def _warnings(session: Session, entries: list[EntryReference]) -> tuple[str, ...]:
    warnings = list(session.source.warnings)
    if clips := list(dict.fromkeys(session.source.encoder.cut_short)):
        others = f" and of {len(clips) - 1} more" if clips[1:] else ""
        warnings.append(f"The model's processor keeps only the start of {clips[0]}{others}. The rest was not used.")
    for entry in entries:
        warnings += entry.warnings
        if not session.has_real_samples and not session.ref.synthetic:
            warnings.append(f'No samples were given, so "{entry.name}" was checked on made-up inputs only.')
    return tuple(warnings)


def settle(folder: Path, signatures: dict[str, Signature]) -> SettledTask:
    return settle_task(session_of(folder), signatures, folder)


def hints(folder: Path, reference: EntryReference, gate: Gate, task: TaskRecord | None) -> dict[str, Hint]:
    return find_hints(session_of(folder).source, reference, gate, labels_of(folder, reference.name), task)


def answer_holdout(folder: Path, reference: EntryReference, hints: dict[str, Hint], target: Path) -> None:
    save_record(target, answer_samples(session_of(folder).source.entries[reference.name], reference, hints, target))


def aim(
    folder: Path, reference: EntryReference, sizes: tuple[int, ...], known: tuple[Probe, ...], target: Path
) -> None:
    prober = Prober.resume(session_of(folder).source.entries[reference.name], reference.prober, known, target)
    prober.aim_at(sizes)
    save_record(target, Probes(tuple(prober.probes)))


def redraw(folder: Path, entry: str, state: ProberState, probe: Probe, target: Path) -> None:
    prober = Prober.resume(session_of(folder).source.entries[entry], state, (), target)
    prober.redraw(probe)
    save_record(target, Probes(tuple(prober.probes)))


def probe_extremes(folder: Path, entry: str, state: ProberState, empty: bool, target: Path) -> None:
    prober = Prober.resume(session_of(folder).source.entries[entry], state, (), target)
    if empty:
        probe_empty_axes(prober)
    else:
        probe_large_integers(prober, state.unbounded)
    save_record(target, Probes(tuple(probe for probe in prober.probes if probe.design != prober.base)))


@functools.cache
def _versions() -> dict[str, str]:
    names = ("modelport", "numpy", *(name for backend in backends() for name in backend.libraries))
    installed = (dist for name in names for dist in metadata.distributions(name=name))
    found = {dist.name.lower().replace("_", "-"): dist.version for dist in installed}
    return {"python": ".".join(map(str, sys.version_info[:3])), **found}
