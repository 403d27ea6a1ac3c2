"""manifest.json: what a bundle holds, and the checksum of each file.

Every format version stays readable. A new key needs a default, since older bundles lack it; a change that an older
reader would misread needs a new FORMAT_VERSION. That goes for the core records that are stored here too.
"""

import dataclasses
import functools
import hashlib
import io
import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
from pydantic import Field, TypeAdapter, ValidationError

from modelport.runtime.bundle.build_record import BuildRecord
from modelport.runtime.core.domain import Domain, narrowness
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.errors import InputError, VerificationError, first_line
from modelport.runtime.core.forms import CallForm
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.rows import ROWS_APART, RowSplit
from modelport.runtime.core.signature import IdRange, Signature
from modelport.runtime.core.status import Objective, Status
from modelport.runtime.engines.table import engine_of
from modelport.runtime.generation.rules import TOKENS, least_reader
from modelport.runtime.system.cpu import Cpu
from modelport.runtime.tasks.record import TaskRecord

FORMAT_VERSION = 6
MANIFEST_NAME = "manifest.json"
MAX_MANIFEST_BYTES = 16 << 20
MAX_NESTING = 64
MAX_DEPTH = 32  # Of a path in the bundle.
_MAX_THREADS = 1 << 16

RESTORE = "Copy the bundle again, or build it again."
# A backslash and a drive letter lead out of the folder on Windows.
_UNSAFE = re.compile(r"[\x00-\x1f\\\ud800-\udfff]|^[A-Za-z]:")


@dataclass(frozen=True)
class EntryRecord:
    """One entry of a bundle. `state` maps an output to the input that it feeds on the next call.

    `initial_state` is the path of a Case file whose inputs are the state of the first call. `ids` has the inputs
    that index a table.
    """

    signature: Signature
    state: dict[str, str] = field(default_factory=dict)
    initial_state: str | None = None
    form: CallForm | None = None
    ids: dict[str, IdRange] = field(default_factory=dict)


@dataclass(frozen=True)
class Golden:
    """A Case file that holds its artifact's own outputs.

    `noise` is by output. For an fp32 artifact, it is the source's largest rounding error there, where that is large.
    For a lossy one, it is the root mean square of its own error. Older bundles have none.
    """

    entry: str
    path: str
    noise: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = field(default_factory=dict)


@dataclass(frozen=True)
class ArtifactRecord:
    """`files` maps each entry to the file or folder that its runtime opens; `options` are that runtime's.

    `rejected_on` are the CPUs where `tune` found it wrong. Older bundles have no `build`.
    """

    name: str
    format: str
    precision: str
    runtime: str
    status: Status
    files: dict[str, str]
    options: dict[str, Any]
    golden: tuple[Golden, ...]
    verified_on: tuple[Cpu, ...]
    rejected_on: tuple[Cpu, ...] = ()
    build: BuildRecord | None = None


@dataclass(frozen=True)
class Manifest:
    """Paths are relative to the bundle, with "/". `files` gives the SHA-256 of every file but the manifest."""

    format_version: int
    source: str
    default: str
    fallback: str | None
    entries: dict[str, EntryRecord]
    artifacts: tuple[ArtifactRecord, ...]
    gate: Gate
    threads: int
    cpu: Cpu
    versions: dict[str, str]
    constants: dict[str, Any]
    assets: tuple[str, ...]
    files: dict[str, str] = field(default_factory=dict)
    task: TaskRecord | None = None
    ignored_inputs: tuple[str, ...] = ()  # What a tokenizer may give, and the source has no use for.
    objective: Objective | None = None  # Older bundles do not say.
    holdout: str | None = None  # The folder of the stored gate, with the user's samples.
    tuned_on: Cpu | None = None  # Where `tune` last chose the default.
    settings: dict[str, Any] = field(default_factory=dict)  # The options that were given, which `--like` takes over.


_Count: TypeAlias = Annotated[int, Field(ge=1, le=_MAX_THREADS, strict=True)]
_Size: TypeAlias = Annotated[int, Field(ge=0, strict=True)]


