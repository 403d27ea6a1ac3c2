"""Speech to text: from a letter for each frame (CTC), or from generated tokens."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.rules import TOKENS
from modelport.runtime.tasks.audio import AudioReader, as_audio
from modelport.runtime.tasks.kinds.context import Answer, TaskContext
from modelport.runtime.tasks.kinds.generate import generate_seq2seq
from modelport.runtime.tasks.kinds.recordings import transcribe_recordings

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
    options = {**more, **given}
    options["return_timestamps"] = options.pop("timestamps", options.get("return_timestamps"))
    if tells_times(context):
        return transcribe_recordings(context, items, options)
    if options["return_timestamps"]:
        raise InputError("This bundle's processor is one that modelport cannot take timestamps from. Leave them out.")
    options.pop("return_language", None)
    return generate_seq2seq(context, items, options, "text")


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
