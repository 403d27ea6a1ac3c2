"""Tell a .txt file that holds a table from one that holds a sample on each line."""

import re
from collections.abc import Collection

from modelport.build.samples.columns import column_key, is_usual_name
from modelport.build.samples.headers import MAX_TITLE_LINES, SEPARATORS, SNIFFED_LINES


def is_table(text: str, names: Collection[str]) -> bool:
    """`names` are those that a header may hold."""
    lines = [line.strip(" ") for line in text.split("\n", SNIFFED_LINES)[:SNIFFED_LINES] if line.strip()]
    if is_json(text) or (len(lines) > 1 and all("\t" in line.strip() for line in lines)):
        return True
    return any(_has_header(lines, each, names) or _has_labels(lines, each) for each in SEPARATORS)


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:', text) is not None


def _has_header(lines: list[str], separator: str, names: Collection[str]) -> bool:
    for index, line in enumerate(lines[:MAX_TITLE_LINES]):
        cells = [column_key(cell.strip().strip('"')) for cell in line.split(separator)]
        known = sum(cell in names for cell in cells)
        usual = sum(map(is_usual_name, cells))
        below = lines[index + 1 :]
        # Lower down, it takes more to tell a header under a title from a line of prose.
        is_named = known > 1 or (index == 0 and usual > 1)
        if is_named and below and sum(separator in each for each in below) > len(below) / 2:
            return True
    return False


def _has_labels(lines: list[str], separator: str) -> bool:
    """Whether every row ends, or every row starts, with a class. In prose, a space precedes a word."""
    if len(lines) < 2:
        return False
    edge = re.escape(separator)
    for row in (rf".+{edge}([\w.-]+)", rf".+{edge} (\d)", rf"([\w.-]+){edge}\S.*"):
        matches = [re.fullmatch(row, line) for line in lines]
        labels = [match[1] for match in matches[1:] if match]  # The first line may be a header.
        if all(matches) and (len(set(labels)) < len(labels) or all(re.fullmatch(r"-?\d", each) for each in labels)):
            return True
    return False
