"""What the model is asked for each row, in chunks. These depend on the table alone, so a rerun has the same."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Any, TypeAlias

from modelport.batch.inference.lines import BROKEN_CHARACTER
from modelport.batch.inference.table import InputTable
from modelport.build.samples.columns import LABEL_COLUMNS, column_key
from modelport.build.samples.kinds import kind_of
from modelport.build.samples.tables import TextTable
from modelport.build.samples.text import guess_columns
from modelport.runtime.core.errors import InputError
from modelport.runtime.tasks.record import TaskRecord
from modelport.runtime.tasks.texts import in_parts

# A chunk is sorted by length, which saves padding, and is what a kill can cost.
_CHUNK_ROWS = {"text": 4096, "image": 32, "audio": 8}
_SLOW_CHUNK_ROWS = {"generate": 8, "transcribe": 1}
_CHUNK_CHARACTERS = 200_000
_PAIRS = {"rerank": "a query and a passage", "answer": "a question and a context"}
_LINE_END = re.compile("\r+\n?")


@dataclass(frozen=True)
class BadRow:
    error: str


@dataclass(frozen=True)
class FileContent:
    """A file that is not on this machine's disk: it came in a Parquet cell, or from another machine."""

    name: str
    content: bytes


@dataclass(frozen=True)
class FileWithText:
    """An image, and the question about it."""

    file: Path | FileContent
    text: str


Item: TypeAlias = str | tuple[str, ...] | Path | FileContent | FileWithText | BadRow


def file_of(item: Item) -> Path | FileContent | None:
    file = item.file if isinstance(item, FileWithText) else item
    return file if isinstance(file, Path | FileContent) else None


def with_file(item: Item, file: Path | FileContent) -> Item:
    """For an item that has one."""
    return FileWithText(file, item.text) if isinstance(item, FileWithText) else file


@dataclass(frozen=True)
class Question:
    """The model reads the table's `columns`. With a `folder`, the first names files there, and a second has texts."""

    table: InputTable
    columns: tuple[str, ...]
    folder: Path | None = None

    def items(self) -> Iterator[Item]:
        for batch in self.table.batches():
            for error, *cells in zip(batch.errors, *map(batch.values, self.columns), strict=True):
                yield BadRow(error) if error else self._item(cells)

    def chunks(self, task: TaskRecord) -> Iterator[list[Item]]:
        most = _SLOW_CHUNK_ROWS.get(task.name, _CHUNK_ROWS["image" if self.folder else "text"])
        most = min(most, _CHUNK_ROWS[task.medium])
        return in_parts(self.items(), most, _CHUNK_CHARACTERS + 1)

    def _item(self, cells: Sequence[Any]) -> Item:
        if not self.folder:
            return self._text(self.columns, cells)
        file = self._file(cells[0])
        if isinstance(file, BadRow) or len(cells) == 1:
            return file
        text = self._text(self.columns[1:], cells[1:])
        return FileWithText(file, text) if isinstance(text, str) else text

    def _text(self, columns: Sequence[str], cells: Sequence[Any]) -> Item:
        texts = []
        for column, cell in zip(columns, cells, strict=True):
            if (
                isinstance(cell, bool)
                or not isinstance(cell, str | int | float)
                or cell != cell
                or not str(cell).strip()
            ):
                return BadRow(f'There is no text under "{column}".')
            text = str(cell)
            if not text.isascii() and BROKEN_CHARACTER.search(text):
                return BadRow(f'The text under "{column}" has a broken character. Save the table as UTF-8.')
            texts.append(_LINE_END.sub("\n", text) if self.table.is_delimited and "\r" in text else text)
        return tuple(texts) if texts[1:] else texts[0]

    def _file(self, cell: Any) -> Path | FileContent | BadRow:
        assert self.folder is not None
        if isinstance(cell, dict):  # As Hugging Face datasets hold images and audio.
            if isinstance(cell.get("bytes"), bytes):
                return FileContent(cell.get("path") or self.columns[0], cell["bytes"])
            cell = cell.get("path")
        if isinstance(cell, bytes):
            return FileContent(self.columns[0], cell)
        if not isinstance(cell, str) or not cell.strip() or "\0" in cell:
            return BadRow(f'There is no file name under "{self.columns[0]}".')
        is_listed = self.folder == self.table.path
        return self.folder / (cell if is_listed else cell.strip().replace("\\", "/"))  # Windows writes backslashes.


def ask(table: InputTable, task: TaskRecord, named: Sequence[str]) -> Question:
    """The question about the `named` columns, or else about those that hold what the model takes."""
    names = {column_key(name): name for name in reversed(table.columns)}
    head = _head(table, names)
    flag = "--text-column" if task.medium == "text" else "--file-column"
    columns = [name if name in table.columns else names[head.column(name, flag)] for name in named]
    if task.medium != "text":
        folder = table.path if table.path.is_dir() else table.path.parent
        return Question(table, tuple(columns) or (names[_file_column(head, task)],), folder)
    columns = columns or [names[key] for key in guess_columns(head, head.first_of(LABEL_COLUMNS))]
    if task.name in _PAIRS and len(columns) != 2:
        raise InputError(f"This model takes {_PAIRS[task.name]}. Give --text-column twice, from: {head.listing()}.")
    if len(columns) > (2 if task.name in (*_PAIRS, "classify") else 1):
        raise InputError(f"This model cannot read {head.listing(columns)} at once. Name one with --text-column.")
    return Question(table, tuple(columns))


def with_text_column(question: Question, task: TaskRecord, name: str) -> Question:
    """The question about each row's file, and its text in this column."""
    texts = ask(question.table, dataclasses.replace(task, medium="text"), [name])
    return dataclasses.replace(question, columns=(*question.columns, *texts.columns))


def _head(table: InputTable, names: dict[str, str]) -> TextTable:
    """The table's first rows, as samples are read."""
    keys = tuple(dict.fromkeys(map(column_key, table.columns)))
    first = next(table.batches(), None)
    cells = zip(*(first.values(names[key]) for key in keys), strict=True) if first else ()
    rows = [(number, dict(zip(keys, row, strict=True))) for number, row in enumerate(cells, 1)]
    return TextTable(table.path, keys, rows, table.has_header)


def _file_column(head: TextTable, task: TaskRecord) -> str:
    def is_file(cell: Any) -> bool:
        if isinstance(cell, str):
            return kind_of(PurePath(cell.strip())) == task.medium
        return isinstance(cell, bytes) or (isinstance(cell, dict) and "bytes" in cell)

    found = [column for column in head.columns if any(map(is_file, head.values(column)))]
    found = found or ([] if task.towers else list(head.columns))
    flags = "--file-column or --text-column" if task.towers else "--file-column"
    if len(found) != 1:
        raise InputError(
            f"cannot tell which column of {head.path} has the {task.medium} files. "
            f"Give {flags} one of: {head.listing(found)}."
        )
    return found[0]
