"""The files that a runtime reads besides the one that it is given. No checksum covers one that is not listed."""

from __future__ import annotations

import os
import posixpath
from pathlib import Path

from modelport.backends.onnx.locations import external_locations
from modelport.bundle.manifest import RESTORE, ArtifactRecord, is_contained
from modelport.bundle.open import Bundle
from modelport.core.errors import InputError, VerificationError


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
    if runtime == "onnxruntime":
        return [posixpath.join(posixpath.dirname(path), name) for name in _external_data(folder, path)]
    beside = {"openvino": f"{posixpath.splitext(path)[0]}.bin", "tensorrt": f"{path}.json"}.get(runtime)
    return [beside] if beside and os.path.lexists(folder / beside) else []


def _external_data(folder: Path, path: str) -> list[str]:
    try:
        locations = sorted({name.removeprefix("./") for name in external_locations(folder / path)})
    except ValueError as error:
        raise VerificationError(f"{path} in the bundle {folder} is not an ONNX file: {error}. {RESTORE}") from None
    for name in locations:
        if not is_contained(name):
            raise InputError(f"{path} keeps weights in {name!r}, a path that leaves its folder. {RESTORE}")
    return locations
