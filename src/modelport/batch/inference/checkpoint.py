"""The chunks that a run has answered, kept beside its output until that is written."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from modelport.batch.inference.answering import Answered
from modelport.runtime.core.errors import InputError


class Checkpoint:
    """`job` stands for all that the answers depend on. Another job's chunks are kept, in case it is run again."""

    def __init__(self, database: sqlite3.Connection, job: str) -> None:
        self._database, self._job = database, job

    def saved(self) -> set[int]:
        return {number for (number,) in self._database.execute("SELECT number FROM chunks WHERE job = ?", [self._job])}

    def has_other_jobs(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM chunks WHERE job != ? LIMIT 1", [self._job]).fetchone())

    def save(self, number: int, answered: bytes) -> None:
        self._database.execute("INSERT OR REPLACE INTO chunks VALUES (?, ?, ?)", [self._job, number, answered])

    def __iter__(self) -> Iterator[Answered]:
        for (data,) in self._database.execute("SELECT data FROM chunks WHERE job = ? ORDER BY number", [self._job]):
            yield Answered.from_bytes(data)


def checkpoint_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.checkpoint")


@contextlib.contextmanager
def open_checkpoint(output: Path, job: str) -> Iterator[Checkpoint]:
    """It is removed when the block ends without an error, or with nothing saved."""
    path = checkpoint_path(output)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with contextlib.closing(sqlite3.connect(path, timeout=1, isolation_level=None)) as database:
            database.execute("PRAGMA page_size = 32768")
            database.execute("PRAGMA locking_mode = EXCLUSIVE")
            database.execute("BEGIN EXCLUSIVE")
            database.execute("CREATE TABLE IF NOT EXISTS chunks (job, number, data, PRIMARY KEY (job, number))")
            database.execute("COMMIT")
            try:
                yield Checkpoint(database, job)
            except BaseException:
                if not database.execute("SELECT 1 FROM chunks LIMIT 1").fetchone():
                    path.unlink()
                raise
            path.unlink()
    except sqlite3.Error as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_BUSY:
            raise InputError(f"Another run is writing {output}. Wait for it, or choose another output.") from None
        is_damaged = error.sqlite_errorcode in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
        fix = "Remove it to start over" if is_damaged else "Check the disk and its free space, and run again"
        raise InputError(f"cannot keep the answers so far in {path}: {error}. {fix}.") from None
