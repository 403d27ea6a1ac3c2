"""An input table that is read a batch of rows at a time, as often as it is needed."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

BATCH_ROWS = 2048
BATCH_BYTES = 8 << 20

# A row's cells in the order of the columns, why it is malformed if it is, and about how many bytes it takes.
Record: TypeAlias = tuple[Sequence[Any], str | None, int]


@dataclass(frozen=True)
class RowBatch:
    """Each of the `columns` is a list, or an Arrow array. `errors` says for each row why it is malformed."""

    columns: Mapping[str, Any]
    errors: Sequence[str | None]

    def values(self, name: str) -> list[Any]:
        column = self.columns[name]
        return column if isinstance(column, list) else list(column.to_pylist())


@dataclass(frozen=True)
class InputTable:
    """The cells of a table that `is_delimited` are all text. `schema` is Arrow's, if the file has one.

    `files` are those that it is read from, and `notes` say what was assumed in reading them.
    """

    path: Path
    columns: tuple[str, ...]
    batches: Callable[[], Iterator[RowBatch]]
    files: tuple[Path, ...]
    notes: tuple[str, ...] = ()
    has_header: bool = True
    is_delimited: bool = False
    schema: Any = None


def in_batches(columns: Sequence[str], records: Iterable[Record]) -> Iterator[RowBatch]:
    rows: list[Sequence[Any]] = []
    errors: list[str | None] = []
    size = 0
    for cells, error, length in records:
        rows.append(cells)
        errors.append(error)
        size += length
        if len(rows) == BATCH_ROWS or size > BATCH_BYTES:
            yield _transposed(columns, rows, errors)
            rows, errors, size = [], [], 0
    if rows:
        yield _transposed(columns, rows, errors)


def _transposed(columns: Sequence[str], rows: list[Sequence[Any]], errors: list[str | None]) -> RowBatch:
    return RowBatch(dict(zip(columns, map(list, zip(*rows, strict=True)), strict=True)), errors)
