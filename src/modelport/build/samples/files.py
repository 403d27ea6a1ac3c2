"""Which files are samples, and what all their readers share."""

import re
from dataclasses import dataclass
from pathlib import Path

from modelport.build.samples.kinds import READABLE, Kind, kind_of, precedence
from modelport.runtime.core.errors import InputError

MAX_FILES = 1_000_000

_LITTER = re.compile(
    r"\..*|~\$.*|.*~|.*:zone\.identifier|thumbs\.db|desktop\.ini|icon\r|__macosx|__pycache__|@eadir|_success"
)
_SIDECAR = re.compile(
    r"(readme|licen[sc]e|copying|notice|metadata|labels?|classes|(md5|sha\d+)sums?)(\.\w+)?"
    r"|.*\.(md|rst|json|ya?ml|toml|ini|py|sh|log|trans\.txt)"
)
_METADATA = ("metadata.csv", "metadata.tsv", "metadata.jsonl", "metadata.parquet")
_LABEL_LIST = re.compile(r"labels?\.(csv|tsv|txt|jsonl|parquet)")


@dataclass(frozen=True)
class FoundFiles:
    root: Path
    kind: Kind
    files: tuple[Path, ...]
    metadata: tuple[Path, ...] = ()
    label_lists: tuple[Path, ...] = ()


def find_files(path: Path) -> FoundFiles:
    try:
        if not path.exists():
            raise InputError(f"{path} does not exist. Give --samples a file or a folder.")
        if path.is_dir():
            return _sort_out(path, walk(path))
        kind = kind_of(path)
        if kind is None:
            raise InputError(f"{path} is not a kind of file that can be read. {READABLE}")
        _check_has_content(path)
        return FoundFiles(path.parent, kind, (path,))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}.") from None


def walk(root: Path) -> list[Path]:
    files: list[Path] = []
    folders, seen = [root], set()
    while folders:
        folder = folders.pop()
        if (real := folder.resolve()) in seen:  # Links may form a loop.
            continue
        seen.add(real)
        for path in sorted(folder.iterdir()):
            if not _LITTER.fullmatch(path.name.lower()):
                (folders if path.is_dir() else files).append(path)
        if len(files) > MAX_FILES:
            raise InputError(f"{root} holds over {MAX_FILES:,} files. Give a smaller folder: hundreds are enough.")
    return sorted(files, key=_natural_order)


def _natural_order(path: Path) -> tuple[list[list[int | str]], Path]:
    parts = [re.split("([0-9]+)", part.casefold()) for part in path.parts]
    return [[int(piece) if i % 2 else piece for i, piece in enumerate(part)] for part in parts], path


def _sort_out(root: Path, everything: list[Path]) -> FoundFiles:
    files = _without_companions(everything)
    examples = {kind_of(path): path.relative_to(root) for path in reversed(files)}
    if None in examples:
        raise InputError(
            f"{root} holds {examples[None]}, which cannot be read as a sample. Convert it or move it out. {READABLE}"
        )
    if not files:
        raise InputError(f"{root} holds no samples. {READABLE}")
    if len(examples) > 1:
        mix = " and ".join(f"{kind} ({example})" for kind, example in examples.items())
        raise InputError(f"{root} mixes {mix}. Give a folder with one kind of sample; labels go in metadata.csv.")
    for path in files:
        _check_has_content(path)
    metadata = tuple(path for path in everything if path.name.lower() in _METADATA)
    label_lists = tuple(path for path in everything if _LABEL_LIST.fullmatch(path.name.lower()))
    return FoundFiles(root, next(kind for kind in examples if kind), tuple(files), metadata, label_lists)


def _without_companions(everything: list[Path]) -> list[Path]:
    files = [path for path in everything if precedence(path) or not _SIDECAR.fullmatch(path.name.lower())]
    highest = {path.with_suffix(""): precedence(path) for path in sorted(files, key=precedence)}
    return [path for path in files if precedence(path) == highest[path.with_suffix("")]]


def _check_has_content(path: Path) -> None:
    if path.stat().st_size == 0 or not path.is_file():
        raise InputError(f"{path} is empty. Replace it or remove it.")
