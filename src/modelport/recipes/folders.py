"""Hand a SavedModel over as a folder, whole or not at all."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from modelport.backends.tensorflow.kinds import is_saved_model
from modelport.core.errors import InputError
from modelport.system.staging import flush, staged_beside
from modelport.system.swap import recover, replace_folder

_OWN = ("saved_model.pb", "saved_model.pbtxt", "fingerprint.pb", "keras_metadata.pb", "variables", "assets", "debug")


@contextlib.contextmanager
def staged_saved_model(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `path` if the block ends without an error.

    What else an earlier SavedModel's folder holds, such as a server's warm-up requests, stays.
    """
    target = path.resolve()
    recover(target)
    if target.exists() and not (is_saved_model(target) or (target.is_dir() and not any(target.iterdir()))):
        raise InputError(f"{path} exists and is not a SavedModel, so it is not replaced. Choose another output.")
    if target.is_mount() or Path.cwd().is_relative_to(target):
        raise InputError(f"{path} is a mount point or holds the current folder. Name a new folder in it.")
    with staged_beside(path, target) as work:
        staged = work / "folder"
        staged.mkdir()
        yield staged
        flush(staged, *staged.rglob("*"))
        if not target.exists():
            staged.rename(target)
            return
        own = {str(target): _OWN}
        shutil.copytree(target, staged, True, lambda folder, _: own.get(folder, ()), dirs_exist_ok=True)
        replace_folder(staged, target)
