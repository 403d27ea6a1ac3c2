"""The files that a runtime reads besides the one that it is given. No checksum covers one that is not listed."""

import os
import posixpath
from pathlib import PurePosixPath

from modelport.runtime.bundle.manifest import RESTORE, ArtifactRecord, is_contained
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError, VerificationError
from modelport.runtime.engines.table import engine_of, resolve


def side_files(bundle: Bundle, record: ArtifactRecord, path: str) -> list[str]:
    """The side files' paths in the bundle. Raises if one leaves the bundle, or is not in the manifest."""
    reader, names = engine_of(record.runtime).side_files, []
    if reader and not (bundle.folder / path).is_dir():
        names = [posixpath.join(posixpath.dirname(path), name) for name in _referred_to(bundle, path, reader)]
    return _listed(bundle, path, names) + files_beside(bundle, record, path)


def files_beside(bundle: Bundle, record: ArtifactRecord, path: str) -> list[str]:
    """The side files that a runtime finds by their place. No file is read to tell them."""
    folder, inner = bundle.folder, PurePosixPath(path)
    if (folder / path).is_dir():
        try:
            held = [each for each in (folder / path).rglob("*") if each.is_symlink() or not each.is_dir()]
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
        names = sorted(each.relative_to(folder).as_posix() for each in held if not each.name.startswith("."))
        return _listed(bundle, path, names)
    engine = engine_of(record.runtime)
    patterns = filter(None, (engine.beside, *engine.kv_cache_files))
    names = [str(inner.with_name(each.format(name=inner.name, stem=inner.stem))) for each in patterns]
    return _listed(bundle, path, [name for name in names if os.path.lexists(folder / name)])


def _listed(bundle: Bundle, path: str, names: list[str]) -> list[str]:
    for name in names:
        if name not in bundle.manifest.files:
            raise VerificationError(f"{path} would read {name!r}, which is not in the bundle's manifest. {RESTORE}")
    return names


def _referred_to(bundle: Bundle, path: str, reader: str) -> list[str]:
    try:
        names: list[str] = resolve(reader)(bundle.folder / path)
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}.") from None
    except ValueError as error:
        raise VerificationError(f"{path} in the bundle {bundle.path} is {error}. {RESTORE}") from None
    for name in names:
        if not is_contained(name):
            raise InputError(f"{path} keeps weights in {name!r}, a path that leaves its folder. {RESTORE}")
    return names
