"""The files that a runtime reads besides the one that it is given. No checksum covers one that is not listed."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path, PurePosixPath

from modelport.bundle.manifest import RESTORE, ArtifactRecord, is_contained
from modelport.bundle.open import Bundle
from modelport.core.errors import InputError, VerificationError
from modelport.core.table import format_of_runtime, resolve


def side_files(bundle: Bundle, record: ArtifactRecord, path: str) -> list[str]:
    """Their paths in the bundle. Raises if one leaves the bundle, or is not in the manifest."""
    try:
        names = _named_by(bundle.folder, record.runtime, path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    for name in names:
        if name not in bundle.manifest.files:
            raise VerificationError(f"{path} would read {name!r}, which is not in the bundle's manifest. {RESTORE}")
    return names


def _named_by(folder: Path, runtime: str, path: str) -> list[str]:
    if (folder / path).is_dir():
        held = (each for each in (folder / path).rglob("*") if each.is_symlink() or not each.is_dir())
        return sorted(each.relative_to(folder).as_posix() for each in held if not each.name.startswith("."))
    format, inner = format_of_runtime(runtime), PurePosixPath(path)
    if format is None:
        return []
    names = _referred_to(folder, path, format.side_files) if format.side_files else []
    for beside in (each.format(name=inner.name, stem=inner.stem) for each in (format.beside, format.cached)):
        if beside and os.path.lexists(folder / inner.parent / beside):
            names.append(beside)
    return [posixpath.join(posixpath.dirname(path), name) for name in names]


def _referred_to(folder: Path, path: str, reader: str) -> list[str]:
    try:
        names: list[str] = resolve(reader)(folder / path)
    except ValueError as error:
        raise VerificationError(f"{path} in the bundle {folder} is {error}. {RESTORE}") from None
    for name in names:
        if not is_contained(name):
            raise InputError(f"{path} keeps weights in {name!r}, a path that leaves its folder. {RESTORE}")
    return names
