"""libsndfile takes a file that was cut off for a shorter one, without a word. These checks tell the two apart."""

import os
import re
import struct
from pathlib import Path

# What recorders that write to a pipe put in the header, since they cannot go back to it.
_UNKNOWN_LENGTH = 0x7F000000
# How libsndfile logs the size in the header of an AIFF, AU, 8SVX or Wave64 file, and the size that it found.
_LOGGED_SIZES = re.compile(r"(?:SSND|Data Size|BODY|riff) *: (\d+) \(should be (\d+)\)")
_OGG_HEADER_BYTES = 27
_OGG_PAGE_BYTES = 1 << 16


def sign_of_truncation(path: Path, log: str) -> str | None:
    """`log` is what libsndfile noted when it opened the file."""
    with path.open("rb") as file:
        magic = file.read(4)
    if magic == b"OggS":
        return None if _last_page_is_whole(path) else "its last page is cut off"
    declared, present = _wav_sizes(path) if magic in (b"RIFF", b"RIFX", b"RF64") else _logged_sizes(log)
    return f"it has {present:,} of its {declared:,} bytes of audio" if declared > present else None


def mp3_states_length(path: Path) -> bool:
    """Without a Xing or Info frame, the decoder estimates the length from the file's size."""
    with path.open("rb") as file:
        header = file.read(10)
        if header.startswith(b"ID3"):
            tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(header[6:])))
            file.seek(tag_size, os.SEEK_CUR)
        return re.search(b"Xing|Info", file.read(64)) is not None


def _logged_sizes(log: str) -> tuple[int, int]:
    sizes = _LOGGED_SIZES.search(log)
    return (int(sizes[1]), int(sizes[2])) if sizes and int(sizes[1]) < _UNKNOWN_LENGTH else (0, 0)


def _wav_sizes(path: Path) -> tuple[int, int]:
    """The log will not do here: it is cut short, and a WAV's tags can fill it."""
    with path.open("rb") as file:
        magic = file.read(12)[:4]
        long_size = 0
        while len(header := file.read(8)) == 8:
            name, size = struct.unpack(">4sI" if magic == b"RIFX" else "<4sI", header)
            start = file.tell()
            if name == b"ds64":
                long_size = int.from_bytes(file.read(16)[8:], "little")
            if name == b"data":
                return size if size < _UNKNOWN_LENGTH else long_size, path.stat().st_size - start
            file.seek(start + size + size % 2)
    return 0, 0


def _last_page_is_whole(path: Path) -> bool:
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _OGG_PAGE_BYTES))
        tail = file.read()
    page = tail[tail.rfind(b"OggS\0") :]
    if len(page) < _OGG_HEADER_BYTES:
        return False
    body = _OGG_HEADER_BYTES + page[_OGG_HEADER_BYTES - 1]
    return len(page) >= body + sum(page[_OGG_HEADER_BYTES:body])
