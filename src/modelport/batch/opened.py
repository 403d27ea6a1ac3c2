"""What a model really read while it was built, as a record that tells later whether all of it is unchanged.

The record goes into the bundle, and the files may be samples. So it holds no name, only a salted hash of each part of
a path. The files are found again by hashing the names in each folder on the way.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
import secrets
import stat
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from modelport.batch.dependencies import Use, changed_since_opened, dependencies, is_installed
from modelport.batch.file_log import FileLog
from modelport.batch.inputs import content_hash
from modelport.runtime.core.digest import digest
from modelport.runtime.system.workspace import is_workspace

_HASH_CHARACTERS = 12


@dataclass
class PathTree:
    """`inside` is keyed by the hash of a name."""

    use: Use | None = None
    inside: dict[str, PathTree] = field(default_factory=dict)


@dataclass(frozen=True)
class OpenedFiles:
    """Paths `in_project` are relative to the jobs file, so that the project can be moved.

    It cannot be if it `is_anchored`: one of the user's files `elsewhere` may have been reached as ../file.
    """

    salt: str
    in_project: PathTree
    elsewhere: PathTree
    is_anchored: bool
    state: str = ""

    def current_state(self, project: Path) -> str:
        """Raises OSError if it cannot be told."""
        in_project = sorted(_states(self.in_project, project, self.salt))
        elsewhere = sorted(_states(self.elsewhere, Path("/"), self.salt))
        return digest(self.salt, in_project, elsewhere, project.resolve() if self.is_anchored else None)


def record_opened(log: FileLog, project: Path, on_node: bool) -> OpenedFiles | None:
    """None if it is not known what was read. A record made `on_node` is compared on another machine."""
    if not log.is_complete:
        return None
    try:
        uses = dependencies(log)
        if on_node:
            uses = {path: use for path, use in uses.items() if not is_installed(path)}
        record = _as_record(uses, project, may_anchor=not on_node)
        record = dataclasses.replace(record, state=record.current_state(project))
    except OSError:
        return None
    return None if any(path in uses for path in changed_since_opened(log)) else record


def _as_record(uses: Mapping[Path, Use], project: Path, may_anchor: bool) -> OpenedFiles:
    salt, in_project, elsewhere, is_anchored = secrets.token_hex(8), PathTree(), PathTree(), False
    roots = (project, project.resolve())
    for path, use in uses.items():
        root = next((root for root in roots if path.is_relative_to(root)), None)
        node = in_project if root else elsewhere
        for name in path.relative_to(root or "/").parts:
            node = node.inside.setdefault(_hashed(name, salt), PathTree())
        if node.use != "opened":
            node.use = use
        if may_anchor and not root and use == "opened" and _is_users_file(path):
            is_anchored = True
    return OpenedFiles(salt, in_project, elsewhere, is_anchored)


def _is_users_file(path: Path) -> bool:
    """Not Python's, nor a library's settings such as ~/.keras/keras.json."""
    if is_installed(path) or path.is_relative_to(sys.prefix) or path.parent.name.startswith("."):
        return False
    return path.is_file()


def _hashed(name: str, salt: str) -> str:
    return hashlib.sha256(salt.encode() + os.fsencode(name)).hexdigest()[:_HASH_CHARACTERS]


def _states(tree: PathTree, path: Path, salt: str, place: str = "") -> Iterator[tuple[str, str]]:
    """Of the paths that exist, so one that has appeared or gone changes the list."""
    if tree.use:
        yield place, _state(path, tree.use)
    if tree.inside and path.is_dir():
        for name in os.listdir(path):  # noqa: PTH208 - only a few of the names become paths
            if (key := _hashed(name, salt)) in tree.inside:
                yield from _states(tree.inside[key], path / name, salt, f"{place}/{key}")


def _state(path: Path, use: Use) -> str:
    if use == "looked up":
        status = path.lstat()
        if stat.S_ISLNK(status.st_mode):
            return f"a link to {path.readlink()}"
        # A model may choose among files by their age or size.
        return f"{status.st_size} {status.st_mtime_ns}" if stat.S_ISREG(status.st_mode) else "there"
    if path.is_dir():
        names = (each.name for each in path.iterdir())
        return digest(sorted(name for name in names if name != "__pycache__" and not is_workspace(name)))
    if path.exists() and not path.is_file():
        raise OSError(f"{path} is a pipe or a device, which cannot be read twice")
    return content_hash(path) if path.exists() else "a broken link"
