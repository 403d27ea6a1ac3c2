"""Parquet files, as records."""

from pathlib import Path
from typing import Any

from modelport.build.samples.text_files import check_text_size
from modelport.runtime.core.errors import InputError, require
from modelport.runtime.media.decoding import decoding

_BATCH_ROWS = 256
_LEAST_CELL_BYTES = 8  # Empty cells take no room in the file, but do once they are read.


def read_records(path: Path) -> list[dict[str, Any]]:
    require("pyarrow", "parquet", "Reading Parquet")
    import pyarrow.parquet

    with decoding(path, "a Parquet file"), path.open("rb") as raw:
        file = pyarrow.parquet.ParquetFile(raw, pre_buffer=False)
        _check_holds_no_files(path, file.schema)
        stated = file.metadata
        check_text_size(path, sum(stated.row_group(index).total_byte_size for index in range(stated.num_row_groups)))
        check_text_size(path, stated.num_rows * stated.num_columns * _LEAST_CELL_BYTES)
        records: list[dict[str, Any]] = []
        size = 0
        for batch in file.iter_batches(_BATCH_ROWS, use_threads=False):
            size += batch.nbytes  # The stated size counts a repeated value only once.
            check_text_size(path, size)
            records += batch.to_pylist()
        return records


def _check_holds_no_files(path: Path, schema: Any) -> None:
    """Hugging Face datasets embed images and audio this way. The text beside them is not what the model reads."""
    for column in schema:
        if column.path.endswith(".bytes"):
            raise InputError(
                f'{path} holds images or audio under "{column.path.partition(".")[0]}", but only text is read from '
                "a table. Save them as files in a folder, with their labels in its metadata.csv."
            )
