"""Work folders that outlive no run: each is locked by its owner, and an unlocked one is a killed run's leftover."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path

_PREFIX = ".modelport-work-"
_NAME = re.compile(re.escape(_PREFIX) + "[0-9a-f]{16}")
_LOCK = ".lock"


@contextlib.contextmanager
def workspace(parent: Path, shared_with_forks: bool = False) -> Iterator[Path]:
    """A private folder in `parent`, removed on exit. It holds its own lock file, so work in a subfolder.

    Forked children inherit the lock. A folder that is shared with them is removed by the last process to leave.
    """
    sweep(parent)
    while True:
        parent.mkdir(parents=True, exist_ok=True)
        folder = parent / f"{_PREFIX}{secrets.token_hex(8)}"
        folder.mkdir(mode=0o700)
        owner = os.getpid()
        with contextlib.ExitStack() as stack:
            try:
                descriptor = stack.enter_context(locked(folder / _LOCK))
                if not os.path.samestat(os.fstat(descriptor), (folder / _LOCK).stat()):
                    continue
            except FileNotFoundError:  # Another run swept it in the moment before it was locked.
                continue
            try:
                yield folder
            finally:
                is_last = os.getpid() == owner
                if shared_with_forks:
                    stack.close()
                    is_last = _is_unlocked(folder, if_unknown=is_last)
                if is_last:
                    shutil.rmtree(folder, ignore_errors=True)
            return


def is_workspace(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def _is_unlocked(folder: Path, if_unknown: bool) -> bool:
    try:
        with (folder / _LOCK).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return if_unknown
    return True


def sweep(parent: Path) -> list[Path]:
    """Remove the workspaces of dead runs, and return those of live ones."""
    live = []
    for folder in parent.glob(f"{_PREFIX}*"):
        if not is_workspace(folder.name) or folder.is_symlink():
            continue
        try:
            with (folder / _LOCK).open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(folder, ignore_errors=True)
        except OSError:
            live.append(folder)
    return live


@contextlib.contextmanager
def locked(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        # A file system without locks refuses the sweeper's too, so there nothing is ever taken for dead.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield descriptor
    finally:
        os.close(descriptor)


def default_folder(name: str) -> Path:
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share").expanduser()
    return data / "modelport" / "envs" / name
