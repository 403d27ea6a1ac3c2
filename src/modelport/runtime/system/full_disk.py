"""Tell that an error comes from a full disk, whoever reports it and in whatever words."""

import contextlib
import errno
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from modelport.runtime.core.errors import InputError

_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
# Native code, and copytree, give the cause only as text. The last is all that torch's archive writer says.
_WORDS = (*map(os.strerror, _CODES), "PytorchStreamWriter failed writing")
_LEAST_ROOM_BYTES = 1 << 20


class FullDiskError(InputError):
    """The next candidate would fare no better, and the model is not at fault."""


def is_full_disk(error: BaseException) -> bool:
    """Whether the error comes from a full disk, even if another was raised in its place."""
    for each in _chain(error):
        if isinstance(each, OSError) and each.errno in _CODES:
            return True
        if any(words in str(each) for words in _WORDS):
            return True
    return False


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def has_room(folder: Path) -> bool:
    """Whether the folder has room. Only writing tells, since a quota does not show in the free space."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(bytes(_LEAST_ROOM_BYTES))
    except OSError as error:
        return error.errno not in _CODES
    return True


def out_of_space(place: Path, fix: str) -> FullDiskError:
    return FullDiskError(f"out of disk space while writing {place}. Free some space, or {fix}.")


@contextlib.contextmanager
def explaining_full_disk(place: Path, fix: str) -> Iterator[None]:
    try:
        yield
    except FullDiskError:
        raise
    except Exception as error:
        if not is_full_disk(error):
            raise
        raise out_of_space(place, fix) from None
