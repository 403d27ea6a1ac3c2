"""Text samples: the lines of a .txt file, or one or two columns of a table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from modelport.build.samples.columns import (
    LABEL_COLUMNS,
    ROW_NUMBERS,
    TEXT_COLUMNS,
    holds_text,
    is_number,
    is_usual_name,
)
from modelport.build.samples.labels import as_label, choose_label_column
from modelport.build.samples.tables import TextTable, read_table
from modelport.build.samples.text_files import read_text
from modelport.build.samples.txt import is_table
from modelport.runtime.core.errors import InputError

TextRow: TypeAlias = tuple[int, str | tuple[str, ...], str | None]

COLUMN_NAMES = {*LABEL_COLUMNS, *(name for guess in TEXT_COLUMNS for name in guess)}


def read_texts(path: Path, text_columns: Sequence[str], label_column: str | None) -> list[TextRow]:
    """The line number, the text or pair of texts, and the label of each sample."""
    if len(text_columns) > 2:
        raise InputError(f"--text-column was given {len(text_columns)} times. Give one column, or two for a pair.")
    rows: list[TextRow]
    may_be_lines = path.suffix.lower() == ".txt" and not text_columns and label_column is None
    if may_be_lines and not is_table(text := read_text(path), COLUMN_NAMES):
        rows = [(number, line.strip(), None) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    else:
        rows = _read_columns(path, text_columns, label_column)
    if not rows:
        raise InputError(f"{path} holds no samples. Write one a line; a table has its header row first.")
    return rows


def _read_columns(path: Path, text_columns: Sequence[str], label_column: str | None) -> list[TextRow]:
    table = read_table(path, COLUMN_NAMES, [*text_columns, *([label_column] if label_column else [])])
    if not table.rows:
        return []
    label = choose_label_column(table, label_column)
    columns = [table.column(name, "--text-column") for name in text_columns] or guess_columns(table, label)
    if label is None and not table.has_header:
        label = _unnamed_label(table, columns)
    label = None if label in columns else label
    rows: list[TextRow] = []
    for line, row in table.rows:
        texts = tuple(_as_text(row, column, f"{path}:{line}") for column in columns)
        if any(texts):  # A row without text is passed over, like a blank line.
            rows.append((line, texts if len(texts) > 1 else texts[0], as_label(row.get(label)) if label else None))
    return rows[:-1] if _ends_with_total(rows) else rows


def _ends_with_total(rows: list[TextRow]) -> bool:
    """A spreadsheet's closing row, whose "label" is the sum of the others."""
    if len(rows) < 2 or str(rows[-1][1]).casefold().rstrip(":") not in ("total", "sum", "grand total"):
        return False
    return rows[-1][2] not in {label for _, _, label in rows[:-1]}


def guess_columns(table: TextTable, label: str | None) -> Sequence[str]:
    others = [column for column in table.columns if column != label and column not in ROW_NUMBERS]
    texts = [column for column in others if holds_text(column, table.values(column))]
    chosen = next((guess for guess in TEXT_COLUMNS if set(guess) <= set(others)), None) or _only(table, others, texts)
    if not chosen:
        found = "its header has" if table.has_header else "it has no header, so its columns are"
        raise InputError(
            f"cannot tell which column of {table.path} holds the text: {found} {table.listing()}. "
            "Name it with --text-column (twice for a pair), or add a header row if there is none."
        )
    if not set(texts) <= set(chosen):
        every = [column for column in others if column in texts or column in chosen]
        raise InputError(
            f"{table.path} has text in the columns {table.listing(every)}. "
            "Name the one that the model reads with --text-column, or give it twice for a pair."
        )
    return chosen


def _only(table: TextTable, others: list[str], texts: list[str]) -> Sequence[str]:
    """The one column that can be the text, where no name says so."""
    worded = [column for column in others if not _holds_numbers(table, column)]
    for columns in (others, worded):
        if len(columns) == 1:
            return columns
    # A header without one usual name may be a sample after all.
    is_sure = not table.has_header or any(map(is_usual_name, table.columns))
    return texts if is_sure and len(texts) == 1 else ()


def _unnamed_label(table: TextTable, text_columns: Sequence[str]) -> str | None:
    """In a table without a header, the one column besides the text and the row numbers."""
    others = [column for column in table.columns if column not in text_columns]
    rest = [each for each in others if not holds_text(each, table.values(each)) and not _counts_rows(table, each)]
    return rest[0] if len(rest) == 1 else None


def _holds_numbers(table: TextTable, column: str) -> bool:
    return all(is_number(str(value)) for value in table.values(column) if value)


def _counts_rows(table: TextTable, column: str) -> bool:
    return _holds_numbers(table, column) and 2 < len(set(table.values(column))) == len(table.rows)


def _as_text(row: dict[str, object], column: str, place: str) -> str:
    value = row.get(column)
    if value is None and column in row:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f'{place} has no text under "{column}". Fill it in, or choose another with --text-column.')
    text = str(value).strip()
    if re.search("[\ud800-\udfff]", text):  # JSON can spell half a character, which tokenizers refuse.
        raise InputError(f'{place} has a broken character under "{column}" (half a surrogate pair). Remove it.')
    return text
