"""Which of the paths in a worker's log its model may depend on."""

import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, TypeAlias

import modelport
from modelport.batch.file_log import FileLog, stamp_of
from modelport.runtime.system.cache_folder import STORE_NAME
from modelport.runtime.system.workspace import is_workspace

Use: TypeAlias = Literal["opened", "looked up"]

_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", "/usr/share/locale/")
_PACKAGES = {"site-packages", "dist-packages"}
_OURS = f"{Path(modelport.__file__).parent}/"
_PYTHON = tuple(f"{prefix}/{folder}/" for prefix in (sys.prefix, sys.base_prefix) for folder in ("bin", "lib", "lib64"))


def dependencies(log: FileLog) -> dict[Path, Use]:
    """A path need not exist: a model may well do something else once it does."""
    uses: dict[Path, Use] = {}
    for path in map(_normal, log.looked_up.copy() - log.written):
        if not _is_ignored(path) and not is_installed(path) and not _is_plain_folder(path):
            uses[path] = "looked up"
    for name, stamp in log.opened.copy().items():
        path = _source_of(_normal(name))
        was_temporary = stamp is not None and stamp.changed_ns >= log.started_ns and stamp_of(name) is None
        is_search = is_installed(path) and not os.path.isfile(path)  # noqa: PTH113 - Path's can raise
        if not (_is_ignored(path) or was_temporary or is_search):
            uses[path] = "opened"
    return uses


def changed_since_opened(log: FileLog) -> Iterator[Path]:
    """What was saved again during the build, and so may no longer be what was read."""
    for name, stamp in log.opened.copy().items():
        path = _normal(name)
        if (source := _source_of(path)) != path:
            now = stamp_of(str(source))
            if now and now.changed_ns >= log.started_ns:
                yield source
        elif stamp_of(name) != stamp:
            yield path


def is_installed(path: Path) -> bool:
    """It belongs to Python or to a package."""
    return not _PACKAGES.isdisjoint(path.parts) or str(path).startswith(_PYTHON)


def _is_ignored(path: Path) -> bool:
    """The system's files, and modelport's own."""
    text = f"{path}/"
    if text.startswith(_SYSTEM) and not text.startswith("/dev/shm/") and _PACKAGES.isdisjoint(path.parts):
        return True
    if text.startswith(_OURS) or STORE_NAME in path.parts or "__pycache__" in path.parts:
        return True
    return any(map(is_workspace, path.parts))


def _is_plain_folder(path: Path) -> bool:
    """Every folder above a file gets looked up. Only what is in it matters."""
    return os.path.isdir(path) and not path.is_symlink()  # noqa: PTH112 - Path's can raise


def _normal(name: str) -> Path:
    """Without "..", which leads out of a link's target. Other links are kept, since one may be pointed elsewhere."""
    before, dots, after = f"{name}/".rpartition("/../")
    return Path(os.path.realpath(before + dots), after.lstrip("/")) if dots else Path(name)


def _source_of(path: Path) -> Path:
    """Python opens a module's bytecode in its place."""
    try:
        return Path(importlib.util.source_from_cache(str(path))) if path.suffix == ".pyc" else path
    except ValueError:
        return path
