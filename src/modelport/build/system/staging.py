"""Outputs appear whole or not at all: each is built beside its destination, then moved into place."""

import contextlib
import errno
import os
from collections.abc import Iterator
from pathlib import Path

from modelport.runtime.core.errors import InputError
from modelport.runtime.system.full_disk import explaining_full_disk
from modelport.runtime.system.workspace import workspace


def already_exists(path: Path) -> InputError:
    return InputError(f"{path} already exists. Add --force to replace it, or choose another output.")


def check_file_destination(path: Path) -> None:
    with explaining_write(path):
        check_parent(path, real_path(path))
        if path.exists() and not path.is_file():
            raise InputError(f"{path} exists and is not an ordinary file. Give the name of a file to write.")


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """Yield a path with the same name, whose file replaces `path` if the block ends without an error."""
    check_file_destination(path)
    target = real_path(path)
    with staged_beside(path, target) as work:
        staged = work / "file" / path.name
        staged.parent.mkdir()
        yield staged
        with explaining_write(path):
            flush(staged)
            staged.replace(target)


@contextlib.contextmanager
def staged_beside(output: Path, target: Path) -> Iterator[Path]:
    """A work folder on `target`'s file system. Errors name `output`, the path as the user gave it."""
    missing = [parent for parent in target.parents if not parent.exists()]
    try:
        with explaining_full_disk(output, "choose another output"), contextlib.ExitStack() as stack:
            with explaining_write(output):
                work = stack.enter_context(workspace(target.parent))
            yield work
    except BaseException:
        for parent in missing:
            with contextlib.suppress(OSError):
                parent.rmdir()
        raise


@contextlib.contextmanager
def explaining_write(output: Path) -> Iterator[None]:
    try:
        with explaining_full_disk(output, "choose another output"):
            yield
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}. Choose another output.") from None


def real_path(output: Path) -> Path:
    """An output that is a link stays a link: what it points to is replaced."""
    return Path(os.path.realpath(output))


def check_parent(output: Path, target: Path) -> None:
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
