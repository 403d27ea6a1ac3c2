"""Replace one folder with another so that a kill at any moment leaves one of them whole."""

import contextlib
import ctypes
import errno
import os
import shutil
from pathlib import Path

_AT_FDCWD = -100
_RENAME_EXCHANGE = 2


def replace_folder(new: Path, output: Path) -> None:
    """Move `new` to `output`, which exists. The old folder is left at `new`, unless another run has removed it."""
    if _exchange(new, output):
        return
    try:
        output.rename(_set_aside(output))
        new.rename(output)
        with contextlib.suppress(FileNotFoundError):
            _set_aside(output).rename(new)
    finally:
        recover(output)


def recover(output: Path) -> None:
    """Repair a two-rename swap that was cut short: put the old bundle back, or drop it if the new one arrived."""
    with contextlib.suppress(OSError):
        output = Path(os.path.realpath(output))
        previous = _set_aside(output)
        if not previous.is_dir():
            return
        if output.exists() and any(output.iterdir()):
            shutil.rmtree(previous)
        else:
            previous.rename(output)


def _set_aside(output: Path) -> Path:
    return output.parent / f".{output.name}.modelport-previous"


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the system or the file system cannot."""
    renameat2 = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if renameat2 is None:
        return False
    if renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    code = ctypes.get_errno()
    if code in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EPERM):
        return False
    raise OSError(code, os.strerror(code), str(second))
