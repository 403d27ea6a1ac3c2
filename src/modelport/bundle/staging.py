"""Outputs appear whole or not at all: each is built beside its destination, then moved into place."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from modelport.bundle.archive import names_archive, pack
from modelport.bundle.open import is_bundle
from modelport.core.errors import InputError
from modelport.system.swap import recover, replace_folder
from modelport.system.workspace import explaining_full_disk, workspace

__all__ = [
    "check_destination",
    "check_file_destination",
    "flush",
    "recover",
    "staged_beside",
    "staged_bundle",
    "staged_file",
]

_SWAP_ATTEMPTS = 5


def check_destination(output: Path, force: bool) -> None:
    """Refuse, before any work is done, an output that could not or should not be written."""
    with _writing(output):
        target = _real(output)
        recover(target)
        _check_parent(output, target)
        if not target.exists():
            return
        is_folder = target.is_dir()
        is_empty = is_folder and not any(target.iterdir())
        if is_folder == names_archive(output) or not (is_empty or is_bundle(target)):
            raise InputError(
                f"{output} exists and is not a bundle, so it is never replaced, even with --force. "
                "Choose another output, or remove it yourself."
            )
        if not is_empty and not force:
            raise InputError(f"{output} already exists. Use --force to replace it, or choose another output.")
        if is_folder and (target.is_mount() or Path.cwd().is_relative_to(target)):
            raise InputError(
                f"{output} is a mount point or holds the current folder, so it cannot be swapped for the bundle. "
                f"Use a new folder, such as {output / 'bundle'}."
            )


@contextlib.contextmanager
def staged_bundle(output: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder, which becomes `output` if the block ends without an error."""
    check_destination(output, force)
    target = _real(output)
    with staged_beside(output, target) as work:
        folder = work / "bundle"
        folder.mkdir()
        yield folder
        with _writing(output):
            staged = folder
            if names_archive(output):
                staged = work / "bundle.tar.gz"
                pack(folder, staged)
            flush(staged, *staged.rglob("*"))
            _publish(staged, output, target, force)
            flush(target.parent)


def check_file_destination(path: Path) -> None:
    with _writing(path):
        _check_parent(path, _real(path))
        if path.exists() and not path.is_file():
            raise InputError(f"{path} exists and is not an ordinary file. Give the name of a file to write.")


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a path with the same name, whose file replaces `path` if the block ends without an error."""
    check_file_destination(path)
    target = _real(path)
    with staged_beside(path, target) as work:
        staged = work / "file" / path.name
        staged.parent.mkdir()
        yield staged
        with _writing(path):
            flush(staged)
            staged.replace(target)


def _publish(staged: Path, output: Path, target: Path, force: bool) -> None:
    # Another run may take the destination at any moment; each attempt judges what is there now.
    for attempts_left in reversed(range(_SWAP_ATTEMPTS)):
        if _move_if_free(staged, target):
            return
        check_destination(output, force)
        try:
            if staged.is_dir():
                replace_folder(staged, target)
            else:
                staged.replace(target)
            return
        except OSError as error:
            if not attempts_left or error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
                raise


def _move_if_free(staged: Path, target: Path) -> bool:
    """Both calls refuse, atomically, to replace anything but an empty folder."""
    try:
        if staged.is_dir():
            staged.rename(target)
        else:
            os.link(staged, target)
    except OSError:
        return False
    return True


@contextlib.contextmanager
def staged_beside(output: Path, target: Path) -> Iterator[Path]:
    """A work folder on `target`'s file system. Errors name `output`, the path as the user gave it."""
    missing = [parent for parent in target.parents if not parent.exists()]
    try:
        with explaining_full_disk(output, "choose another output"), contextlib.ExitStack() as stack:
            with _writing(output):
                work = stack.enter_context(workspace(target.parent))
            yield work
    except BaseException:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


@contextlib.contextmanager
def _writing(output: Path) -> Iterator[None]:
    try:
        with explaining_full_disk(output, "choose another output"):
            yield
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}. Choose another output.") from None


def _real(output: Path) -> Path:
    """An output that is a link stays a link: what it points to is replaced."""
    return Path(os.path.realpath(output))


def _check_parent(output: Path, target: Path) -> None:
    parent = next((parent for parent in target.parents if parent.exists()), target)
    if not parent.is_dir():
        raise InputError(f"cannot write {output}: {parent} is a file, not a folder. Choose another output.")
    if not os.access(parent, os.W_OK | os.X_OK):
        raise InputError(f"cannot write {output}: {parent} is not writable. Choose another output.")


def flush(*paths: Path) -> None:
    """Without this, a power cut after the rename could leave empty files under the final name."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # Some file systems cannot sync a folder.
                raise
        finally:
            os.close(descriptor)
