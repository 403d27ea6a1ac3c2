"""CSV, TSV and JSON Lines files as rows under named columns."""

from __future__ import annotations

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from modelport.core.errors import InputError
from modelport.samples.text_files import read_text

MAX_TITLE_LINES = 30
_SEPARATORS = ",\t;|"
_SNIFFED_LINES = 200
_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_SPACE = re.compile(r"[\s,]*")

_Line: TypeAlias = tuple[int, list[str]]


@dataclass(frozen=True)
class TextTable:
    """`columns` and the keys of each row are in `column_key` form. A row comes with its line number."""

    path: Path
    columns: tuple[str, ...]
    rows: list[tuple[int, dict[str, Any]]]

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.columns), None)

    def column(self, name: str, flag: str) -> str:
        if column_key(name) not in self.columns:
            raise InputError(f'{self.path} has no column "{name}". Give {flag} one of: {self.listing()}.')
        return column_key(name)

    def listing(self) -> str:
        return ", ".join(f'"{column[:40]}"' for column in self.columns[:20])


def column_key(name: str) -> str:
    """One spelling for "File Name", " file-name " and "file_name"."""
    return re.sub(r"[\s_-]+", "_", name.strip().strip("#*:'").strip().casefold())


def read_table(path: Path, expected: Collection[str]) -> TextTable:
    """`expected` are names that the header may hold, which tell it from the title rows above it."""
    text = read_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty. Replace it or remove it.")
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        rows = list(_json_rows(path, text))
        return TextTable(path, tuple(dict.fromkeys(key for _, row in rows for key in row)), rows)
    return _delimited(path, text, {column_key(name) for name in expected})


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    # Values are read one after another, not line by line, so indented records and one enclosing array work too.
    decoder = json.JSONDecoder(strict=False)
    line, counted, end = 1, 0, 0
    while (gap := _SPACE.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            why = error.msg if isinstance(error, json.JSONDecodeError) else "too large or too deeply nested"
            raise InputError(f"{path}:{line} is truncated or not JSON ({why}). Write one object a line.") from None
        for record in value if isinstance(value, list) and value and isinstance(value[0], dict) else [value]:
            if not isinstance(record, dict | str):
                raise InputError(f'{path}:{line} is not a JSON object. Write one a line, such as {{"text": "..."}}.')
            yield line, {"text": record} if isinstance(record, str) else {column_key(k): v for k, v in record.items()}


def _delimited(path: Path, text: str, expected: set[str]) -> TextTable:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Its own limit is less than a long document.
    lines = text.split("\n")
    separator, start = _find_header(lines, expected, "\t" if path.suffix.lower() == ".tsv" else ",")
    (_, header), *body = _split(path, lines[start:], start + 1, separator) or [(0, [])]
    keys = [column_key(cell) for cell in header]
    for key, count in Counter(keys).items():
        if count > 1 and key in expected:
            raise InputError(f'{path}:{start + 1} has {count} columns called "{key}". Rename all but one.')
    width = _width(header)
    rows = []
    for line, cells in body:
        if len(header) == 1 and len(cells) > 1:  # With one column, a separator can only be part of the text.
            cells = [lines[line - 1].strip()]
        if len(cells) < width or _width(cells) > width:
            fix = "Quote text that holds the separator." if len(cells) > width else "Complete the row or remove it."
            raise InputError(f"{path}:{line} has {len(cells)} cell(s), but the header has {width}. {fix}")
        if cells != header:  # Files that were joined end to end repeat it.
            rows.append((line, dict(zip(keys, cells, strict=False))))
    return TextTable(path, tuple(key for key in keys if key), rows)


def _find_header(lines: list[str], expected: set[str], usual: str) -> tuple[str, int]:
    """The separator and line index that give known names, and then the most rows as wide as the header."""
    head = [(index, line) for index, line in enumerate(lines[:_SNIFFED_LINES]) if line.strip()]
    if head and re.fullmatch(r'"?sep=.*', head[0][1], re.IGNORECASE):  # Excel's hint.
        head = head[1:]
    best, best_score = (usual, 0), (False, False, 0, False)
    for separator in _SEPARATORS:
        rows = [(index, _loose_cells(line, separator)) for index, line in head]
        widths = Counter(_width(cells) for _, cells in rows)
        for index, cells in rows[:MAX_TITLE_LINES]:
            width = _width(cells)
            is_known = any(column_key(cell) in expected for cell in cells)
            is_table = width > 1 and widths[width] > len(rows) / 2
            # A one-column row in a file of wider ones is a title, unless it is the only header there is.
            score = (is_known, is_table if not is_known else len(cells) > 1, widths[width], separator == usual)
            if width and score > best_score:
                best, best_score = (separator, index), score
    return best


def _loose_cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return line.split(separator)


def _width(cells: list[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _split(path: Path, lines: list[str], first: int, separator: str) -> list[_Line]:
    if separator != "\t":
        return _split_quoted(path, lines, first, separator)
    # Most TSV is written without quoting, where a stray quote read the CSV way would swallow the lines after it.
    plain = [(number, line.split("\t")) for number, line in enumerate(lines, first) if line.strip()]
    if len({len(cells) for _, cells in plain}) > 1 or len(plain[0][1]) == 1:
        try:
            return _split_quoted(path, lines, first, separator)
        except InputError:
            pass
    return [(number, [_unquote(cell.strip()) for cell in cells]) for number, cells in plain]


def _unquote(cell: str) -> str:
    quoted = _QUOTED.fullmatch(cell)
    return quoted[1].replace('""', '"').strip() if quoted else cell


def _split_quoted(path: Path, lines: list[str], first: int, separator: str) -> list[_Line]:
    # The csv module allows padding before a quoted cell, but not after it.
    edge = re.escape(separator)
    text = re.sub(rf'(?:^|(?<={edge}))( *+"(?:[^"]|"")*+") *+(?={edge}|$)', r"\1", "\n".join(lines), flags=re.MULTILINE)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[_Line] = []
    line = first
    try:
        for cells in reader:
            if any(stripped := [cell.strip() for cell in cells]):
                rows.append((line, stripped))
            line = first + reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}:{line} is truncated, or has a quote that does not close ({error}). "
            'Quote the whole cell, and write a quote inside it as "".'
        ) from None
    return rows
