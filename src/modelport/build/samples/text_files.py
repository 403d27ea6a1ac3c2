"""A text file's characters, however it was saved."""

from __future__ import annotations

import re
from pathlib import Path

from modelport.runtime.core.errors import InputError
from modelport.runtime.media.decoding import damaged, decoding

MAX_TEXT_BYTES = 256 << 20

_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
# Terminal colours, and the byte that ends a DOS file, would make a short text count as binary.
_ESCAPES_AS_SPACES = bytes.maketrans(b"\x1a\x1b", b"  ")
# Almost any bytes are valid Windows-1252, so a detector also offers it for damaged UTF-8 and for other code pages.
# These show that it would be garbled: UTF-8 sequences, whole or cut off; whole words of high bytes (Cyrillic, Greek,
# CJK); and capitals or symbols inside a word (Mac Roman, DOS, Central European).
_GARBLED = re.compile(
    rb"[\xc2-\xc5][\x80-\xbf]|\xe2[\x80-\xbf]{2}|\A\xef\xbb\xbf|(?:[\xc2\xc3]|\xe2[\x80-\xbf]?)\Z|[\x80-\xff]{4}"
    rb"|[a-z][\x8a\x8c\x8e\x9f\xc0-\xd6\xd8-\xde]|[A-Za-z][\x82-\x84\x86-\x89\xa2-\xa5\xb3\xb9][a-z]"
)


def read_text(path: Path) -> str:
    """The text with "\\n" line ends and no byte-order marks."""
    with decoding(path, "text"):
        check_text_size(path, path.stat().st_size)
        text = _decode(path.read_bytes(), path).removesuffix("\x1a")
    if binary := re.search("[\x00-\x06]", text):
        line = text.count("\n", 0, binary.start()) + 1
        raise damaged(path, "text", f"line {line} holds the control byte {ord(binary[0]):#04x}")
    # Files that were joined end to end have a mark at each seam.
    return re.sub("(?<!\r)\r++\n", "\n", text.replace("\ufeff", "")).replace("\r", "\n")


def check_text_size(path: Path, size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_TEXT_BYTES >> 20} MiB. Keep a few thousand lines.")


def _decode(raw: bytes, path: Path) -> str:
    import chardet

    encoding = chardet.detect(
        raw.translate(_ESCAPES_AS_SPACES),
        max_bytes=MAX_TEXT_BYTES,
        include_encodings=_ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
    )["encoding"]
    if encoding is None:
        raise _unreadable(str(path))
    if encoding == "cp1252" and (garbled := _GARBLED.search(raw)):
        raise _unreadable(_place(path, raw, garbled.start()))
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise _unreadable(_place(path, raw, error.start)) from None
    # A few bytes of noise can pass for UTF-16 without a mark, but only as scattered ideographs.
    if encoding in ("utf-16-le", "utf-16-be") and not re.search(r"[\t\n\r ]|[!-~]{2}", text):
        raise _unreadable(str(path))
    return text


def _place(path: Path, raw: bytes, offset: int) -> str:
    line = raw.count(b"\n", 0, offset) + 1
    return f"{path}:{line}"


def _unreadable(place: str) -> InputError:
    return InputError(f"{place} is damaged, or is not text in UTF-8, UTF-16, UTF-32 or Windows-1252. Save it as UTF-8.")
