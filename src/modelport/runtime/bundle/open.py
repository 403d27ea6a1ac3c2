"""Open a bundle, whether it is a folder or an archive."""

import contextlib
import os
import tempfile
import weakref
from dataclasses import dataclass
from pathlib import Path

from modelport.runtime.bundle.archive import holds_bundle, unpack
from modelport.runtime.bundle.manifest import (
    MANIFEST_NAME,
    MAX_MANIFEST_BYTES,
    ArtifactRecord,
    Manifest,
    looks_like_manifest,
    read_manifest,
)
from modelport.runtime.core.errors import InputError
from modelport.runtime.engines.runner import Artifact
from modelport.runtime.system.swap import recover
from modelport.runtime.system.workspace import workspace


@dataclass(frozen=True)
class Bundle:
    """An opened bundle, with checksums not yet compared. An archive's `folder` lasts as long as this object.

    `path` is the folder or archive that was opened, whatever later becomes of the current directory or of a link.
    """

    folder: Path
    manifest: Manifest
    path: Path
    unpacked_in: Path | None = None  # For an archive: `folder`, or the folder above if it was packed with its own.

    def artifact(self, name: str | None = None) -> ArtifactRecord:
        """The artifact with this name, or the only one of this format. None is the default artifact."""
        wanted = self.manifest.default if name is None else name
        artifacts = self.manifest.artifacts
        matches = [a for a in artifacts if a.name == wanted] or [a for a in artifacts if a.format == wanted]
        if len(matches) == 1:
            return matches[0]
        problem = f'several "{wanted}" artifacts' if matches else f'no artifact "{wanted}"'
        raise InputError(f"the bundle has {problem}. Choose one of: {', '.join(a.name for a in matches or artifacts)}.")


def files_of(bundle: Bundle, record: ArtifactRecord) -> Artifact:
    files = {entry: bundle.folder / path for entry, path in record.files.items()}
    return Artifact(record.runtime, files, record.options)


def open_bundle(path: str | os.PathLike[str]) -> Bundle:
    path = Path(path).expanduser()
    recover(path)
    try:
        is_folder, is_file = path.is_dir(), path.is_file()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    if is_folder:
        return Bundle(path.resolve(), read_manifest(path), path.resolve())
    if not is_file:
        raise InputError(f"there is no bundle at {path}: no such file or folder. Give the path that -o named.")
    if path.name == MANIFEST_NAME:
        raise InputError(f"{path} is only a part of a bundle. Give its folder: {path.parent}")
    return _open_archive(path)


def is_bundle(path: str | os.PathLike[str]) -> bool:
    """True if `path` has a manifest of ours, of any version. Its other files may still be damaged."""
    path = Path(path).expanduser()
    recover(path)
    try:
        if path.is_file():
            return holds_bundle(path)
        if not (path / MANIFEST_NAME).is_file():
            return False
        with (path / MANIFEST_NAME).open("rb") as file:
            return looks_like_manifest(file.read(MAX_MANIFEST_BYTES))
    except OSError:
        return False


def _open_archive(archive: Path) -> Bundle:
    with contextlib.ExitStack() as cleanup:
        temporary = cleanup.enter_context(workspace(Path(tempfile.gettempdir()), shared_with_forks=True)) / "bundle"
        temporary.mkdir()
        folder = unpack(archive, temporary)
        try:
            bundle = Bundle(folder, read_manifest(folder), archive.resolve(), unpacked_in=temporary)
        except InputError as error:
            raise InputError(str(error).replace(str(folder), str(archive))) from None
        weakref.finalize(bundle, cleanup.pop_all().close)
    return bundle
