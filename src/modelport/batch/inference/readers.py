"""Open what `--input` names as a table: a file of rows, a folder of such files, or a folder with a row a file."""

import dataclasses
import itertools
import json
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from modelport.batch.inference.delimited import open_delimited
from modelport.batch.inference.lines import TextLines
from modelport.batch.inference.table import BATCH_BYTES, BATCH_ROWS, InputTable, Record, RowBatch, in_batches
from modelport.build.samples.files import walk
from modelport.build.samples.headers import SNIFFED_LINES
from modelport.build.samples.kinds import PARQUET, kind_of
from modelport.build.samples.tables import json_rows
from modelport.build.samples.text import COLUMN_NAMES
from modelport.build.samples.text_files import read_text
from modelport.build.samples.txt import is_json, is_table
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.media.decoding import decoding
from modelport.runtime.tasks.record import Medium

FILE_NAME = "file_name"
_JSON = (".jsonl", ".ndjson", ".json")
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", *PARQUET)
_DOCUMENTS = (".txt", ".md")
_NAMES = {*COLUMN_NAMES, FILE_NAME}


def open_table(path: Path, asked: Collection[str]) -> InputTable:
    """`asked` are columns that the user has named."""
    suffix = path.suffix.lower()
    if not path.exists():
        raise InputError(f"{path} does not exist. Give --input a table or a folder.")
    if not path.is_file():
        raise InputError(f"{path} is not an ordinary file, and cannot be read twice. Save it to a file first.")
    if suffix not in (*_TABLES, *_JSON, ".txt"):
        raise InputError(f"{path} is not a table. Give --input a .csv, .tsv, .jsonl, .parquet or .txt, or a folder.")
    if suffix in PARQUET:
        return _open_parquet(path)
    lines = TextLines(path)
    head = "\n".join(lines.head(SNIFFED_LINES))
    if suffix in _JSON or is_json(head):
        return _open_json(lines, is_by_line=not re.match(r"\s*(\[\s*\{|\{ *\n)", head))
    if suffix == ".txt" and not asked and not is_table(head, _NAMES):
        return InputTable(path, ("text",), lambda: in_batches(["text"], _line_records(lines)), (path,), (), True, True)
    return open_delimited(lines, _NAMES, asked)


def open_folder(folder: Path, medium: Medium, asked: Collection[str], output: Path) -> tuple[InputTable, bool]:
    """The folder as one table, and whether that lists its files, as opposed to holding the rows of its tables."""
    own = output.resolve()
    files = [file for file in walk(folder) if file.name != own.name or file.resolve() != own]
    tables = [file for file in files if file.suffix.lower() in _TABLES]
    if medium == "text":
        wanted = [file for file in files if file.suffix.lower() in _DOCUMENTS and file.stem.lower() != "readme"]
    else:
        wanted = [file for file in files if kind_of(file) == medium]
    if not wanted and not tables:
        raise InputError(f"{folder} holds no {medium} files and no tables. Give --input another folder.")
    table = _listing(folder, wanted) if wanted else _joined(folder, [open_table(file, asked) for file in tables])
    if others := sorted({*files} - {*table.files}):
        note = f"{len(others):,} file(s) of other kinds are left out, such as {others[0]}."
        table = dataclasses.replace(table, notes=(*table.notes, note))
    return table, bool(wanted)


def _listing(folder: Path, files: Sequence[Path]) -> InputTable:
    def batches() -> Iterator[RowBatch]:
        return in_batches([FILE_NAME], (([file.relative_to(folder).as_posix()], None, 0) for file in files))

    return InputTable(folder, (FILE_NAME,), batches, tuple(files), is_delimited=True)


def _joined(folder: Path, tables: Sequence[InputTable]) -> InputTable:
    first = tables[0]
    for other in tables:
        if (other.columns, other.schema, other.is_delimited) != (first.columns, first.schema, first.is_delimited):
            raise InputError(f"{first.path} and {other.path} differ in their columns or types. Give one at a time.")
    return dataclasses.replace(
        first,
        path=folder,
        batches=lambda: itertools.chain.from_iterable(table.batches() for table in tables),
        files=tuple(table.path for table in tables),
        notes=tuple(note for table in tables for note in table.notes),
    )


def _line_records(lines: TextLines) -> Iterator[Record]:
    return (([line.rstrip("\r\n")], None, len(line)) for line in lines if line.strip())


def _open_json(lines: TextLines, is_by_line: bool) -> InputTable:
    """One enclosing array, or indented records, are read whole."""
    path = lines.path

    def objects() -> Iterator[tuple[dict[str, Any], str | None, int]]:
        if is_by_line:
            return (_json_object(number, line) for number, line in enumerate(lines, 1) if line.strip())
        return ((record, None, 0) for _, record in json_rows(path, read_text(path)))

    columns = tuple(dict.fromkeys(key for record, _, _ in objects() for key in record))
    if not columns:
        raise InputError(f'{path} holds no JSON objects. Write one a line, such as {{"text": "..."}}.')

    def batches() -> Iterator[RowBatch]:
        return in_batches(columns, (([*map(record.get, columns)], error, size) for record, error, size in objects()))

    return InputTable(path, columns, batches, (path,))


def _json_object(number: int, line: str) -> tuple[dict[str, Any], str | None, int]:
    try:
        value = json.loads(line.strip().removesuffix(","), strict=False)
    except (ValueError, RecursionError):
        return {}, f"Line {number} is truncated or not JSON. Write one object a line.", 0
    if not isinstance(value, dict | str):
        return {}, f"Line {number} is not a JSON object. Write one a line.", 0
    return {"text": value} if isinstance(value, str) else value, None, len(line)


def _open_parquet(path: Path) -> InputTable:
    require("pyarrow", "parquet", "Reading Parquet")
    import pyarrow.parquet

    def opened() -> Any:
        return pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)

    with decoding(path, "a Parquet file"), opened() as file:
        schema = file.schema_arrow
        row_bytes = path.stat().st_size // max(1, file.metadata.num_rows)
    if len(set(schema.names)) < len(schema.names):
        raise InputError(f"{path} has several columns of one name. Rename all but one.")

    def batches() -> Iterator[RowBatch]:
        with decoding(path, "a Parquet file"), opened() as file:
            for batch in file.iter_batches(min(BATCH_ROWS, 1 + BATCH_BYTES // (row_bytes + 1)), use_threads=False):
                yield RowBatch(dict(zip(schema.names, batch.columns, strict=True)), [None] * batch.num_rows)

    return InputTable(path, tuple(schema.names), batches, (path,), schema=schema)
