"""A text file's characters, however it was saved."""

import re
from pathlib import Path

from modelport.runtime.core.errors import InputError
from modelport.runtime.media.decoding import damaged, decoding

MAX_TEXT_BYTES = 256 << 20

# Those that editors and spreadsheets write. Rarer ones would be mistaken for these, and plain ASCII for UTF-7.
_ENCODINGS = (
    "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp1253 cp1254 cp1255 cp1256 cp1257 cp1258 "
    "cp874 cp932 cp949 gb18030 big5hkscs euc_jis_2004 koi8-r koi8-u iso8859-2 mac-roman cp850"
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


def detect_encoding(raw: bytes) -> str:
    import chardet

    found = chardet.detect(raw, max_bytes=MAX_TEXT_BYTES, include_encodings=_ENCODINGS.split(), compat_names=False)
    return found["encoding"] or "utf-8"


def _decode(raw: bytes, path: Path) -> str:
    try:
        return raw.decode(detect_encoding(raw))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is damaged at byte {error.start:,}, or is not text. Save it as UTF-8.") from None
