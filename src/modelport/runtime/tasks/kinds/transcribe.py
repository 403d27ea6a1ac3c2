"""Speech to text: from a letter for each frame (CTC), or from generated tokens."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.rules import MASK, TOKENS
from modelport.runtime.tasks.audio import AudioReader, as_audio
from modelport.runtime.tasks.kinds.context import Answer, TaskContext
from modelport.runtime.tasks.kinds.generate import generate_seq2seq
from modelport.runtime.tasks.long_form import transcribe_windows
from modelport.runtime.tasks.rows import Row

# Attention's time grows with the square of the length, so a recording over the first of these is read in windows.
_WHOLE_SECONDS, _WINDOW_SECONDS, _MARGIN_SECONDS = 60, 30, 5


def spell(letters: Sequence[str], numbers: Iterable[int]) -> str:
    return "".join(letters[number] for number, _ in itertools.groupby(numbers) if number < len(letters)).strip()


def transcribe(context: TaskContext, items: Sequence[Any], **options: Any) -> list[Answer]:
    record = context.record
    if record.outputs == (TOKENS,):
        return _generated(context, items, options)
    if options:
        raise InputError(f'The task "{record.name}" has no option "{min(options)}". It takes none.')
    if record.sound is None:
        rows = context.reader.read(items)
        letters = context.batches.run(rows, lambda _, outputs: outputs[record.outputs[0]].argmax(-1).tolist())
        return [Answer({"text": spell(record.labels, each)}, row.note) for row, each in zip(rows, letters, strict=True)]
    rate = record.sound.rate
    return [Answer({"text": spell(record.labels, _letters(context, as_audio(item, rate), rate))}) for item in items]


def tells_times(context: TaskContext) -> bool:
    """Whether the model generates timestamps, and so can transcribe a recording of any length."""
    has_windows = isinstance(context.reader, AudioReader) and context.reader.has_windows
    return has_windows and context.record.outputs == (TOKENS,) and context.generator.config.speech is not None


def _generated(context: TaskContext, items: Sequence[Any], given: dict[str, Any]) -> list[Answer]:
    """Transformers' pipeline takes some options in a dict of their own."""
    if not isinstance(more := given.pop("generate_kwargs", {}), Mapping):
        raise InputError("generate_kwargs must be a dict of options.")
    options, reader = {**more, **given}, context.reader
    options["return_timestamps"] = options.pop("timestamps", options.get("return_timestamps"))
    has_language = options.pop("return_language", False)
    settled = context.generator.options(options, is_answer=True)
    if not tells_times(context) or not isinstance(reader, AudioReader):
        if settled.return_timestamps:
            raise InputError(
                "This bundle's processor is one that modelport cannot take timestamps from. Leave them out."
            )
        return generate_seq2seq(context, items, options, "text")
    clips = [None if settled.return_timestamps else reader.clip(item) for item in items]
    short = iter(generate_seq2seq(context, [clip for clip in clips if clip is not None], options, "text"))
    return [
        _whole(context, reader, item, settled, has_language) if clip is None else next(short)
        for item, clip in zip(items, clips, strict=True)
    ]


def _whole(
    context: TaskContext, reader: AudioReader, item: Any, options: GenerationOptions, has_language: bool
) -> Answer:
    windows, chunks = reader.windows(item), []

    def window_at(frame: int) -> tuple[Tensors, int] | None:
        if (window := windows.at(frame)) is None:
            return None
        features, frames = window
        row = Row({reader.feeds: features, MASK: np.arange(features.shape[-1]) < frames})
        return context.batches.stacked([row]), frames

    frame_seconds = reader.preprocessing.hop / reader.preprocessing.rate
    transcripts = transcribe_windows(window_at, frame_seconds, context.generator, options)
    for each in (segment for window in transcripts for segment in window.segments):
        if text := context.texts.tokenizer.decode(each.tokens):
            chunks.append(
                {"timestamp": (each.start, each.end), "text": text}
                | ({"language": each.language} if has_language else {})
            )
    whole = {"text": "".join(str(chunk["text"]) for chunk in chunks)}
    seconds = windows.frames_read * reader.preprocessing.hop / reader.preprocessing.rate
    return Answer(whole | ({"chunks": chunks} if options.return_timestamps else {}), seconds=seconds)


def _letters(context: TaskContext, audio: Array, rate: int) -> list[int]:
    """The CTC class of each frame. Each window's margins serve only as context."""
    margin = _MARGIN_SECONDS * rate
    step = len(audio) if len(audio) <= _WHOLE_SECONDS * rate else _WINDOW_SECONDS * rate - 2 * margin
    letters: list[int] = []
    for start in range(0, len(audio), step):
        first, end = max(0, start - margin), min(len(audio), start + step + margin)
        rows = context.reader.read([audio[first:end]])
        (frames,) = context.batches.run(rows, lambda _, outputs: outputs[context.record.outputs[0]].argmax(-1))
        per_sample = len(frames) / (end - first)
        letters += frames[round((start - first) * per_sample) : round((start + step - first) * per_sample)].tolist()
    return letters
