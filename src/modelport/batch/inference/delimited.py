"""CSV and TSV of any size. A malformed row is passed on with its error, and costs no other row."""

import csv
import itertools
import re
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import TypeAlias

from modelport.batch.inference.lines import TextLines
from modelport.batch.inference.table import InputTable, Record, in_batches
from modelport.build.samples.columns import column_key
from modelport.build.samples.headers import SNIFFED_LINES, find_start, width_of
from modelport.build.samples.tables import unquote
from modelport.runtime.core.errors import InputError

_LONGEST_CELL = 16 << 20  # A quote that never closes is followed no further.

# The number of its first line, its cells, its text, and whether its quotes are in order.
_Split: TypeAlias = tuple[int, list[str], str, bool]


def open_delimited(lines: TextLines, guesses: Collection[str], asked: Collection[str]) -> InputTable:
    """The header may hold the names in `guesses`, and should hold those in `asked`."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    path, head = lines.path, lines.head(SNIFFED_LINES)
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    start = find_start(head, usual, guesses, {column_key(name) for name in asked})
    separator = start.separator
    is_padded = start.has_header and any(f"{separator} " in line for line in head[start.index : start.index + 1])
    is_unquoted = separator == "\t" and _has_even_tabs(itertools.islice(lines, start.index, None))

    def split() -> Iterator[_Split]:
        body = itertools.islice(enumerate(lines, 1), start.index, None)
        rows = _split_plain(body) if is_unquoted else _split_quoted(body, separator, is_padded)
        for number, cells, text, is_whole in rows:
            if "".join(cells).strip() or text.strip() == '""':  # The latter is the empty cell of a lone column.
                yield number, [cell.strip() for cell in cells] if is_padded else cells, text, is_whole

    if (first := next(split(), None)) is None:
        raise InputError(f"{path} is empty. Give a table with a header and rows.")
    header = first[1][: max(1, width_of(first[1]))]
    columns = _column_names(header if start.has_header else [""] * len(header))

    def records() -> Iterator[Record]:
        for number, cells, text, is_whole in itertools.islice(split(), start.has_header, None):
            if not (start.has_header and len(cells) > 1 and cells == first[1]):  # Joined files repeat the header.
                yield _fitted(number, cells, text, is_whole, len(columns), separator)

    notes = []
    if not start.has_header:
        notes.append(f"{path} seems to have no header, so its first row is answered too.")
    if any(line.strip(f" {separator}") for line in head[: start.index]):
        notes.append(f"The table begins at {path}:{start.index + 1}. What stands above is taken for a title.")
    return InputTable(
        path, columns, lambda: in_batches(columns, records()), (path,), tuple(notes), start.has_header, True
    )


def _column_names(header: list[str]) -> tuple[str, ...]:
    names: dict[str, None] = {}
    for place, name in enumerate(header, 1):
        while not name.strip() or name in names:
            name = f"{name.strip() or 'column'}_{place}"
        names[name] = None
    return tuple(names)


def _fitted(number: int, cells: list[str], text: str, is_whole: bool, width: int, separator: str) -> Record:
    """The row with one cell for each column. Cells beyond the last column are kept in it."""
    error = None
    if not is_whole:
        error = f'Line {number} has a quote that does not close. Quote the whole cell, and write a quote in it as "".'
    elif len(cells) == width:
        return cells, None, len(text)
    elif width == 1 and width_of(cells) > 1:  # With one column, a separator can only be part of the text.
        cells = [text.rstrip("\r\n")]
    elif len(cells) < width or width_of(cells) > width:
        fix = "Quote text that holds the separator." if len(cells) > width else "Complete the row."
        error = f"Line {number} has {len(cells)} cell(s), and the table has {width} columns. {fix}"
    cells = cells[: width_of(cells)] + [""] * (width - width_of(cells))
    return [*cells[: width - 1], separator.join(cells[width - 1 :])], error, len(text)


def _has_even_tabs(lines: Iterable[str]) -> bool:
    """Most TSV is written without quoting, where a stray quote read the CSV way would swallow the lines after it."""
    counts = {line.count("\t") for line in lines if line.strip()}
    return len(counts) == 1 and counts != {0}


def _split_plain(lines: Iterable[tuple[int, str]]) -> Iterator[_Split]:
    for number, line in lines:
        yield number, [unquote(cell) for cell in line.rstrip("\r\n").split("\t")], line, True


def _split_quoted(lines: Iterator[tuple[int, str]], separator: str, is_padded: bool) -> Iterator[_Split]:
    """After a row whose quotes are wrong, reading goes on from its second line."""
    taken: list[tuple[int, str]] = []
    returned: deque[tuple[int, str]] = deque()
    padding = re.compile(rf'(?<=") +(?={re.escape(separator)}|[\r\n]|$)')  # The csv module allows none after a quote.

    def feed() -> Iterator[str]:
        while line := (returned.popleft() if returned else next(lines, None)):
            taken.append(line)
            yield padding.sub("", line[1]) if is_padded else line[1]

    while True:
        try:
            for cells in csv.reader(feed(), delimiter=separator, skipinitialspace=is_padded, strict=True):
                yield taken[0][0], cells, "".join(text for _, text in taken), True
                taken.clear()
            return
        except csv.Error:
            number, text = taken[0]
            returned.extendleft(reversed(taken[1:]))
            taken.clear()
            yield number, text.rstrip("\r\n").split(separator), text, separator == "\t"
