"""A transcript's timed chunks as SRT or WebVTT."""

import html
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

# SRT has no escapes. Players take these for the start of a tag or of a time line, but not with a word joiner in them.
_SRT_MARKUP = re.compile(r"<(?=[/\w])|\{(?=\\|\w:)|--(?=>)")


def subtitles(chunks: Iterable[Mapping[str, Any]], format: str) -> str:
    return "".join(_cues(chunks, format))


def _cues(chunks: Iterable[Mapping[str, Any]], format: str) -> Iterator[str]:
    yield "WEBVTT\n\n" if format == "vtt" else ""
    for number, chunk in enumerate((each for each in chunks if each["text"].strip()), 1):
        start, end = (_clock(seconds, "," if format == "srt" else ".") for seconds in chunk["timestamp"])
        text = " ".join(chunk["text"].split())
        if format == "srt":
            plain = _SRT_MARKUP.sub("\\g<0>\u2060", text)
            yield f"{number}\n{start} --> {end}\n{plain}\n\n"
        else:
            yield f"{start} --> {end}\n{html.escape(text, quote=False)}\n\n"


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
