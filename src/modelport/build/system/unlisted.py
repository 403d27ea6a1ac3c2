"""Replace a folder that modelport wrote, and keep whatever else has been put into it."""

import filecmp
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from modelport.build.system.staging import flush
from modelport.runtime.core.errors import InputError
from modelport.runtime.system.swap import replace_folder

IsListed: TypeAlias = Callable[[str], bool]  # Takes a file's path in the folder.

_MOST_NAMED = 5


def replace_keeping_unlisted(new: Path, output: Path, is_listed: IsListed) -> None:
    """Move `new` to `output`. The unlisted files there keep their paths, or else nothing is changed.

    They are linked into `new` before the swap, so they are in `output` at every moment, and stay the same files.
    """
    if not output.exists():
        new.rename(output)
        return
    names = list(_unlisted(output, is_listed))
    if in_the_way := [name for name in names if _is_taken(new, name, output / name)]:
        raise refusal(output, in_the_way, "and the new one needs the same path")
    for name in names:
        try:
            _link(output, new, name)
        except FileNotFoundError:  # It has been removed since.
            continue
        except OSError as error:
            raise refusal(output, [name], f"and which cannot be kept there ({error.strerror})") from None
    flush(*{(new / name).parent for name in names if (new / name).parent.is_dir()})
    replace_folder(new, output)
    _rescue(new, output, is_listed, set(names))


def refusal(output: Path, names: Sequence[str], why: str) -> InputError:
    more = f" and {len(names) - _MOST_NAMED} more" if names[_MOST_NAMED:] else ""
    return InputError(
        f"{output} is not replaced: it holds {', '.join(names[:_MOST_NAMED])}{more}, which it does not list, {why}. "
        "Move that out, or choose another output."
    )


def _unlisted(folder: Path, is_listed: IsListed, prefix: str = "") -> Iterator[str]:
    """Files, links and empty folders."""
    for path in sorted(folder.iterdir()):
        name = prefix + path.name
        if _is_folder(path) and any(path.iterdir()):
            yield from _unlisted(path, is_listed, f"{name}/")
        elif not is_listed(name):
            yield name


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _is_taken(new: Path, name: str, old: Path) -> bool:
    """Nothing is lost where both are folders, or have the same bytes."""
    place = new / name
    if any(os.path.lexists(new / parent) and not _is_folder(new / parent) for parent in Path(name).parents):
        return True
    if not os.path.lexists(place) or (_is_folder(place) and _is_folder(old)):
        return False
    return old.is_symlink() or not filecmp.cmp(old, place, shallow=False)


def _link(old: Path, new: Path, name: str) -> None:
    for parent in reversed(Path(name).parents):
        _copy_folder(old / parent, new / parent)
    if _is_folder(old / name):
        _copy_folder(old / name, new / name)
    elif not os.path.lexists(new / name):
        os.link(old / name, new / name, follow_symlinks=False)


def _copy_folder(old: Path, new: Path) -> None:
    """Without its contents. A private folder stays private."""
    if not new.exists():
        new.mkdir()
        new.chmod(old.stat().st_mode | stat.S_IRWXU)


def _rescue(old: Path, output: Path, is_listed: IsListed, linked: set[str]) -> None:
    """Move over what was saved into the old folder between the linking and the swap."""
    if not old.is_dir():
        return
    for name in list(_unlisted(old, is_listed)):
        if _is_folder(old / name):
            continue
        target = output / name
        if name not in linked and os.path.lexists(target):
            target = target.with_name(f"{target.name}.kept")
        target.parent.mkdir(parents=True, exist_ok=True)
        (old / name).replace(target)  # Between two links to one file, this does nothing.
