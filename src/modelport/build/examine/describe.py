"""What a bundle or a model file holds, without running it."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modelport.build.core.contents import Contents
from modelport.build.core.table import Inspector, kind_of_file, records
from modelport.runtime.bundle.archive import names_archive
from modelport.runtime.bundle.build_record import BuildRecord
from modelport.runtime.bundle.open import is_bundle, open_bundle
from modelport.runtime.core.errors import InputError, is_installed, require
from modelport.runtime.core.signature import Signature


@dataclass(frozen=True)
class ArtifactInfo:
    name: str
    notes: tuple[str, ...]
    size_bytes: int
    operators: dict[str, int]
    build: BuildRecord | None = None


@dataclass(frozen=True)
class Description:
    kind: str
    entries: dict[str, Signature]
    artifacts: tuple[ArtifactInfo, ...]
    constants: dict[str, Any] = field(default_factory=dict)
    assets: tuple[str, ...] = ()


def describe(path: Path) -> Description:
    inspector = None if is_bundle(path) else kind_of_file(Inspector, path)
    is_prefix = inspector is not None and path.suffix.lower() not in inspector.suffixes
    if not path.exists() and not is_prefix:
        raise InputError(f"{path} does not exist. Check the path.")
    if inspector is None and (path.is_dir() or names_archive(path)):
        return _describe_bundle(path)
    if inspector is None:
        kinds = records(Inspector).values()
        folders = "".join(f"a {kind.name}, " for kind in kinds if kind.markers)
        suffixes = ", ".join(suffix for kind in kinds for suffix in kind.suffixes)
        raise InputError(f"{path} is not a bundle or a saved model. Give a bundle, {folders}or one of {suffixes}.")
    contents = _read(inspector, path)
    files = contents.files or (path, *path.rglob("*"))
    size = sum(file.stat().st_size for file in files if file.is_file())
    artifact = ArtifactInfo(files[0].name, (), size, dict(contents.operators.most_common()))
    return Description(contents.kind, contents.entries, (artifact,))


def _describe_bundle(path: Path) -> Description:
    bundle = open_bundle(path)
    manifest, artifacts = bundle.manifest, []
    for record in manifest.artifacts:
        files = [bundle.folder / each for each in record.files.values()]
        operators = sum(map(_count_operators, files), Counter[str]())
        role = {manifest.default: ["default"], manifest.fallback: ["fallback"]}.get(record.name, [])
        notes = (*role, record.status, *(f"on {cpu}" for cpu in record.verified_on))
        size = sum(file.stat().st_size for file in files[0].parent.rglob("*") if file.is_file())
        artifacts.append(ArtifactInfo(record.name, notes, size, dict(operators.most_common()), record.build))
    entries = {name: entry.signature for name, entry in manifest.entries.items()}
    return Description(f"bundle of {manifest.source}", entries, tuple(artifacts), manifest.constants, manifest.assets)


def _count_operators(path: Path) -> Counter[str]:
    """None are listed where the library that reads the file is missing, or where it is compiled, as a plan is."""
    inspector = kind_of_file(Inspector, path)
    if inspector is None or not all(is_installed(need.module) for need in inspector.needs):
        return Counter()
    return _read(inspector, path).operators


def _read(inspector: Inspector, path: Path) -> Contents:
    for need in inspector.needs:
        require(need.module, need.extra, f"Reading {path.name}")
    contents: Contents = inspector.load()(path)
    return contents
