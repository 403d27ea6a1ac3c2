"""Tell whether a folder's files are still whole, in a time that does not grow with their size."""

import json
import os
import zlib
from pathlib import Path

_END_BYTES = 4096


def take_inventory(folder: Path) -> bytes:
    files = (path for path in folder.rglob("*") if path.is_file())
    return json.dumps({str(file.relative_to(folder)): _mark(file) for file in files}).encode()


def matches_inventory(folder: Path, inventory: bytes) -> bool:
    try:
        return folder.is_dir() and all(_mark(folder / name) == mark for name, mark in json.loads(inventory).items())
    except (OSError, ValueError, AttributeError):  # A file is missing, or the inventory itself is damaged.
        return False


def _mark(path: Path) -> list[int]:
    """The size, and a checksum of both ends: a power cut can leave a file of the right size that ends in zeros."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size
        start = file.read(_END_BYTES)
        file.seek(max(0, size - _END_BYTES))
        return [size, zlib.crc32(start + file.read(_END_BYTES))]
