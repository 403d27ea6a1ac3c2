"""OpenAI's `/v1/audio/transcriptions`."""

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
from modelport.runtime.tasks.kinds.context import Answer
from modelport.runtime.tasks.predictor import TaskPredictor
from modelport.runtime.tasks.subtitles import subtitles

_FORMATS = ("json", "text", "verbose_json", "srt", "vtt")
_READ = ("file", "language", "temperature", "response_format")
_READ_WITH_TIMES = ("prompt", "timestamp_granularities", "vad_filter")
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
        text = answer.value["text"].strip()
        if format == "json":
            return reply({"text": text})
        if format == "verbose_json":
            return reply(_verbose(answer))
        return PlainTextResponse(f"{text}\n" if format == "text" else subtitles(answer.value["chunks"], format))


def _verbose(answer: Answer) -> dict[str, Any]:
    """A model that knows only English names no language."""
    segments = answer.value["segments"]
    whole = {
        "task": "transcribe",
        "language": next((each["language"] for each in segments), None) or "english",
        "duration": answer.seconds,
        "text": answer.value["text"].strip(),
        "segments": [
            {"id": n} | {key: each[key] for key in each if key != "language"} for n, each in enumerate(segments)
        ],
    }
    if "chunks" in answer.value:
        words = ((each["text"].strip(), *each["timestamp"]) for each in answer.value["chunks"])
        whole["words"] = [{"word": word, "start": start, "end": end} for word, start, end in words]
    return whole


def _read_options(form: FormData, predictor: TaskPredictor) -> tuple[str, dict[str, Any]]:
    tells_times = predictor.tells_times
    for name, value in form.multi_items():
        if (field := name.partition("[")[0]) not in (*_READ, *(_READ_WITH_TIMES if tells_times else ())):
            refuse_unread({field: value}, _IDLE)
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
    options: dict[str, Any] = {name: str(form.get(name, "")) or None for name in ("language", "prompt", "vad_filter")}
    options["temperature"] = temperature or None  # By OpenAI's 0, the temperature rises as it has to.
    options["return_timestamps"] = "word" if _wants_words(form, format) else format in ("srt", "vtt")
    return format, options | {"return_segments": format == "verbose_json"}


def _wants_words(form: FormData, format: str) -> bool:
    levels = {str(value) for name, value in form.multi_items() if name.startswith("timestamp_granularities")}
    if not levels <= {"word", "segment"}:
        raise InputError('timestamp_granularities must be "word" or "segment".')
    if "word" in levels and format != "verbose_json":
        raise InputError('Times for words need the response_format "verbose_json".')
    return "word" in levels
