"""Text samples: the lines of a .txt file, or one or two columns of a table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from modelport.core.errors import InputError
from modelport.samples.labels import LABEL_COLUMNS, as_label, choose_label_column
from modelport.samples.tables import TextTable, read_table
from modelport.samples.text_files import read_text

TextRow: TypeAlias = tuple[int, str | tuple[str, ...], str | None]

# Pairs come first, so that "question" and "sentence" together are not read as "sentence" alone.
_TEXT_COLUMNS = (
    ("sentence1", "sentence2"), ("sentence_1", "sentence_2"), ("sentence_a", "sentence_b"),
    ("premise", "hypothesis"), ("question1", "question2"), ("text1", "text2"), ("text_a", "text_b"),
    ("text", "text_pair"), ("question", "sentence"), ("question", "context"), ("question", "passage"),
    ("text",), ("sentence",), ("review",), ("content",), ("comment",), ("tweet",), ("utterance",), ("prompt",),
)  # fmt: skip
_ROW_NUMBERS = ("id", "idx", "index", "unnamed:_0")


def read_texts(path: Path, text_columns: Sequence[str], label_column: str | None) -> list[TextRow]:
    """The line number, the text or pair of texts, and the label of each sample."""
    if len(text_columns) > 2:
        raise InputError(f"--text-column was given {len(text_columns)} times. Give one column, or two for a pair.")
    rows: list[TextRow]
    if path.suffix.lower() == ".txt" and not text_columns and label_column is None:
        lines = enumerate(read_text(path).split("\n"), 1)
        rows = [(number, line.strip(), None) for number, line in lines if line.strip()]
    else:
        rows = _read_columns(path, text_columns, label_column)
    if not rows:
        raise InputError(f"{path} holds no samples. Write one a line; a table has its header row first.")
    return rows


def _read_columns(path: Path, text_columns: Sequence[str], label_column: str | None) -> list[TextRow]:
    names = text_columns or [name for guess in _TEXT_COLUMNS for name in guess]
    table = read_table(path, [*names, *([label_column] if label_column else LABEL_COLUMNS)])
    if not table.rows:
        return []
    label = choose_label_column(table, label_column)
    columns = [table.column(name, "--text-column") for name in text_columns] or _guess_columns(table, label)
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


def _guess_columns(table: TextTable, label: str | None) -> Sequence[str]:
    others = [column for column in table.columns if column != label and column not in _ROW_NUMBERS]
    for guess in _TEXT_COLUMNS:
        if set(guess) <= set(others):
            return guess
    # Without a known name beside it, a first row that reads like a sentence is a sample, and the header is missing.
    if len(others) == 1 and (len(table.columns) > 1 or re.fullmatch(r"[^\W_]+(_[^\W_]+)?", others[0])):
        return others
    raise InputError(
        f"cannot tell which column of {table.path} holds the text: its header has {table.listing()}. "
        "Name it with --text-column (twice for a pair), or add a header row if there is none."
    )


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
