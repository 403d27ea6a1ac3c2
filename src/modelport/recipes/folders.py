"""Hand a SavedModel over as a folder, whole or not at all."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path

from modelport.backends.tensorflow.kinds import is_saved_model
from modelport.build.system.staging import flush, staged_beside
from modelport.build.system.unlisted import replace_keeping_unlisted
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.swap import recover

_OWN = re.compile(
    r"saved_model\.pb(txt)?|fingerprint\.pb|keras_metadata\.pb|debug/saved_model_debug_info\.pb"
    r"|variables/variables\.(index|data-\d+-of-\d+)"
)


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
        # Only the graph knows its assets, so an old one goes only if the new model has one of that name.
        assets = {asset.relative_to(staged).as_posix() for asset in staged.glob("assets/*")}
        replace_keeping_unlisted(staged, target, lambda name: name in assets or bool(_OWN.fullmatch(name)))
