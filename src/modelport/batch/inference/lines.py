"""The lines of a text file of any size, in whatever encoding it was saved."""

import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from modelport.build.samples.text_files import detect_encoding
from modelport.runtime.media.decoding import damaged, decoding

_HEAD_BYTES = 1 << 16
_SNIFFED_LINES = 500
BROKEN_CHARACTER = re.compile("[\ud800-\udfff]")


class TextLines:
    """Lines keep their ends. A byte that does not decode becomes a lone surrogate, and so spoils only its own row."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with decoding(path, "text"):
            self._encoding = _encoding_of(path)
        if "\0\0" in "".join(self.head(3)):  # A lone one may end a text from a fixed-width export.
            raise damaged(path, "text", "it holds the control byte 0x00")

    def __iter__(self) -> Iterator[str]:
        with (
            decoding(self.path, "text"),
            self.path.open(encoding=self._encoding, errors="surrogateescape", newline="") as file,
        ):
            for line in file:
                if line != "\x1a":  # DOS's mark for the end of a file.
                    yield line.removeprefix("\ufeff")  # Files that were joined end to end have a mark at each seam.

    def head(self, count: int) -> list[str]:
        return [line.rstrip("\r\n") for line in itertools.islice(self, count)]


def _encoding_of(path: Path) -> str:
    """Only lines beyond ASCII tell, and the first of them may come late in a long file."""
    with path.open("rb") as raw:
        if b"\0" in (head := raw.read(_HEAD_BYTES)) and head.count(0) > head.count(b"\n") / 2:
            return detect_encoding(head)
    with path.open(encoding="latin-1", newline="") as file:
        beyond_ascii = itertools.filterfalse(str.isascii, file)
        telling = [line.encode("latin-1") for line in itertools.islice(beyond_ascii, _SNIFFED_LINES)]
    broken = sum(BROKEN_CHARACTER.search(line.decode(errors="surrogateescape")) is not None for line in telling)
    return "utf-8" if 2 * broken <= len(telling) else detect_encoding(b"".join(telling))
