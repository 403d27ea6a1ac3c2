"""Write a package's folder whole or not at all. It replaces only a folder that `package` wrote."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelport.build.deploy.served import check_outside
from modelport.build.system.staging import explaining_write, flush, real_path, staged_beside
from modelport.build.system.unlisted import replace_keeping_unlisted
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.swap import recover


@contextlib.contextmanager
def staged_package(output: Path, bundle: Bundle, index_name: str, force: bool) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yields an empty folder, and the index to fill. That lists the files, so that a later run keeps all others."""
    target, index = real_path(output), dict[str, Any]()
    _check_destination(output, bundle, index_name, force)
    with staged_beside(output, target) as work:
        (folder := work / "package").mkdir()
        yield folder, index
        index["files"] = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
        with explaining_write(output):
            (folder / index_name).write_text(json.dumps(index, indent=2))
            flush(folder, *folder.rglob("*"))
            _check_destination(output, bundle, index_name, force)
            replace_keeping_unlisted(folder, target, _listed_in(target, index_name).__contains__)


def _listed_in(folder: Path, index_name: str) -> set[str]:
    """The files that the index of an earlier run names."""
    listed = {index_name}
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
        index = json.loads((folder / index_name).read_bytes())
        listed.update(path for model in index.get("models", ()) for path in model["files"].values())
        listed.update(index["files"])
    return listed


def _check_destination(output: Path, bundle: Bundle, index_name: str, force: bool) -> None:
    recover(target := real_path(output))
    check_outside(output, bundle)
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not (target / index_name).is_file() or bundle.path.is_relative_to(target):
        raise InputError(f"{output} exists and was not written by package, so it is left alone. Choose another output.")
    if not force:
        raise InputError(f"{output} already exists. Use --force to replace it, or choose another output.")