@dataclass(frozen=True)
class _Options:
    """The runtime options that are read outside a runtime. A runtime may have others."""

    threads: _Count = 1
    streams: _Count = 1
    specialize: dict[str, dict[str, _Size]] = field(default_factory=dict)
    profile: dict[str, dict[str, tuple[_Size, _Size, _Size]]] = field(default_factory=dict)
    methods: dict[str, str] = field(default_factory=dict)
    rows_apart: dict[str, RowSplit] = field(default_factory=dict)
    domains: dict[str, Domain] = field(default_factory=dict)
    device: Literal["cpu", "cuda"] = "cpu"
    compiled_gain: Annotated[float, Field(strict=True)] = 1.0
    rounded_lengths: dict[str, str] = field(default_factory=dict)


def least_version(
    artifacts: Sequence[ArtifactRecord],
    entries: Mapping[str, EntryRecord],
    constants: Mapping[str, Any],
    task: TaskRecord | None = None,
) -> int:
    """A bundle is written in the oldest format whose readers would get it right."""
    on_gpu = [engine_of(each.runtime) for each in artifacts if each.options.get("device") == "cuda"]
    if any(engine.library == "torch" for engine in on_gpu):  # An older reader would run it on the CPU.
        return 6
    is_narrowed = any(narrowness(each.options)[0] for each in artifacts)
    writes = any(entry.form and entry.form.written for entry in entries.values())
    if is_narrowed or writes or least_reader(entries, constants) == 5 or (task and task.needs_format_5):
        return 5
    for entry in entries.values():
        specs = (*entry.signature.inputs, *entry.signature.outputs)
        if entry.form or any(spec.name == SEED or spec.dtype == "str" for spec in specs):
            return 4
    return max(least_reader(entries, constants), *(2 if ROWS_APART in each.options else 1 for each in artifacts))


def write_manifest(folder: Path, manifest: Manifest) -> Manifest:
    """Hash the folder's files into `files` and write the manifest, so call it last. Returns it as readers see it."""
    names = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())
    files = {name: _sha256(_inside(folder, name)) for name in names if name != MANIFEST_NAME}
    return save_manifest(folder / MANIFEST_NAME, dataclasses.replace(manifest, files=files))


def save_manifest(path: Path, manifest: Manifest) -> Manifest:
    """Write the manifest with the checksums that it already has."""
    data = dataclasses.asdict(manifest)
    if manifest.task and manifest.task.picture and not manifest.task.picture.letterbox:
        del data["task"]["picture"]["letterbox"]  # Older readers refuse any key of preprocessing that they do not know.
    text = json.dumps(data, indent=2, default=_plain).encode() + b"\n"
    written = _parse(text, path)  # A bundle that could not be read is never written.
    path.write_bytes(text)
    return written


