"""Find the sample file that a cell of a table names."""

import posixpath
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path


class FileIndex:
    """Files by their path, or by their name if only one has it. The suffix may be left out."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._exact = {_comparable(file.as_posix()): file for file in files}
        self._paths = _unique(files, lambda file: file.with_suffix("").as_posix()) | _unique(files, Path.as_posix)
        self._names = _unique(files, lambda file: file.stem) | _unique(files, lambda file: file.name)

    def find(self, cell: object, folder: Path) -> Path | None:
        """`folder` is that of the table."""
        name = _comparable(str(cell).strip())
        path = _comparable(posixpath.join(folder.as_posix(), name))
        if file := self._exact.get(path) or self._paths.get(path.casefold()):
            return file
        file = self._names.get(name.casefold())
        return file if file and file.is_relative_to(folder) else None


def _unique(files: Sequence[Path], spell: Callable[[Path], str]) -> dict[str, Path]:
    names = [_comparable(spell(file)).casefold() for file in files]
    counts = Counter(names)
    return {name: file for name, file in zip(names, files, strict=True) if counts[name] == 1}


def _comparable(name: str) -> str:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFKC", posixpath.normpath(name.replace("\\", "/")))
