"""A file that is given by its content. It is saved under a name of ours, and so goes through the readers' checks."""

import base64
import binascii
import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted

_BASE64_CHUNK = 1 << 20


def save_content(item: Any, path: Path) -> None:
    """Bytes, base64 or a data URL. A text is never taken for a path or another URL."""
    check_wanted()
    if isinstance(item, bytes):
        path.write_bytes(item)
        return
    try:
        first = item.index(";base64,") + len(";base64,") if item.startswith("data:") else 0
        with path.open("wb") as file:
            for start in range(first, len(item), _BASE64_CHUNK):
                file.write(base64.b64decode(item[start : start + _BASE64_CHUNK], validate=True))
    except (AttributeError, ValueError, binascii.Error):
        raise InputError("An input must be a file's content in base64. The server opens no path and no URL.") from None


@contextlib.contextmanager
def hiding(folder: Path) -> Iterator[None]:
    """An error does not tell where the files were saved."""
    try:
        yield
    except InputError as error:
        raise type(error)(str(error).replace(f"{folder}/", "")) from None
