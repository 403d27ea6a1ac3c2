"""CSV, TSV, JSON Lines and Parquet files as rows under named columns."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from modelport.build.samples.columns import column_key
from modelport.build.samples.headers import find_start, width_of
from modelport.build.samples.kinds import PARQUET
from modelport.build.samples.parquet import read_records
from modelport.build.samples.text_files import read_text
from modelport.build.samples.txt import is_json
from modelport.runtime.core.errors import InputError

_QUOTED = re.compile(r'"((?:[^"]|"")*+)"')
_SPACE = re.compile(r"[\s,]*")

_Line: TypeAlias = tuple[int, list[str]]


@dataclass(frozen=True)
class TextTable:
    """`columns` and the keys of each row are in `column_key` form. A row comes with its line number.

    A column that no header names is called after its place: "column_1".
    """

    path: Path
    columns: tuple[str, ...]
    rows: list[tuple[int, dict[str, Any]]]
    has_header: bool = True

    def values(self, column: str) -> list[Any]:
        return [row.get(column) for _, row in self.rows]

    def first_of(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.columns), None)

    def column(self, name: str, flag: str) -> str:
        if column_key(name) not in self.columns:
            raise InputError(f'{self.path} has no column "{name}". Give {flag} one of: {self.listing()}.')
        return column_key(name)

    def listing(self, columns: Sequence[str] = ()) -> str:
        return ", ".join(f'"{column[:40]}"' for column in (columns or self.columns)[:20])


def read_table(path: Path, guesses: Collection[str], asked: Collection[str] = ()) -> TextTable:
    """The header may hold the names in `guesses`, and should hold those in `asked`. They tell it from other rows."""
    suffix = path.suffix.lower()
    if suffix in PARQUET:
        return _from_records(path, enumerate(read_records(path), 1))
    text = _without_fence(read_text(path))
    if not text.strip():
        raise InputError(f"{path} is empty. Replace it or remove it.")
    if suffix in (".jsonl", ".ndjson") or is_json(text):
        return _from_records(path, json_rows(path, text))
    return _delimited(path, text, guesses, {column_key(name) for name in asked})


def _without_fence(text: str) -> str:
    """A table that was copied from a README may have come with its Markdown fence."""
    fenced = re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _from_records(path: Path, records: Iterable[tuple[int, dict[str, Any]]]) -> TextTable:
    rows = [(line, {column_key(name): value for name, value in record.items()}) for line, record in records]
    return TextTable(path, tuple(dict.fromkeys(key for _, row in rows for key in row)), rows)


def json_rows(path: Path, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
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
            yield line, {"text": record} if isinstance(record, str) else record


def _delimited(path: Path, text: str, guesses: Collection[str], asked: Collection[str]) -> TextTable:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # Its own limit is less than a long document.
    lines = text.split("\n")
    start = find_start(lines, "\t" if path.suffix.lower() == ".tsv" else ",", guesses, asked)
    body = _split(path, lines[start.index :], start.index + 1, start.separator)
    if not body:
        return TextTable(path, (), [])
    first = body.pop(0)[1] if start.has_header else body[0][1]
    header = first if start.has_header else [""] * len(first)
    for key, count in Counter(map(column_key, header)).items():
        if count > 1 and (key in guesses or key in asked):
            raise InputError(f'{path}:{start.index + 1} has {count} columns called "{key}". Rename all but one.')
    width = width_of(first)
    keys = _column_keys(header[:width])
    is_mostly_wider = sum(len(cells) > 1 for _, cells in body) > len(body) / 2
    has_one_column = len(first) == 1 and (start.has_header or not is_mostly_wider)
    rows = []
    for line, cells in body:
        if has_one_column and len(cells) > 1:  # With one column, a separator can only be part of the text.
            cells = [lines[line - 1].strip()]
        if len(cells) < width or width_of(cells) > width:
            fix = "Quote text that holds the separator." if len(cells) > width else "Complete the row or remove it."
            model = "the header" if start.has_header else "the first row"
            raise InputError(f"{path}:{line} has {len(cells)} cell(s), but {model} has {width}. {fix}")
        if cells != header:  # Files that were joined end to end repeat it.
            rows.append((line, dict(zip(keys, cells, strict=False))))
    return TextTable(path, keys, rows, start.has_header)


def _column_keys(header: list[str]) -> tuple[str, ...]:
    keys: dict[str, None] = {}
    for place, key in enumerate(map(column_key, header), 1):
        keys[key if key and key not in keys else f"column_{place}"] = None
    return tuple(keys)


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
    return [(number, [unquote(cell.strip()) for cell in cells]) for number, cells in plain]


def unquote(cell: str) -> str:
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
