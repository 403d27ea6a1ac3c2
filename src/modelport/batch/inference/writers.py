"""Write the input's rows, each with its answer and its error, as CSV, JSON Lines or Parquet."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from pydantic_core import PydanticSerializationError

from modelport.batch.inference.table import RowBatch
from modelport.build.samples.columns import is_number
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.tasks.plain import json_bytes

Batches: TypeAlias = Callable[[], Iterable[RowBatch]]

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def write_csv(path: Path, columns: dict[str, Any], batches: Batches) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(_csv_cell, columns))
        writer.writerows(map(_csv_cell, row) for row in _rows(columns, batches))


def write_jsonl(path: Path, columns: dict[str, Any], batches: Batches) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        file.writelines(f"{_json_text(dict(zip(columns, row, strict=True)))}\n" for row in _rows(columns, batches))


def write_parquet(path: Path, columns: dict[str, Any], batches: Batches) -> None:
    """`columns` has each one's Arrow type, or None for one whose values have to show it."""
    import pyarrow
    import pyarrow.parquet

    types = columns | _inferred_types([name for name, known in columns.items() if known is None], batches)
    schema = pyarrow.schema(types.items())
    flat = [name for name, kind in types.items() if not pyarrow.types.is_nested(kind)]  # Vectors never repeat.
    try:
        with pyarrow.parquet.ParquetWriter(path, schema, use_dictionary=flat, write_statistics=flat) as writer:
            for batch in batches():
                arrays = [_arrow_array(batch.columns[name], kind) for name, kind in types.items()]
                writer.write_batch(pyarrow.record_batch(arrays, schema=schema))
    except (pyarrow.ArrowInvalid, pyarrow.ArrowNotImplementedError) as error:
        raise InputError(f"Parquet cannot hold the input's columns ({first_line(error)}). Write .jsonl.") from None


WRITERS = {".parquet": write_parquet, ".pq": write_parquet, ".jsonl": write_jsonl, ".csv": write_csv}


def _rows(columns: Iterable[str], batches: Batches) -> Iterator[tuple[Any, ...]]:
    for batch in batches():
        yield from zip(*map(batch.values, columns), strict=True)


def _json_text(value: Any) -> str:
    try:
        return json_bytes(value).decode()
    except PydanticSerializationError:  # Half a character, which JSON can still spell.
        return json.dumps(value, default=lambda part: json.loads(json_bytes(part)))


def _as_text(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = _json_text(value)
    return str(json.loads(text)) if text.startswith('"') else text  # Such as a date.


def _csv_cell(value: Any) -> str:
    """A spreadsheet would run a cell that looks like a formula. After an apostrophe, it shows it as text."""
    text = "" if value is None else _as_text(value)
    return f"'{text}" if _FORMULA.match(text) and not is_number(text) else text


def _inferred_types(names: list[str], batches: Batches) -> dict[str, Any]:
    """A column whose values have no type in common becomes text."""
    import pyarrow

    types = dict.fromkeys(names, pyarrow.null())
    for batch in batches() if names else ():
        for name in names:
            try:
                both = [
                    pyarrow.schema([(name, kind)]) for kind in (types[name], pyarrow.array(batch.values(name)).type)
                ]
                types[name] = pyarrow.unify_schemas(both, promote_options="permissive").field(0).type
            except (pyarrow.ArrowException, OverflowError, UnicodeEncodeError):
                types[name] = pyarrow.string()
    return types


def _arrow_array(values: Any, kind: Any) -> Any:
    import pyarrow

    if not isinstance(values, list):
        return values
    if any(isinstance(value, np.ndarray) and value.ndim == 2 for value in values):  # A vector for each token.
        values = [None if value is None else list(value) for value in values]
    try:
        return pyarrow.array(values, kind)
    except (pyarrow.ArrowException, UnicodeEncodeError):
        if kind != pyarrow.string():
            raise
    texts = [None if value is None else _as_text(value).encode(errors="backslashreplace") for value in values]
    return pyarrow.array(texts, kind)
