"""The results of steps, kept under a hash of all that went into them."""

import contextlib
import functools
import hashlib
import math
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path

from modelport.build.system.inventory import matches_inventory, take_inventory
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.cache_folder import STORE_NAME, cache_root
from modelport.runtime.system.full_disk import FullDiskError, explaining_full_disk, has_room, out_of_space
from modelport.runtime.system.workspace import locked, sweep, workspace

DEFAULT_CACHE_GB = 10.0
_ENTRY = re.compile("[0-9a-f]{32}")
_FIX = "set MODELPORT_CACHE_DIR to a folder on another disk"


@functools.cache
def our_code() -> str:
    """A hash of modelport itself, since a checkout changes without its version changing."""
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


class Cache:
    """What this object has fetched is safe from every run's `trim` until `release`, or until the object is gone."""

    def __init__(self, root: Path | None = None, max_bytes: int | None = None) -> None:
        self.max_bytes = _default_cap() if max_bytes is None else max_bytes
        cleanup = contextlib.ExitStack()
        weakref.finalize(self, cleanup.close)
        try:
            self._settle(root.expanduser().absolute() if root else cache_root(), cleanup)
        except (OSError, RuntimeError):  # RuntimeError: there is no home folder.
            with explaining_full_disk(Path(tempfile.gettempdir()), _FIX):
                self._settle(cleanup.enter_context(workspace(Path(tempfile.gettempdir()))), cleanup)

    def _settle(self, root: Path, cleanup: contextlib.ExitStack) -> None:
        self.root = root
        # The root may be a folder with other things in it, so all of ours is in one subfolder.
        self._store = root / STORE_NAME
        self._store.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._run = cleanup.enter_context(workspace(self._store))
        self._held = self._run / "held"
        self._held.mkdir()

    def fetch(self, key: str, build: Callable[[Path], None]) -> Path:
        """The folder for `key`. If there is no whole one, `build` fills an empty folder, which is moved into place."""
        entry = self._store / digest(key)
        with explaining_full_disk(self.root, _FIX), self._locked():
            (self._held / entry.name).touch()
            if _is_whole(entry):
                os.utime(entry)
                return entry
        with self.scratch() as folder:
            build(folder)
            inventory = take_inventory(folder)
            with self._locked():
                if not _is_whole(entry):  # Otherwise another run was first, and may be reading its own already.
                    self._remove(entry)
                    _inventory_of(entry).write_bytes(inventory)
                    folder.rename(entry)
                os.utime(entry)
        return entry

    def place(self, key: str) -> Path:
        """A folder for `key`, which the caller fills and checks."""
        entry = self._store / digest(key)
        with explaining_full_disk(self.root, _FIX), self._locked():
            (self._held / entry.name).touch()
            entry.mkdir(mode=0o700, exist_ok=True)
            os.utime(entry)
        return entry

    @contextlib.contextmanager
    def scratch(self) -> Iterator[Path]:
        """A private folder, removed on exit. A failure that leaves the disk full is put down to the disk."""
        with explaining_full_disk(self.root, _FIX):
            folder = Path(tempfile.mkdtemp(dir=self._run))
            try:
                yield folder
            except FullDiskError:
                raise
            except Exception:
                # Native code may crash on a failed write, or leave half a file for the next step to stumble over.
                self._check_room()
                raise
            finally:
                shutil.rmtree(folder, ignore_errors=True)

    def _check_room(self) -> None:
        if not has_room(self._run):
            raise out_of_space(self.root, _FIX) from None
        if not has_room(temporary := Path(tempfile.gettempdir())):
            raise out_of_space(temporary, "set TMPDIR to a folder on another disk") from None

    def release(self) -> None:
        """Declare that nothing fetched so far is still in use."""
        for marker in self._held.iterdir():
            marker.unlink()

    def size(self) -> int:
        return sum(map(_size_of, self._entries()))

    def trim(self) -> int:
        """Evict the least recently used entries down to the cap. Returns the bytes freed."""
        return self._evict(self.max_bytes)

    def clear(self) -> int:
        """Remove all that no other live run is using. Returns the bytes freed."""
        self.release()
        return self._evict(-1)

    def _evict(self, cap: int) -> int:
        freed = 0
        with self._locked():
            held = {marker.name for run in sweep(self._store) for marker in _listing(run / "held")}
            sizes = {entry: _size_of(entry) for entry in self._entries()}
            excess = sum(sizes.values()) - cap
            for entry in sorted(sizes, key=lambda entry: entry.stat().st_mtime_ns):
                if freed < excess and entry.name not in held:
                    self._remove(entry)
                    freed += sizes[entry]
        return freed

    def _remove(self, entry: Path) -> None:
        _inventory_of(entry).unlink(missing_ok=True)
        # Moved away first, so a kill cannot leave half an entry under its key.
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(entry.replace(self._run / entry.name), ignore_errors=True)

    def _entries(self) -> list[Path]:
        return [entry for entry in _listing(self._store) if _ENTRY.fullmatch(entry.name)]

    def _locked(self) -> contextlib.AbstractContextManager[int]:
        return locked(self._store / ".lock")


def _inventory_of(entry: Path) -> Path:
    return entry.with_suffix(".inventory")


def _is_whole(entry: Path) -> bool:
    try:
        return matches_inventory(entry, _inventory_of(entry).read_bytes())
    except OSError:
        return False


def _listing(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError:  # Its run has just ended.
        return []


def _size_of(folder: Path) -> int:
    total = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(OSError):
                total += Path(parent, name).lstat().st_size
    return total


def _default_cap() -> int:
    text = os.environ.get("MODELPORT_CACHE_GB") or DEFAULT_CACHE_GB
    with contextlib.suppress(ValueError):
        if 0 <= float(text) * 1e9 < math.inf:
            return int(float(text) * 1e9)
    raise InputError(f'MODELPORT_CACHE_GB is "{text}". Set it to a number of gigabytes, such as 10.')
