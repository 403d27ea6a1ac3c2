"""Find a delimited table's separator and its header row, which may be under a title or missing."""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import PurePath

from modelport.build.samples.columns import column_key, count_words, is_number, is_usual_name
from modelport.build.samples.kinds import kind_of

MAX_TITLE_LINES = 30
SEPARATORS = ",\t;|"
SNIFFED_LINES = 200
_MANY_ROWS = 12
# Unlike "review" or "intent", these are hardly ever a sample or a class.
_PLAIN_NAMES = ("text", "sentence", "label", "labels", "file_name")


@dataclass(frozen=True)
class TableStart:
    """`index` is the line of the header, or of the first row if there is none."""

    separator: str
    index: int
    has_header: bool


def find_start(lines: list[str], usual: str, guesses: Collection[str], asked: Collection[str]) -> TableStart:
    """`guesses` are names that a header may hold. `asked` are names that the user says it holds."""
    head = {index: line for index, line in enumerate(lines[:SNIFFED_LINES]) if line.strip().strip(SEPARATORS)}
    if head and re.fullmatch(r'"?sep=.*', head[min(head)], re.IGNORECASE):  # Excel's hint.
        del head[min(head)]
    if not head:
        return TableStart(usual, 0, has_header=True)
    known = {*guesses, *asked}
    # A row with a known name may turn out to be a sample, under a header that has none.
    for names in (known, set()):
        separator, index = _likeliest_header(head, names, usual)
        rows = {number: _loose_cells(line, separator) for number, line in head.items()}
        if any(column_key(cell) in asked for cell in rows[index]) or _is_header(rows, index, known):
            return TableStart(separator, index, has_header=True)
    above = [line for number, line in head.items() if number < index]
    is_set_apart = index - 1 not in head or all(line.startswith("#") for line in above)
    has_title = is_set_apart and not any('"' in line for line in above)  # A quoted cell may hold blank lines.
    return TableStart(separator, index if has_title else min(head), has_header=False)


def width_of(cells: list[str]) -> int:
    """Spreadsheets pad rows with empty cells."""
    return max((index + 1 for index, cell in enumerate(cells) if cell), default=0)


def _likeliest_header(head: dict[int, str], known: set[str], usual: str) -> tuple[str, int]:
    """The separator and line index that give known names, and then the most rows as wide as the header."""
    best, best_score = (usual, min(head)), (False, False, 0, False, False)
    for separator in SEPARATORS:
        rows = [(index, _loose_cells(line, separator)) for index, line in head.items()]
        widths = Counter(width_of(cells) for _, cells in rows)
        for index, cells in rows[:MAX_TITLE_LINES]:
            width = width_of(cells)
            names = len(known.intersection(map(column_key, cells)))
            is_table = width > 1 and widths[width] > len(rows) / 2
            # A one-column row in a file of wider ones is a title, unless it is the only header there is.
            score = (names > 0, len(cells) > 1 if names else is_table, widths[width], separator == usual, names > 1)
            if width and score > best_score:
                best, best_score = (separator, index), score
    return best


def _is_header(rows: dict[int, list[str]], index: int, known: set[str]) -> bool:
    """The signs are in order of strength. A header that is taken for a sample costs less than the reverse."""
    row = rows[index]
    cells = [cell for cell in row if cell]
    names = {column_key(cell) for cell in cells} & known
    below = [other for number, other in rows.items() if number > index and other != row]
    columns = [
        (cell, [other[place] for other in below if place < len(other) and other[place]])
        for place, cell in enumerate(row)
        if cell and column_key(cell) not in names
    ]
    has_plain_name = not names.isdisjoint(_PLAIN_NAMES)
    are_all_usual = all(map(is_usual_name, cells))
    if len(names) > 1 or (has_plain_name and len(cells) != 2):
        return True
    if len(cells) > 1 and cells == [str(place) for place in range(len(cells))]:  # How pandas names columns.
        return True
    if any(cell in column or is_number(cell) or kind_of(PurePath(cell)) for cell, column in columns):
        return False
    if any(column and all(map(is_number, column)) for _, column in columns):
        return True
    if _rows_just_above(rows, index) > (1 if are_all_usual else 0):
        return False
    if has_plain_name or are_all_usual or (names and len(cells) > 2):
        return True
    if names:
        return any(_are_settled_classes(column) for _, column in columns)
    return all(count_words(cell) < 2 or is_usual_name(cell) for cell in cells)


def _are_settled_classes(column: list[str]) -> bool:
    """Where many rows repeat each class, a cell above them that is none of the classes is their name."""
    return len(column) >= _MANY_ROWS and min(Counter(column).values()) > 1


def _rows_just_above(rows: dict[int, list[str]], index: int) -> int:
    """How many rows of the same width lead up to a line. A title is narrower, or a blank line sets it apart."""
    first = index
    while width_of(rows.get(first - 1, [])) == width_of(rows[index]) > 0:
        first -= 1
    return index - first


def _loose_cells(line: str, separator: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    except csv.Error:
        return line.split(separator)
