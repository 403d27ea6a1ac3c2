"""Write a bundle as a folder that transformers.js or onnxruntime-web opens as it is."""

import dataclasses
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from modelport.backends.web import emulator, transformers_js
from modelport.backends.web.backend import WEB
from modelport.backends.web.one_file import write_one_file
from modelport.build.deploy.destination import staged_package
from modelport.build.targets.replay import replay_on, why_not_on
from modelport.runtime.bundle.golden import read_stored
from modelport.runtime.bundle.manifest import ArtifactRecord, Manifest
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.bundle.snapshot import Snapshot, snapshot_of
from modelport.runtime.core.domain import left_out
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.core.rows import ROWS_APART
from modelport.runtime.server.names import check_entries, plain_name
from modelport.runtime.tasks.record import PROCESSOR

_INDEX = "modelport.json"
# For each precision, what transformers.js calls it, and how it ends the file's name.
_DTYPES = {"fp32": ("fp32", ""), "int8": ("q8", "_quantized"), "fp16": ("fp16", "_fp16")}
_BUILD_AGAIN = "Build the bundle with --target web"


@dataclass(frozen=True)
class WebModel:
    """`files` has each entry's path in the folder. `checked` says what a browser has run."""

    artifact: str
    dtype: str
    files: dict[str, str]
    checked: str


@dataclass(frozen=True)
class WebFolder:
    """The first of the `models` is the one that transformers.js takes."""

    models: tuple[WebModel, ...]
    opens_in: tuple[str, ...]
    notes: tuple[str, ...]


def package_for_web(
    bundle: Bundle, output: Path, artifact: str | None, entries: Sequence[str], force: bool
) -> WebFolder:
    manifest = bundle.manifest
    check_entries(bundle, entries)
    with staged_package(output, bundle, _INDEX, force) as (folder, index):
        bundle = snapshot_of(bundle, bundle.artifact(artifact), with_golden=True)
        records, notes = _choose(bundle, artifact)
        stems = _stems(manifest, entries or list(manifest.entries))
        (folder / "onnx").mkdir()
        models = tuple(_write_model(bundle, record, checked, stems, folder) for record, checked in records)
        _copy_assets(bundle, folder)
        if not (lacking := transformers_js.why_not(manifest)):
            transformers_js.add_files(manifest, folder, models[0].dtype)
        notes += [*_notes([record for record, _ in records], manifest, not lacking), *filter(None, [lacking])]
        found = WebFolder(models, ("onnxruntime-web", *["transformers.js"] * (not lacking)), tuple(notes))
        index |= dataclasses.asdict(found)
        index["entries"] = {name: _write_entry(bundle, name, stem, folder) for name, stem in stems.items()}
    return found


def _choose(bundle: Snapshot, asked: str | None) -> tuple[list[tuple[ArtifactRecord, str]], list[str]]:
    """The first of each precision that a browser gets right, with how it was checked; and notes on the others."""
    first = bundle.artifact(asked)
    others = [] if asked else [each for each in bundle.manifest.artifacts if each is not first]
    chosen: dict[str, tuple[ArtifactRecord, str]] = {}
    problems, is_wrong = [], False
    for record in (each for each in (first, *others) if each.precision not in chosen):
        bundle.take(record, with_golden=True)
        reason = why_not_on(WEB, record) or (record.precision not in _DTYPES and f"a browser has no {record.precision}")
        if not reason and not asked and (wrong := left_out(record.options)):
            reason = f"it is wrong for {wrong}, which a page cannot keep from it unless --artifact names it"
        if reason:
            problems.append(f"{record.name} is left out: {reason}.")
            continue
        try:
            chosen[record.precision] = record, _check_in_browser(bundle, record)
        except VerificationError as error:
            problems.append(f"{error} It is left out.")
            is_wrong = True
    if not chosen:
        raise (VerificationError if is_wrong else InputError)(f"{' '.join(problems)} {_BUILD_AGAIN}.")
    return list(chosen.values()), problems + [f"{_BUILD_AGAIN}, to search for what runs there."] * bool(problems)


def _check_in_browser(bundle: Bundle, record: ArtifactRecord) -> str:
    if gated := [cpu for cpu in record.verified_on if cpu.architecture == WEB.cpu.architecture]:
        return f"held to the gate on {gated[0].name}"
    try:
        browser = emulator.find()
    except InputError:
        return "not run in a browser, for which modelport env web sets one up"
    if not record.golden:
        return "not run in a browser, since it has no golden vectors"
    replay_on(WEB, bundle, record)
    return f"golden vectors replayed on {browser.name}"


def _stems(manifest: Manifest, entries: Sequence[str]) -> dict[str, str]:
    if len(manifest.entries) == 1:
        return {entries[0]: "model"}
    stems = {entry: plain_name(entry) for entry in entries}
    if len(set(stems.values()) - {""}) < len(stems):
        return {entry: f"{stem}_{number}" for number, (entry, stem) in enumerate(stems.items())}
    return stems


def _write_model(bundle: Bundle, record: ArtifactRecord, checked: str, stems: dict[str, str], folder: Path) -> WebModel:
    dtype, ending = _DTYPES[record.precision]
    files = {entry: f"onnx/{stem}{ending}.onnx" for entry, stem in stems.items()}
    for entry, path in files.items():
        write_one_file(bundle.folder / record.files[entry], folder / path)
    return WebModel(record.name, dtype, files, checked)


def _copy_assets(bundle: Bundle, folder: Path) -> None:
    """The processor's files go to the top."""
    for name in (Path(each) for each in bundle.manifest.files if each.startswith("assets/")):
        inside = name.relative_to("assets")
        target = folder / (inside.relative_to(PROCESSOR) if inside.parts[0] == PROCESSOR else name)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(bundle.folder / name, target)


def _write_entry(bundle: Bundle, name: str, stem: str, folder: Path) -> dict[str, Any]:
    """Each tensor of the initial state gets a file of its raw bytes."""
    entry, initial = bundle.manifest.entries[name], {}
    first = read_stored(bundle, entry.initial_state).inputs if entry.initial_state else {}
    for number, (tensor, array) in enumerate(first.items()):
        initial[tensor] = {"dims": array.shape, "file": f"onnx/{stem}.state{number}.bin"}
        (folder / str(initial[tensor]["file"])).write_bytes(array.tobytes())
    return dataclasses.asdict(entry) | {"initial_state": initial}


def _notes(records: Sequence[ArtifactRecord], manifest: Manifest, has_pipelines: bool) -> Iterator[str]:
    for record in records:
        if record.status != "verified":
            yield f"{record.name} is {record.status}, not verified."
        if ROWS_APART in record.options:
            yield f"Give {record.name} one row at a time, since the rows of a batch would affect each other."
    if any(SEED in entry.signature.input_names for entry in manifest.entries.values()):
        yield f'Send 0 as "{SEED}", so that the model draws its own noise.'
    task = manifest.task
    if task and has_pipelines and task.name == "embed" and task.outputs != ("last_hidden_state",):
        yield f'The embedding is the output "{task.outputs[0]}" of AutoModel. A pipeline pools in its own way.'
    if task and task.text and task.text.prefix:
        yield f"Put {task.text.prefix!r} before each text, as the source does."
    if task and task.text and task.text.lower_case:
        yield "Give the text in lower case, as the source does."