def read_manifest(folder: Path) -> Manifest:
    path = _inside(folder, MANIFEST_NAME)
    try:
        if not path.is_file():
            raise InputError(f"{folder} is not a bundle: it has no {MANIFEST_NAME}. Give the folder that -o named.")
        with path.open("rb") as file:
            text = file.read(MAX_MANIFEST_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    return _parse(text, path)


def looks_like_manifest(text: bytes) -> bool:
    """True for any version of our manifest. Many other tools write a manifest.json too."""
    try:
        data = json.loads(text)
    except (ValueError, RecursionError):
        return False
    return isinstance(data, dict) and {"format_version", "artifacts", "files"} <= data.keys()


def listed_files(text: bytes) -> set[str]:
    """The files that a manifest of any version claims, itself included, however damaged the rest of it is."""
    files = json.loads(text)["files"] if looks_like_manifest(text) else None
    return {MANIFEST_NAME, *(files if isinstance(files, dict) else ())}


def check_files(folder: Path, manifest: Manifest, only: Iterable[str] | None = None) -> None:
    """Compare files with their checksums: all of them, or those at or under the relative paths in `only`."""
    for name in manifest.files if only is None else files_under(manifest, only):
        with open_listed(folder, name) as file:
            check_checksum(folder, manifest, name, hashlib.file_digest(file, "sha256").hexdigest())


def files_under(manifest: Manifest, paths: Iterable[str]) -> list[str]:
    """The listed files at or under these relative paths."""
    wanted = {path.rstrip("/") for path in paths}
    return [name for name in manifest.files if wanted & set(itertools.accumulate(name.split("/"), "{}/{}".format))]


def open_listed(folder: Path, name: str) -> io.BufferedReader:
    path = folder / name
    try:
        if not _inside(folder, name).is_file():
            raise VerificationError(f"{name} is missing from the bundle {folder}. {RESTORE}")
        return path.open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None


def check_checksum(folder: Path, manifest: Manifest, name: str, found: str) -> None:
    expected = manifest.files[name]
    if found != expected:
        raise VerificationError(
            f"{name} in the bundle {folder} is damaged or was changed: "
            f"its SHA-256 checksum begins {found[:12]}, not {expected[:12]}. {RESTORE}"
        )


def is_contained(name: str) -> bool:
    """True for a plain relative path, which cannot lead out of its folder on any system."""
    return not _UNSAFE.search(name) and not {"", ".", ".."} & set(name.split("/"))


def _inside(folder: Path, name: str) -> Path:
    if not Path(os.path.realpath(folder / name)).is_relative_to(os.path.realpath(folder)):
        raise InputError(f"{name} in {folder} is a link that leaves the bundle. Replace the link with the file itself.")
    return folder / name


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _plain(value: Any) -> Any:
    if type(value).__module__ == "numpy":
        return value.tolist()
    raise InputError(f"a bundle cannot hold a {type(value).__name__} as a constant. Use numbers, text, lists or dicts.")


@functools.cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _validated(kind: type, data: Any, path: Path, place: str = "") -> Any:
    try:
        return _adapter(kind).validate_python(data)
    except ValidationError as error:
        first = error.errors()[0]
        where = place + ".".join(map(str, first["loc"]))
        raise InputError(f"{path} is damaged: {where}: {first['msg']}. {RESTORE}") from None


def _nests_too_deep(data: Any) -> bool:
    level = [data]
    for _ in range(MAX_NESTING):
        parts = (each.values() if isinstance(each, dict) else each for each in level)
        level = [part for each in parts for part in each if isinstance(part, dict | list)]
    return bool(level)


def _parse(text: bytes, path: Path) -> Manifest:
    if len(text) > MAX_MANIFEST_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_MANIFEST_BYTES >> 20} MiB. Keep large data in assets.")
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: it is not JSON ({first_line(error)}). {RESTORE}") from None
    # The version is read first: a newer manifest need not have any of the other keys.
    version = data.get("format_version") if isinstance(data, dict) else None
    if type(version) is not int or version < 1:
        raise InputError(f"{path} is damaged, or is not modelport's: it has no valid format_version. {RESTORE}")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} has format version {version}, which is newer than this modelport reads ({FORMAT_VERSION}). "
            "Upgrade modelport."
        )
    if _nests_too_deep(data):
        raise InputError(f"{path} is nested past the limit of {MAX_NESTING} levels. Keep such data in assets.")
    manifest: Manifest = _validated(Manifest, data, path)
    for number, artifact in enumerate(manifest.artifacts):
        if artifact.options:
            _validated(_Options, artifact.options, path, f"artifacts.{number}.options.")
    if problem := next(_problems(manifest), None):
        raise InputError(f"{path} is not valid: {problem}. {RESTORE}")
    return manifest


