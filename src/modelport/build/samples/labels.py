"""Labels: a table's label column, and the tables that label a folder."""

import json
import re
import unicodedata
from pathlib import Path

from modelport.build.samples.columns import LABEL_COLUMNS, ROW_NUMBERS
from modelport.build.samples.file_names import FileIndex
from modelport.build.samples.files import FoundFiles
from modelport.build.samples.kinds import PARQUET
from modelport.build.samples.tables import TextTable, read_table
from modelport.runtime.core.errors import InputError
from modelport.runtime.media.decoding import decoding, within_memory

_TRANSCRIPT_COLUMNS = ("transcription", "transcript", "text", "sentence")
_FILE_COLUMNS = ("file_name", "filename", "file", "path")
_SEARCHED_BYTES = 1 << 16
# What pandas and spreadsheets write for no value. One such label would turn the task metric off for all samples.
_MISSING = re.compile(r"|nan|#?n/a|<na>|-?inf(inity)?|#(div/0|value|ref|num|null)!|#name\?", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d+([.,]00?|([.,]\d+)?[eE]\+\d\d)|[\uff10-\uff19]+")


def choose_label_column(table: TextTable, asked: str | None, guesses: tuple[str, ...] = LABEL_COLUMNS) -> str | None:
    return table.first_of(guesses) if asked is None else table.column(asked, "--label-column")


def as_label(value: object) -> str | None:
    if value is None:
        return None
    text = value.strip() if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    # pandas and spreadsheets save a column of class numbers as floats.
    if _NUMBER.fullmatch(text) and (number := float(text.replace(",", "."))).is_integer():
        return str(int(number))
    return None if _MISSING.fullmatch(text) else unicodedata.normalize("NFC", text)


def read_labels(found: FoundFiles, label_column: str | None) -> dict[Path, str]:
    """Each file's label. Files that no row names have none, and rows for absent files are ignored."""
    labels: dict[Path, str] = {}
    files = FileIndex(found.files if found.metadata or found.label_lists else ())
    for path in found.metadata:
        labels |= _from_metadata(path, found, files, label_column)
    if not labels:
        for path in found.label_lists:
            labels |= _from_label_list(path, found, files, label_column)
    if label_column is not None and not labels and not found.metadata and found.kind != "text":
        raise InputError(
            f"--label-column needs a folder with a metadata.csv, whose columns are file_name and {label_column}; "
            f"none was read from {found.root}."
        )
    return labels


def _from_metadata(path: Path, found: FoundFiles, files: FileIndex, label_column: str | None) -> dict[Path, str]:
    table = _read(path, found, label_column)
    file_column = _file_column(table, files, found)
    column = choose_label_column(table, label_column, _guesses(found))
    if column is None and file_column and not table.has_header:
        column = _only_other(table, file_column)
    if column is None:
        return {}
    if file_column is None:
        raise InputError(f'{path} has labels but no "file_name" column, only {table.listing()}. Add one.')
    return _labels_in(table, file_column, column, files)


def _from_label_list(path: Path, found: FoundFiles, files: FileIndex, label_column: str | None) -> dict[Path, str]:
    """A labels.csv often lists the classes instead, in any form. It then names no sample, and gives no labels."""
    try:
        table = _read(path, found, label_column)
    except InputError:
        if path.suffix.lower() in PARQUET or _mentions_samples(path, found):
            raise
        return {}
    file_column = _file_column(table, files, found)
    if file_column is None or len(table.columns) == 1:
        return {}
    column = choose_label_column(table, label_column, _guesses(found)) or _only_other(table, file_column)
    if column is None:
        raise InputError(
            f"cannot tell which column of {path} holds the labels: it has {table.listing()}. "
            "Name it with --label-column, or move the file out."
        )
    return _labels_in(table, file_column, column, files)


def _guesses(found: FoundFiles) -> tuple[str, ...]:
    return LABEL_COLUMNS + (_TRANSCRIPT_COLUMNS if found.kind == "audio" else _TRANSCRIPT_COLUMNS[:2])


def _read(path: Path, found: FoundFiles, label_column: str | None) -> TextTable:
    with within_memory(path):
        return read_table(path, (*_FILE_COLUMNS, *_guesses(found)), [label_column] if label_column else [])


def _mentions_samples(path: Path, found: FoundFiles) -> bool:
    with decoding(path, "text"), path.open("rb") as file:
        return found.files[0].suffix.encode() in file.read(_SEARCHED_BYTES).replace(b"\0", b"")


def _file_column(table: TextTable, files: FileIndex, found: FoundFiles) -> str | None:
    if named := table.first_of(_FILE_COLUMNS):
        return named
    for column in table.columns:
        cells = (str(cell) for cell in table.values(column))
        matches = {file: cell for cell in cells if (file := files.find(cell, table.path.parent))}
        # The numbers in a list of classes match 0.png and 1.png as well, so numbers must cover every sample.
        if len(matches) == len(found.files) or not all(map(str.isdigit, matches.values())):
            return column
    return None


def _only_other(table: TextTable, file_column: str) -> str | None:
    others = [column for column in table.columns if column != file_column and column not in ROW_NUMBERS]
    return others[0] if len(others) == 1 else None


def _labels_in(table: TextTable, file_column: str, column: str, files: FileIndex) -> dict[Path, str]:
    labels: dict[Path, str] = {}
    matched = False
    for line, row in table.rows:
        file = files.find(row.get(file_column, ""), table.path.parent)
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
            f"Write each file's path from the folder of {table.path.name}."
        )
    return labels
