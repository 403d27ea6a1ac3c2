"""Labels: a table's label column, and the metadata file that labels a folder."""

from __future__ import annotations

import json
import math
import posixpath
import re
import unicodedata
from pathlib import Path

from modelport.core.errors import InputError
from modelport.samples.columns import LABEL_COLUMNS
from modelport.samples.files import FoundFiles
from modelport.samples.tables import TextTable, read_table

_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence")
_FILE_COLUMNS = ("file_name", "filename", "file", "path")
_NUMBER = re.compile(r"-?\d+([.,]00?|([.,]\d+)?[eE]\+\d\d)|[\uff10-\uff19]+")


def choose_label_column(table: TextTable, asked: str | None, guesses: tuple[str, ...] = LABEL_COLUMNS) -> str | None:
    return table.first_of(guesses) if asked is None else table.column(asked, "--label-column")


def as_label(value: object) -> str | None:
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    # pandas and spreadsheets save a column of class numbers as floats.
    if _NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return text or None


def read_labels(found: FoundFiles, label_column: str | None) -> dict[Path, str]:
    """Each file's label. Files that no row names have none, and rows for absent files are ignored."""
    if label_column is not None and not found.metadata:
        raise InputError(
            f"--label-column needs a folder with a metadata.csv, whose columns are file_name and {label_column}; "
            f"none was read from {found.root}."
        )
    files = {_comparable(file.as_posix()): file for file in found.files}
    guesses = LABEL_COLUMNS + (_TRANSCRIPT_COLUMNS if found.kind == "audio" else _TRANSCRIPT_COLUMNS[:2])
    labels: dict[Path, str] = {}
    for path in found.metadata:
        table = read_table(path, (*_FILE_COLUMNS, *guesses), [label_column] if label_column else [])
        if column := choose_label_column(table, label_column, guesses):
            labels |= _labels_in(table, column, files)
    return labels


def _labels_in(table: TextTable, column: str, files: dict[str, Path]) -> dict[Path, str]:
    file_column = table.first_of(_FILE_COLUMNS)
    if file_column is None:
        raise InputError(f'{table.path} has labels but no "file_name" column, only {table.listing()}. Add one.')
    caseless = {name.casefold(): file for name, file in files.items()}
    labels: dict[Path, str] = {}
    matched = False
    for line, row in table.rows:
        name = _comparable(posixpath.join(table.path.parent.as_posix(), str(row.get(file_column, "")).strip()))
        file = files.get(name) or caseless.get(name.casefold())
        label = as_label(row.get(column))
        matched = matched or file is not None
        if file and label and labels.setdefault(file, label) != label:
            raise InputError(
                f'{table.path}:{line} labels {file.name} "{label}", but an earlier row says "{labels[file]}". Keep one.'
            )
    if table.rows and not matched:
        line, row = table.rows[0]
        raise InputError(
            f'{table.path} names none of the samples: line {line} has "{row.get(file_column)}". '
            "Write each file_name relative to the metadata file, with its suffix."
        )
    return labels


def _comparable(name: str) -> str:
    """Windows writes backslashes, and macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFKC", posixpath.normpath(name.replace("\\", "/")))