def _problems(manifest: Manifest) -> Iterator[str]:
    used = [*manifest.assets, *filter(None, [manifest.holdout])]
    used += [entry.initial_state for entry in manifest.entries.values() if entry.initial_state is not None]
    for artifact in manifest.artifacts:
        used += [*artifact.files.values(), *(golden.path for golden in artifact.golden)]
    for path in (*manifest.files, *used):
        if not is_contained(path):
            yield f"the path {path!r} leaves the bundle, or is not a plain relative path"
        if path.count("/") >= MAX_DEPTH:
            yield f"the path {path[:80]!r} is over the limit of {MAX_DEPTH} levels"
    folders = {path[: slash.start()] for path in manifest.files for slash in re.finditer("/", path[:4096])}
    for path in used:
        if path not in manifest.files and path not in folders:
            yield f"{path!r} is used, but is not among the bundle's files"

    names = [artifact.name for artifact in manifest.artifacts]
    if len(set(names)) < len(names):
        yield "two artifacts have the same name"
    for role, name in (("default", manifest.default), ("fallback", manifest.fallback)):
        if name is not None and name not in names:
            yield f"the {role} artifact {name!r} is not among its artifacts"
    if not manifest.entries:
        yield "it has no entries"
    outputs = {TOKENS, *(name for entry in manifest.entries.values() for name in entry.signature.output_names)}
    if manifest.task and not (manifest.task.outputs and outputs.issuperset(manifest.task.outputs)):
        yield "its task reads an output that it does not have"
    if not 1 <= manifest.threads <= _MAX_THREADS:
        yield "threads is out of range"
    for artifact in manifest.artifacts:
        for entry in manifest.entries.keys() - artifact.files.keys():
            yield f"artifact {artifact.name!r} has no file for entry {entry!r}"
        for entry in {*artifact.files, *(golden.entry for golden in artifact.golden)} - manifest.entries.keys():
            yield f"artifact {artifact.name!r} names the unknown entry {entry!r}"
        for entry, split in _adapter(_Options).validate_python(artifact.options).rows_apart.items():
            if entry not in manifest.entries or not split.fits(manifest.entries[entry].signature):
                yield f"artifact {artifact.name!r} keeps rows apart along an axis that entry {entry!r} lacks"
        for entry, mask in _adapter(_Options).validate_python(artifact.options).rounded_lengths.items():
            specs = manifest.entries[entry].signature.inputs if entry in manifest.entries else ()
            if not any(spec.name == mask and len(spec.shape) == 2 and isinstance(spec.shape[1], str) for spec in specs):
                yield f"artifact {artifact.name!r} rounds lengths by a mask that entry {entry!r} lacks"
        for entry, domain in _adapter(_Options).validate_python(artifact.options).domains.items():
            taken = manifest.entries[entry].signature if entry in manifest.entries else Signature(())
            if domain.peaks.keys() - taken.input_names or domain.least_sizes.keys() - taken.axes.keys():
                yield f"the domain of artifact {artifact.name!r} names something that entry {entry!r} lacks"

    for entry, record in manifest.entries.items():
        signature = record.signature
        if record.form and record.form.variant_of not in (None, *(manifest.entries.keys() - {entry})):
            yield f"entry {entry!r} is a variant of an unknown entry"
        for axis in {a for spec in signature.inputs for a in spec.shape if isinstance(a, str)} - signature.axes.keys():
            yield f"entry {entry!r} uses the undeclared axis {axis!r}"
        for spec in (*signature.inputs, *signature.outputs):
            if not _is_dtype(spec.dtype) or any(isinstance(size, int) and size < 0 for size in spec.shape):
                yield f"the tensor {spec.name!r} of entry {entry!r} has an unknown dtype or a negative size"
        widths = {spec.name: spec.shape[-1:] for spec in signature.inputs if "int" in spec.dtype}
        for name, ids in record.ids.items():
            if name not in widths or len(ids.low) != len(ids.high) or len(ids.low) not in (1, *widths[name]):
                yield f"the ids of {name!r} do not fit entry {entry!r}"
        written = record.form.written if record.form else {}
        if written.keys() - signature.output_names or set(written.values()) - {*signature.input_names}:
            yield f"entry {entry!r} writes an unknown tensor"
        for name, bounds in signature.axes.items():
            if bounds.min < 0 or not bounds.allows(bounds.min):
                yield f"the axis {name!r} of entry {entry!r} allows no size"
        unknown = record.state.keys() - signature.output_names | set(record.state.values()) - {*signature.input_names}
        for tensor in unknown:
            yield f"the state of entry {entry!r} names the unknown tensor {tensor!r}"


def _is_dtype(name: str) -> bool:
    # NumPy counts a string's width into its name, and knows bfloat16 only once ml_dtypes is imported.
    return name in np.sctypeDict or bool(re.fullmatch(r"(str|bytes)\d+|bfloat16", name))
