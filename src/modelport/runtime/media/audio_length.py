"""A decoder takes a file that was cut off for a shorter one, without a word. These checks tell the two apart."""

import re
import struct
from pathlib import Path
from typing import Any

# What recorders that write to a pipe put in the header, since they cannot go back to it.
_UNKNOWN_LENGTH = 0x7F000000
_STATING = ("aiff", "au", "flac", "mov", "nistsphere")
_OGG_HEADER_BYTES = 27
_OGG_PAGE_BYTES = 1 << 16


def sign_of_truncation(path: Path) -> str | None:
    """For the formats whose length FFmpeg takes from what is there, and not from the header."""
    with path.open("rb") as file:
        head = file.read(24)
    if head.startswith(b"OggS"):
        return None if _last_page_is_whole(path) else "its last page is cut off"
    declared, present = 0, path.stat().st_size
    if head[:4] in (b"RIFF", b"RIFX", b"RF64"):
        declared, present = _wav_sizes(path)
    elif head.startswith(b"caff"):
        declared, present = _caf_sizes(path)
    elif head.startswith((b"ID3", b"\xff")):
        declared, present = _mp3_sizes(path)
    elif head.startswith(b"riff") and (size := int.from_bytes(head[16:], "little")) < _UNKNOWN_LENGTH:  # Wave64.
        declared = size
    return f"it has {present:,} of its {declared:,} bytes of audio" if declared > present else None


def stated_seconds(stream: Any) -> float:
    """The length that the header gives for PyAV's stream. 0 where there is none, or only an estimate."""
    container = stream.container
    format = container.format.name.partition(",")[0]
    if format == "matroska" and len(container.streams) == 1 and container.duration:
        return float(container.duration - (container.start_time or 0)) / 1e6
    return float((stream.duration or 0) * stream.time_base) if format in _STATING else 0.0


def _mp3_sizes(path: Path) -> tuple[int, int]:
    """Only a Xing or Info frame states the size, after its flags and the number of frames."""
    with path.open("rb") as file:
        tag = file.read(10)
        tag_size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
        start = file.seek(10 + tag_size if tag.startswith(b"ID3") else 0)
        stated = re.match(rb"(?s)\xff.{12,37}(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f].{4}(.{4})", file.read(64))
    declared, present = int.from_bytes(stated[1]) if stated else 0, path.stat().st_size - start
    # Some encoders count the tags too, which may have been removed since.
    return (declared, present) if present < 0.95 * declared - start else (0, 0)


def _wav_sizes(path: Path) -> tuple[int, int]:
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


def _caf_sizes(path: Path) -> tuple[int, int]:
    with path.open("rb") as file:
        file.seek(8)
        while len(header := file.read(12)) == 12 and (size := int.from_bytes(header[4:], signed=True)) >= 0:
            if header.startswith(b"data"):
                return size, path.stat().st_size - file.tell()
            file.seek(file.tell() + size)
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
