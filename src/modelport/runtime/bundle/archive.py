"""A bundle as one .tar.gz file."""

from __future__ import annotations

import contextlib
import gzip
import posixpath
import shutil
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, cast

from modelport.runtime.bundle.manifest import (
    MANIFEST_NAME,
    MAX_DEPTH,
    MAX_MANIFEST_BYTES,
    RESTORE,
    is_contained,
    listed_files,
    looks_like_manifest,
)
from modelport.runtime.core.errors import InputError, first_line

MAX_MEMBERS = 10_000
MAX_EXPANSION = 100  # Times the archive's size. Trained weights shrink by a tenth or so.
FREE_EXPANSION_BYTES = 256 << 20  # Up to this size, any ratio is accepted.
_HEADER_BYTES = 64 << 10
_CHUNK = 1 << 20


def names_archive(path: Path) -> bool:
    return path.name.lower().endswith((".tar.gz", ".tgz"))


def pack(folder: Path, archive: Path) -> None:
    """Pack a bundle. The same files give the same bytes: no owner, date or host is recorded."""
    files = [path for path in folder.rglob("*") if path.is_file()]
    files.sort(key=lambda path: (path != folder / MANIFEST_NAME, path))
    if len(files) > MAX_MEMBERS:
        raise InputError(f"{len(files):,} files are over an archive's limit of {MAX_MEMBERS:,}. Write a folder.")
    # Weights barely compress, so the fastest level does. Those that shrink too well for `unpack` are stored.
    for level in (1, 0):
        with (
            archive.open("wb") as raw,
            gzip.GzipFile("", "wb", level, raw, mtime=0) as zipped,
            tarfile.open(fileobj=zipped, mode="w") as tar,
        ):
            for path in files:
                member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                member.size = path.stat().st_size
                with path.open("rb") as file:
                    tar.addfile(member, file)
        if sum(path.stat().st_size for path in files) <= _expansion_limit(archive):
            return


def unpack(archive: Path, target: Path) -> Path:
    """Unpack into the empty folder `target`. Returns the bundle: `target`, or the one folder that it was packed in."""
    with _files_in(archive) as files:
        for name, content in files:
            path = target / name
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file, _CHUNK)
            except gzip.BadGzipFile:
                raise
            except (FileExistsError, NotADirectoryError):
                raise InputError(f"{archive} holds {name!r} twice. {RESTORE}") from None
            except OSError as error:
                raise InputError(
                    f"cannot unpack {name!r} from {archive} into {target}: {error.strerror}. "
                    "Set TMPDIR to a folder with room."
                ) from None
    tops = [path for path in target.iterdir() if not path.name.startswith(".")]
    folder = tops[0] if len(tops) == 1 and tops[0].is_dir() else target
    if not (folder / MANIFEST_NAME).is_file():
        raise InputError(f"{archive} is not a bundle: it has no {MANIFEST_NAME}. Give the file that -o named.")
    return folder


def holds_bundle(archive: Path) -> bool:
    tops, found = set(), False
    with contextlib.suppress(InputError), _files_in(archive) as files:
        for name, content in files:
            top, _, rest = name.partition("/")
            if name == MANIFEST_NAME:
                return looks_like_manifest(content.read(MAX_MANIFEST_BYTES))
            if not top.startswith("."):
                tops.add(top)
                found = found or (rest == MANIFEST_NAME and looks_like_manifest(content.read(MAX_MANIFEST_BYTES)))
        return found and len(tops) == 1
    return False


def unlisted_members(archive: Path) -> list[str]:
    """The files in a bundle's archive that its manifest does not list, as far as the archive can be read."""
    names, listed = [], set[str]()
    with contextlib.suppress(InputError), _files_in(archive) as files:
        for name, content in files:
            names.append(name)
            folder, _, last = name.rpartition("/")
            if last == MANIFEST_NAME and "/" not in folder and not (folder and listed):
                listed = {posixpath.join(folder, each) for each in listed_files(content.read(MAX_MANIFEST_BYTES))}
    return [name for name in names if name not in listed]


def _expansion_limit(archive: Path) -> int:
    return max(FREE_EXPANSION_BYTES, MAX_EXPANSION * archive.stat().st_size)


class _Metered:
    """A stream with a limit on reads, since tarfile reads an extended header whole, however long it claims to be."""

    def __init__(self, stream: gzip.GzipFile) -> None:
        self._stream = stream
        self.allowance = _HEADER_BYTES

    def read(self, size: int) -> bytes:
        data = self._stream.read(size)
        self.allowance -= len(data)
        if self.allowance < 0:
            raise tarfile.ReadError("it holds data that belongs to no file")
        return data


@contextlib.contextmanager
def _files_in(archive: Path) -> Iterator[Iterator[tuple[str, IO[bytes]]]]:
    try:
        with gzip.open(archive) as zipped:
            stream = _Metered(zipped)
            with tarfile.open(fileobj=cast(IO[bytes], stream), mode="r|") as tar:
                yield _checked_files(archive, tar, stream)
    except InputError:
        raise
    except (tarfile.TarError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, IndexError, RecursionError) as error:
        raise InputError(
            f"{archive} is truncated, damaged or not a .tar.gz bundle ({first_line(error)}). {RESTORE}"
        ) from None
    except OSError as error:
        raise InputError(f"cannot read {archive}: {error.strerror}.") from None


def _checked_files(archive: Path, tar: tarfile.TarFile, stream: _Metered) -> Iterator[tuple[str, IO[bytes]]]:
    room = limit = _expansion_limit(archive)
    for count, member in enumerate(tar, 1):
        name = member.name.removeprefix("./")
        room -= abs(member.size)
        if count > MAX_MEMBERS:
            raise InputError(f"{archive} has over {MAX_MEMBERS:,} members. If you trust it, unpack it with tar.")
        if room < 0:
            raise InputError(f"{archive} expands past its limit of {limit >> 20:,} MiB. If you trust it, use tar.")
        stream.allowance = member.size + _HEADER_BYTES
        if member.isdir() and name in ("", "."):
            continue
        if not is_contained(name) or name.count("/") >= MAX_DEPTH:
            raise InputError(f"{archive} holds {name!r}, a path that leaves the bundle or is too deep. {RESTORE}")
        if member.isdir():
            continue
        if not member.isreg() or member.issparse():
            raise InputError(f"{archive} holds {name!r}, which is a link or a special file. {RESTORE}")
        yield name, cast(IO[bytes], tar.extractfile(member))
    stream.allowance = _CHUNK
    while stream.read(_CHUNK):  # gzip checks its CRC only at the very end.
        pass
