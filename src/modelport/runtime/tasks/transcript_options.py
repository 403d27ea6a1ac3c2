"""The options of a transcript, beside those of generation."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from modelport.runtime.core.errors import InputError

_Temperature: TypeAlias = Annotated[float, Field(ge=0)]

# What the voice filter brings with it, unless these are given. Without it, there is no fallback, as in transformers.
_WITH_FILTER = {
    "temperature": (0.0, 0.2, 0.4, 0.6, 0.8, 1.0),
    "compression_ratio_threshold": 2.4,
    "logprob_threshold": -1.0,
    "no_speech_threshold": 0.6,
}
_SAMPLING = {"do_sample", "top_k", "top_p", "min_p"}


class TranscriptOptions(BaseModel):
    """`temperature` is here only if it is several, to fall back on. `vad_filter` is None unless it was given."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    return_timestamps: bool | Literal["word"] | None = None
    return_language: bool | None = None
    return_segments: bool | None = None
    vad_filter: bool | None = None
    prompt: str | None = None
    prompt_ids: tuple[Annotated[int, Field(ge=0)], ...] | None = None
    temperature: Annotated[tuple[_Temperature, ...], Field(max_length=16)] = ()
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None


def read_transcript_options(given: Mapping[str, Any]) -> tuple[TranscriptOptions, dict[str, Any]]:
    """A transcript's own options, and the rest, which are generation's."""
    own = {name: _plain(value) for name, value in given.items() if name in TranscriptOptions.model_fields}
    rest = {name: value for name, value in given.items() if name not in own}
    if not isinstance(own.get("temperature", ()), list | tuple):
        rest["temperature"] = own.pop("temperature")
    samples = any(rest.get(name) is not None for name in ("temperature", *_SAMPLING))
    try:
        if TranscriptOptions(**own).vad_filter is not False:
            own = _WITH_FILTER | ({"temperature": ()} if samples else {}) | own
        return TranscriptOptions(**own), rest
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        fix = 'Give True, False or "word"' if name == "return_timestamps" else first["msg"].replace("Input", "It")
        raise InputError(f"{name} is {reprlib.repr(own[name])}. {fix}.") from None


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value
