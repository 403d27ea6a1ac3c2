"""What all readers of files share: their limit, and one error for a damaged file."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from modelport.runtime.core.errors import InputError, first_line

MAX_SAMPLE_BYTES = 2 << 30  # One sample, decoded.


@contextlib.contextmanager
def decoding(path: Path, what: str) -> Iterator[None]:
    """Decoders raise nearly every kind of exception on a damaged file; the user gets one."""
    try:
        with within_memory(path):
            yield
    except InputError:
        raise
    except (FileNotFoundError, PermissionError) as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    except Exception as error:
        raise damaged(path, what, first_line(error, 150)) from None


@contextlib.contextmanager
def within_memory(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise InputError(
            f"{path} does not fit in the memory that is free. Give a smaller file, or run with more memory."
        ) from None


def damaged(path: Path, what: str, evidence: str) -> InputError:
    return InputError(f"{path} is truncated, damaged or not {what} ({evidence}). Replace it or remove it.")


def check_size(path: Path, size: float) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InputError(
            f"{path} decodes to {size / 2**30:,.1f} GiB, over the limit of {MAX_SAMPLE_BYTES >> 30} GiB a sample. "
            "Split it into several files."
        )
