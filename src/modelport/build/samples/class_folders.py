"""Labels from a folder for each class."""

import re
from collections.abc import Sequence
from pathlib import Path

from modelport.build.samples.columns import column_key
from modelport.build.samples.files import FoundFiles

_SPLITS = {"train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"}


def folder_labels(found: FoundFiles, class_names: Sequence[str] | None) -> dict[Path, str]:
    """From the level of folders nearest to the files that sorts them all into two classes or more.

    `class_names` are the model's. With None, the folders' names are passed on for the task metric to look up.
    """
    folders = [file.relative_to(found.root).parts[:-1] for file in found.files]
    for level in range(1, min(map(len, folders)) + 1):
        names = [parts[-level] for parts in folders]
        labels = _as_names(set(names)) if class_names is None else _as_classes(set(names), class_names)
        if len(labels) > 1:
            return {file: labels[name] for file, name in zip(found.files, names, strict=True)}
    return {}


def _as_classes(folders: set[str], class_names: Sequence[str]) -> dict[str, str]:
    numbers = {column_key(name): str(number) for number, name in enumerate(class_names)}
    if not all(column_key(folder) in numbers for folder in folders):
        return {}
    return {folder: numbers[column_key(folder)] for folder in folders}


def _as_names(folders: set[str]) -> dict[str, str]:
    """A number would count as a class for any model, though it may be a speaker's, a shard's or a year."""
    letters = {re.sub(r"[\W\d_]", "", folder.casefold()) for folder in folders}
    if len(letters) < 2 or "" in letters or letters <= _SPLITS:
        return {}
    return {folder: folder for folder in folders}
