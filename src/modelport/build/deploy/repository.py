"""Write a bundle into a Triton model repository: a model for each entry, or a new version of it."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelport.build.deploy.config import Config, make_config
from modelport.build.deploy.kernels import choose_artifact, with_library
from modelport.build.deploy.served import EntryToServe, check_outside
from modelport.build.deploy.triton_backends import lay_out
from modelport.build.system.staging import flush, staged_beside
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.bundle.snapshot import snapshot_of
from modelport.runtime.core.errors import InputError
from modelport.runtime.server.names import model_names
from modelport.runtime.system.swap import recover, replace_folder
from modelport.runtime.system.workspace import workspace

_CONFIG = "config.pbtxt"


@dataclass(frozen=True)
class Order:
    """What the user asked for. None lets the bundle or the repository decide."""

    artifact: str | None = None
    entries: Sequence[str] = ()
    name: str | None = None
    version: int | None = None
    max_batch_size: int | None = None
    force: bool = False
    kernels: bool = False


@dataclass(frozen=True)
class Packaged:
    """`inputs` and `outputs` map the bundle's names to Triton's."""

    model: str
    version: int
    entry: str
    artifact: str
    backend: str
    max_batch_size: int
    keeps_state: bool
    inputs: dict[str, str]
    outputs: dict[str, str]
    notes: tuple[str, ...]


def package(bundle: Bundle, repository: Path, order: Order) -> list[Packaged]:
    """Every model is staged before the first is moved in, and each arrives in one rename."""
    record, about_kernels = choose_artifact(bundle, order.artifact, order.kernels)
    names = model_names(bundle, order.name, order.entries)
    _check_repository(repository, bundle)
    bundle = snapshot_of(bundle, record, with_golden=True)
    target = Path(os.path.realpath(repository))
    is_new = not target.exists()
    with staged_beside(repository, target if is_new or _is_reached_from_beside(target) else target / "model") as work:
        staged = work / "repository"
        results, moves = [], []
        for entry, name in names.items():
            subject, model, there = EntryToServe(bundle, record, entry), staged / name, target / name
            recover(there)
            version = _version(there, order.version)
            served = lay_out(subject, model / str(version))
            served = with_library(served, there) if order.kernels else served
            config = make_config(name, subject, served, order.max_batch_size)
            moves.append(_finish(model, there, str(version), config, order.force))
            caution = [f"{record.name} is {record.status}, not verified."] if record.status != "verified" else []
            ports = ({key: tensor.name for key, tensor in part.items()} for part in (served.inputs, served.outputs))
            results.append(
                Packaged(
                    name, version, entry, record.name, served.backend, config.max_batch_size, config.keeps_state,
                    next(ports), next(ports), (*caution, *about_kernels, *config.notes),
                )
            )  # fmt: skip
        flush(staged, *staged.rglob("*"))
        _move_in([_Move(staged, target)] if is_new else moves)
    return results


def _check_repository(repository: Path, bundle: Bundle) -> None:
    if repository.exists() and not repository.is_dir():
        raise InputError(f"{repository} is a file, not a model repository. Choose another output.")
    check_outside(repository, bundle)


def _is_reached_from_beside(repository: Path) -> bool:
    """Triton takes every folder in a repository for a model, so work is done outside where a rename can get in.

    Only trying, with a file, tells: a bind mount has its parent's device number, and still refuses.
    """
    try:
        with workspace(repository.parent) as work:
            (work / "trial").touch()
            (work / "trial").rename(repository / work.name).unlink()
    except OSError:
        return False
    return True


def _version(model: Path, asked: int | None) -> int:
    if model.exists() and not (model / _CONFIG).is_file():
        raise InputError(f"{model} exists and has no {_CONFIG}, so it is left alone. Choose another --name.")
    taken = [int(each.name) for each in model.glob("*") if re.fullmatch("[0-9]+", each.name)]
    if asked in taken:
        raise InputError(f"{model} has a version {asked} already, and versions are never replaced. Drop --version.")
    return asked or max(taken, default=0) + 1


@dataclass(frozen=True)
class _Move:
    staged: Path
    target: Path
    replaces: bool = False


def _finish(model: Path, there: Path, version: str, config: Config, force: bool) -> _Move:
    """A config with our stamp is kept, with whatever the user has tuned in it."""
    if there.exists():
        if config.stamp in (there / _CONFIG).read_text("utf-8", "replace").splitlines():
            return _Move(model / version, there / version)
        if not force:
            raise InputError(
                f"{there / _CONFIG} was written for another signature, backend or batching, and all versions share "
                "it. Use --force to replace it, or choose another --name."
            )
        if any(int(each.name) > int(version) for each in there.glob("*") if re.fullmatch("[0-9]+", each.name)):
            raise InputError(f"Triton would serve a later version of {there} with the new config. Drop --version.")
        shutil.copytree(there, model, symlinks=True, copy_function=_link, dirs_exist_ok=True)
    files = {model / name: data for name, data in config.files.items()}
    for path, data in {model / _CONFIG: config.text.encode(), **files}.items():
        path.parent.mkdir(exist_ok=True)
        path.unlink(missing_ok=True)  # It may be a hard link to the file in use.
        path.write_bytes(data)
    return _Move(model, Path(os.path.realpath(there)), there.exists())


def _link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:
        shutil.copy2(source, target)


def _move_in(moves: Sequence[_Move]) -> None:
    """Additions come first, since only they can be taken back if a later move fails."""
    with contextlib.ExitStack() as undo:
        for move in sorted(moves, key=lambda move: move.replaces):
            try:
                if move.replaces:
                    replace_folder(move.staged, move.target)
                else:
                    move.staged.rename(move.target)
                    undo.callback(move.target.rename, move.staged)
            except OSError as error:
                raise InputError(f"cannot write {move.target}: {error.strerror}. Is another run writing it?") from None
        undo.pop_all()
    flush(*{move.target.parent for move in moves})
