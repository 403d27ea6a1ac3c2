"""Write a bundle so that it appears whole or not at all."""

import contextlib
import errno
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from modelport.build.system.staging import check_parent, explaining_write, flush, real_path, staged_beside, staged_file
from modelport.build.system.unlisted import refusal, replace_keeping_unlisted
from modelport.runtime.bundle.archive import names_archive, pack, unlisted_members
from modelport.runtime.bundle.manifest import MANIFEST_NAME, Manifest, listed_files, save_manifest
from modelport.runtime.bundle.open import Bundle, is_bundle, open_bundle
from modelport.runtime.core.digest import digest
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.swap import recover

_SWAP_ATTEMPTS = 5


def check_destination(output: Path, force: bool) -> None:
    """Refuse, before any work is done, an output that could not or should not be written."""
    with explaining_write(output):
        target = real_path(output)
        recover(target)
        check_parent(output, target)
        if not target.exists():
            return
        is_folder = target.is_dir()
        is_empty = is_folder and not any(target.iterdir())
        if is_folder == names_archive(output) or not (is_empty or is_bundle(target)):
            raise InputError(
                f"{output} exists and is not a bundle, so it is never replaced, even with --force. "
                "Choose another output, or remove it yourself."
            )
        if not is_empty and not force:
            raise InputError(f"{output} already exists. Use --force to replace it, or choose another output.")
        if not is_folder and (unlisted := unlisted_members(target)):
            raise refusal(output, unlisted, "and which a new archive would lack")
        if is_folder and (target.is_mount() or Path.cwd().is_relative_to(target)):
            raise InputError(
                f"{output} is a mount point or holds the current folder, so it cannot be swapped for the bundle. "
                f"Use a new folder, such as {output / 'bundle'}."
            )


@contextlib.contextmanager
def staged_bundle(output: Path, force: bool) -> Iterator[Path]:
    """Yield an empty folder, which becomes `output` if the block ends without an error."""
    check_destination(output, force)
    target = real_path(output)
    with staged_beside(output, target) as work:
        folder = work / "bundle"
        folder.mkdir()
        yield folder
        with explaining_write(output):
            staged = folder
            if names_archive(output):
                staged = work / "bundle.tar.gz"
                pack(folder, staged)
            flush(staged, *staged.rglob("*"))
            _publish(staged, output, target, force)
            flush(target.parent)


def check_rewritable(bundle: Bundle) -> None:
    if not os.access(bundle.path if bundle.path.is_dir() else bundle.path.parent, os.W_OK):
        raise InputError(f"{bundle.path} cannot be changed, since it is in a read-only place. Copy it elsewhere first.")


def replace_manifest(bundle: Bundle, manifest: Manifest) -> None:
    """In one rename: of that file in a folder, and of the whole of an archive. `manifest` lists the same files."""
    with staged_file(bundle.path / MANIFEST_NAME if bundle.path.is_dir() else bundle.path) as staged:
        if bundle.path.is_dir():
            save_manifest(staged, manifest)
            shutil.copymode(bundle.path / MANIFEST_NAME, staged)
        else:
            save_manifest(bundle.folder / MANIFEST_NAME, manifest)
            pack(bundle.unpacked_in or bundle.folder, staged)  # With whatever lies beside the bundle there.
            shutil.copymode(bundle.path, staged)
        if digest(open_bundle(bundle.path).manifest) != digest(bundle.manifest):
            raise InputError(f"{bundle.path} was replaced in the meantime, and is left as it is. Run this again.")


def _publish(staged: Path, output: Path, target: Path, force: bool) -> None:
    # Another run may take the destination at any moment; each attempt judges what is there now.
    for attempts_left in reversed(range(_SWAP_ATTEMPTS)):
        if _move_if_free(staged, target):
            return
        check_destination(output, force)
        try:
            if staged.is_dir():
                replace_keeping_unlisted(staged, target, _listed_in(target).__contains__)
            else:
                staged.replace(target)
            return
        except OSError as error:
            if not attempts_left or error.errno not in (errno.ENOENT, errno.EEXIST, errno.ENOTEMPTY):
                raise


def _listed_in(folder: Path) -> set[str]:
    path = folder / MANIFEST_NAME
    return listed_files(path.read_bytes()) if path.exists() else set()


def _move_if_free(staged: Path, target: Path) -> bool:
    """Both calls refuse, atomically, to replace anything but an empty folder."""
    try:
        if staged.is_dir():
            staged.rename(target)
        else:
            os.link(staged, target)
    except OSError:
        return False
    return True
