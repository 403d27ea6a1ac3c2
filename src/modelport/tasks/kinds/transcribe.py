"""Speech to text: from a letter for each frame (CTC), or from generated tokens."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

from modelport.core.tensors import Array
from modelport.tasks.decoding import TOKENS
from modelport.tasks.kinds.generate import generate
from modelport.tasks.kinds.means import Answer, Means
from modelport.tasks.sounds import as_sound

# Attention's time grows with the square of the length, so a recording over the first of these is heard in windows.
_WHOLE_SECONDS, _WINDOW_SECONDS, _MARGIN_SECONDS = 60, 30, 5


def spell(letters: Sequence[str], numbers: Iterable[int]) -> str:
    return "".join(letters[number] for number, _ in itertools.groupby(numbers) if number < len(letters)).strip()


def transcribe(means: Means, items: Sequence[Any]) -> list[Answer]:
    record = means.record
    if record.outputs == (TOKENS,):
        return generate(means, items, key="text")
    if record.sound is None:
        rows = means.reader.read(items)
        heard = means.batches.run(rows, lambda _, outputs: outputs[record.outputs[0]].argmax(-1).tolist())
        return [Answer({"text": spell(record.labels, each)}, row.note) for row, each in zip(rows, heard, strict=True)]
    rate = record.sound.rate
    return [Answer({"text": spell(record.labels, _letters(means, as_sound(item, rate), rate))}) for item in items]


def _letters(means: Means, sound: Array, rate: int) -> list[int]:
    """Each window's margins serve only as context."""
    margin = _MARGIN_SECONDS * rate
    step = len(sound) if len(sound) <= _WHOLE_SECONDS * rate else _WINDOW_SECONDS * rate - 2 * margin
    letters: list[int] = []
    for start in range(0, len(sound), step):
        first, end = max(0, start - margin), min(len(sound), start + step + margin)
        rows = means.reader.read([sound[first:end]])
        (frames,) = means.batches.run(rows, lambda _, outputs: outputs[means.record.outputs[0]].argmax(-1))
        per_sample = len(frames) / (end - first)
        letters += frames[round((start - first) * per_sample) : round((start + step - first) * per_sample)].tolist()
    return letters
