"""Private copies of a bundle's files, so that nothing which happens to its folder reaches a loaded model.

Runtimes map their weights into memory, and open files late and by name. Only a copy is safe from a write in place.
"""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import functools
import hashlib
import os
import shutil
import tempfile
import warnings
import weakref
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from modelport.runtime.bundle.checks import asset_paths, check_artifact, needed_paths
from modelport.runtime.bundle.manifest import ArtifactRecord, check_checksum, files_under, open_listed
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.bundle.side_files import files_beside, side_files
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import ModelportError
from modelport.runtime.system.full_disk import explaining_full_disk
from modelport.runtime.system.workspace import sweep, workspace

_PLACES = ("/var/tmp", "/tmp", "/dev/shm")  # /var/tmp is on a disk, where /tmp may be in memory.
_CHUNK_BYTES = 4 << 20
_COPIED_WHEN_PINNED_BYTES = 32 << 20

_lasting_assets: dict[str, Snapshot] = {}


@dataclass(frozen=True, kw_only=True)
class Snapshot(Bundle):
    """A private copy. Its `folder` holds the files taken from `origin`, and lasts as long as this object.

    A file gets its name there only once it matches its checksum, so threads and forks may take files at any time.
    """

    origin: Bundle
    _held: dict[str, IO[bytes]] = field(default_factory=dict)
    _pinned: set[str] = field(default_factory=set)

    def take(self, record: ArtifactRecord, with_golden: bool) -> None:
        """Copy all that this artifact needs. Raises as `check_artifact` does."""
        if not self._copies:
            check_artifact(self, record, with_golden)
            return
        self.take_files(needed_paths(self.manifest, record, with_golden))
        for path in dict.fromkeys(record.files.values()):
            if record.name not in self._pinned:
                self.take_files(files_beside(self.origin, record, path))
            self.take_files(side_files(self, record, path))

    def take_files(self, paths: Iterable[str]) -> None:
        """Copy the listed files at or under these paths."""
        for name in self._lacking(paths):
            if name in self._held:
                self._copy(name, self._held[name])
            else:
                with open_listed(self.origin.folder, name) as file:
                    self._copy(name, file)

    def pin(self, record: ArtifactRecord) -> None:
        """Keep an artifact within reach of a later `take`, which raises if anything is wrong with it.

        A small file is copied now. A large one is only held open, which outlasts its removal or replacement; if it
        is overwritten in place, `take` raises VerificationError.
        """
        with contextlib.suppress(ModelportError):
            beside = [name for path in record.files.values() for name in files_beside(self.origin, record, path)]
            for name in self._lacking([*needed_paths(self.manifest, record, with_golden=True), *beside]):
                file = open_listed(self.origin.folder, name)
                if os.fstat(file.fileno()).st_size > _COPIED_WHEN_PINNED_BYTES:
                    self._held[name] = file
                    weakref.finalize(self, file.close)
                else:
                    with file:
                        self._copy(name, file)
            self._pinned.add(record.name)

    @property
    def _copies(self) -> bool:
        return self.folder != self.origin.folder

    def _lacking(self, paths: Iterable[str]) -> list[str]:
        return [
            name for name in files_under(self.manifest, paths) if self._copies and not (self.folder / name).exists()
        ]

    def _copy(self, name: str, file: IO[bytes]) -> None:
        target = self.folder / name
        with (
            explaining_full_disk(self.folder.parents[1], "set TMPDIR to a folder with room"),
            tempfile.TemporaryDirectory(dir=self.folder.parent) as work,
        ):
            found = _copy_and_hash(file, Path(work, "copy"))
            check_checksum(self.origin.folder, self.manifest, name, found)
            target.parent.mkdir(parents=True, exist_ok=True)
            Path(work, "copy").replace(target)


def snapshot_of(bundle: Bundle, record: ArtifactRecord, with_golden: bool) -> Snapshot:
    """A snapshot that holds this artifact. A bundle that is a snapshot already takes it in."""
    if isinstance(bundle, Snapshot):
        snapshot = bundle
    elif bundle.unpacked_in:  # An archive's folder is private already.
        snapshot = Snapshot(bundle.folder, bundle.manifest, bundle.path, origin=bundle)
    else:
        snapshot = _empty_snapshot(bundle, needed_paths(bundle.manifest, record, with_golden))
    snapshot.take(record, with_golden)
    return snapshot


def lasting_assets(bundle: Bundle) -> dict[str, Path]:
    """Copies of the assets by name, which last until the process ends: a path can outlive the model that gave it."""
    manifest = bundle.manifest
    if not manifest.assets:
        return {}
    paths = asset_paths(manifest)
    key = digest({name: manifest.files[name] for name in files_under(manifest, paths)})
    if key not in _lasting_assets:
        # The origin is named by its folder alone, so that these copies do not keep the weights alive.
        copies = _empty_snapshot(Bundle(bundle.folder, manifest, bundle.path), paths)
        copies.take_files(paths)
        _lasting_assets.setdefault(key, copies)
    return {Path(path).name: _lasting_assets[key].folder / path for path in manifest.assets}


def _empty_snapshot(origin: Bundle, paths: Iterable[str]) -> Snapshot:
    """A new snapshot, in the first place that has room for these files."""
    size = 0
    for name in files_under(origin.manifest, paths):
        with contextlib.suppress(OSError):  # Taking it will say what is wrong.
            size += (origin.folder / name).stat().st_size
    for place in filter(None, (os.environ.get("TMPDIR"), *_PLACES)):
        with contextlib.suppress(OSError):
            if shutil.disk_usage(place).free > size + _CHUNK_BYTES:
                return _snapshot_in(Path(place).absolute(), origin)
    warnings.warn(
        f"No temporary folder has room for {size / 1e6:,.0f} MB, so the model reads from {origin.path} itself, "
        "which must not change while the model is in use. Set TMPDIR to a folder with room.",
        stacklevel=2,
    )
    return Snapshot(origin.folder, origin.manifest, origin.path, origin=origin)


def _snapshot_in(place: Path, origin: Bundle) -> Snapshot:
    with contextlib.ExitStack() as cleanup:
        work = cleanup.enter_context(workspace(place, shared_with_forks=True))
        # systemd-tmpfiles removes old files from under a server, except in a folder that is locked.
        descriptor = os.open(work, os.O_RDONLY)
        cleanup.callback(os.close, descriptor)
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        (work / "bundle").mkdir()
        snapshot = Snapshot(work / "bundle", origin.manifest, origin.path, origin=origin)
        weakref.finalize(snapshot, cleanup.pop_all().close)
    _sweep_at_exit(place)
    return snapshot


@functools.cache
def _sweep_at_exit(place: Path) -> None:
    """A pool's workers are killed, and cannot remove their own copies."""
    atexit.register(sweep, place)


def _copy_and_hash(file: IO[bytes], target: Path) -> str:
    """The SHA-256 of the very bytes that were written. Each chunk is written while it is hashed."""
    checksum, offset = hashlib.sha256(), 0
    with target.open("wb") as copy, ThreadPoolExecutor(1) as writer:
        # Forks share a held file's position, so it is never used.
        while chunk := os.pread(file.fileno(), _CHUNK_BYTES, offset):
            offset += len(chunk)
            if len(chunk) < _CHUNK_BYTES:  # A small file is not worth a thread.
                copy.write(chunk)
                checksum.update(chunk)
                continue
            written = writer.submit(copy.write, chunk)
            checksum.update(chunk)
            written.result()
    return checksum.hexdigest()
