"""A text file's characters, however it was saved."""

from __future__ import annotations

import codecs
import re
from pathlib import Path

from modelport.core.errors import InputError
from modelport.samples.files import damaged, decoding

MAX_TEXT_BYTES = 256 << 20

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # Before UTF-16, whose mark begins this one.
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
# Signs that 8-bit text is not Windows-1252: UTF-8 sequences, whole words of high bytes (Cyrillic, Greek, CJK),
# unassigned bytes, and capitals or symbols inside a word (Mac Roman, DOS, Central European).
_NOT_WESTERN = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}|[\x80-\xff]{4}|[\x81\x8d\x8f\x90\x9d]"
    rb"|[a-z][\x8a\x8c\x8e\x9f\xc0-\xd6\xd8-\xde]|[A-Za-z][\x82-\x84\x86-\x89\xa2-\xa5\xb3\xb9][a-z]"
)


def read_text(path: Path) -> str:
    """The text with "\\n" line ends and no byte-order marks."""
    with decoding(path, "text"):
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Keep a few thousand lines.")
        text = _decode(path.read_bytes(), path).removesuffix("\x1a")
    if binary := re.search("[\x00-\x06]", text):
        line = text.count("\n", 0, binary.start()) + 1
        raise damaged(path, "text", f"line {line} holds the control byte {ord(binary[0]):#04x}")
    # Files that were joined end to end have a mark at each seam.
    return re.sub("(?<!\r)\r++\n", "\n", text.replace("\ufeff", "")).replace("\r", "\n")


def _decode(raw: bytes, path: Path) -> str:
    for mark, encoding in _MARKS:
        if raw.startswith(mark):
            return raw.decode(encoding)
    even, odd = raw[0:4096:2].count(0), raw[1:4096:2].count(0)
    if abs(even - odd) > min(len(raw), 4096) / 8:
        return raw.decode("utf-16-be" if even > odd else "utf-16-le")
    try:
        return raw.decode()
    except UnicodeDecodeError as error:
        is_cut = error.reason == "unexpected end of data" and raw[error.start] in b"\xc2\xc3\xe2"
        if not is_cut and not _NOT_WESTERN.search(raw):
            return raw.decode("cp1252")
        line = raw.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{path}:{line} is not UTF-8 (byte {raw[error.start]:#x}): the file is damaged, or its encoding "
            "cannot be told. Save it as UTF-8."
        ) from None
