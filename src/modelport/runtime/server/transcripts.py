"""OpenAI's `/v1/audio/transcriptions`."""

import html
from collections.abc import Iterator
from typing import Any

from starlette.datastructures import FormData
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from modelport.runtime.core.errors import InputError
from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.server.bodies import read_form
from modelport.runtime.server.fields import refuse_cut, refuse_unread
from modelport.runtime.server.models import Models
from modelport.runtime.server.responses import reply
from modelport.runtime.tasks.predictor import TaskPredictor

_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_READ = ("file", "language", "temperature", "response_format")
# What is not offered, with the values at which each changes nothing.
_IDLE = {"prompt": ("",), "stream": ("false",), "timestamp_granularities": ("segment",), "chunking_strategy": ("auto",)}


class TranscriptRoute:
    def __init__(self, models: Models) -> None:
        self._models = models

    async def transcriptions(self, request: Request, body: bytes) -> Response:
        form = await read_form(request, body)
        try:
            task = self._models.choose(form.get("model"), "transcribe", None, "transcribe speech")
            if isinstance(upload := form.get("file", ""), str):
                raise InputError('The form has no "file". Send the recording as multipart/form-data.')
            content = await upload.read()
            format, options = _read_options(form, task.predictor)
        finally:
            await form.close()
        (answer,) = await task.answer([content], options)
        refuse_cut([answer])
        text, chunks = answer.value["text"].strip(), answer.value.get("chunks", [])
        if format == "json":
            return reply({"text": text})
        if format != "verbose_json":
            return PlainTextResponse(f"{text}\n" if format == "text" else "".join(_subtitles(chunks, format)))
        segments = [
            {"id": number, "start": each["timestamp"][0], "end": each["timestamp"][1], "text": each["text"]}
            for number, each in enumerate(chunks)
        ]
        language = next((each["language"] for each in chunks), None) or "en"
        return reply(
            {"task": "transcribe", "language": language, "duration": answer.seconds, "text": text, "segments": segments}
        )


def _read_options(form: FormData, predictor: TaskPredictor) -> tuple[str, dict[str, Any]]:
    tells_times = predictor.tells_times
    for name, value in form.multi_items():
        if name not in _READ:
            refuse_unread({name.partition("[")[0]: value}, _IDLE)
    format, formats = str(form.get("response_format", "json")), _FORMATS if tells_times else _FORMATS[:2]
    if format not in formats:
        raise InputError(f"response_format must be one of {', '.join(formats)} for this model.")
    try:
        temperature = float(str(form.get("temperature", 0)))
    except ValueError:
        raise InputError("temperature must be a number.") from None
    if predictor.record.outputs != (TOKENS,):  # It generates nothing, so there is nothing to sample.
        refuse_unread({"temperature": temperature}, {"temperature": (0,)})
        return format, {}
    if not tells_times:
        return format, {"temperature": temperature}
    options = {"language": str(form.get("language", "")) or None, "temperature": temperature}
    return format, options | dict.fromkeys(("return_timestamps", "return_language"), format in _FORMATS[2:])


def _subtitles(chunks: list[dict[str, Any]], format: str) -> Iterator[str]:
    yield "WEBVTT\n\n" if format == "vtt" else ""
    for number, chunk in enumerate(chunks, 1):
        start, end = (_clock(seconds, "," if format == "srt" else ".") for seconds in chunk["timestamp"])
        text = " ".join(chunk["text"].split())
        if format == "srt":
            yield f"{number}\n{start} --> {end}\n{text}\n\n"
        else:
            yield f"{start} --> {end}\n{html.escape(text, quote=False)}\n\n"


def _clock(seconds: float, point: str) -> str:
    minutes, milliseconds = divmod(round(1000 * seconds), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{point}{milliseconds % 1000:03}"
