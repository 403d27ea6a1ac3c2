"""Transcribe a recording of any length, a window at a time. Each begins where the last whole stretch of speech ended.

Only one window is held in memory. The method and its results are those of transformers' `generate`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from modelport.generation.generator import TokenGenerator
from modelport.generation.options import GenerationOptions
from modelport.tasks.mel import Windows
from modelport.tasks.sounds import SoundReader


@dataclass(frozen=True)
class Spoken:
    """A stretch of speech, from `start` to `end` seconds."""

    start: float
    end: float
    tokens: list[int]
    language: str | None


def hear_whole(
    windows: Windows, reader: SoundReader, generator: TokenGenerator, options: GenerationOptions
) -> Iterator[Spoken]:
    speech = generator.habits.speech
    assert speech is not None
    zero, frame_seconds = speech.untimed + 1, reader.steps.hop / reader.steps.rate
    options = options.model_copy(update={"return_timestamps": True, "num_return_sequences": 1})
    names, seek = {token: name for name, token in reversed(speech.languages.items())}, 0
    while window := windows.at(seek):
        features, frames = window
        begun = generator.begin({reader.feeds: features[None]}, options, is_answer=True)
        row = begun.finish()[0].tolist()
        language = names.get(row[1])
        options = options.model_copy(update={"language": language})  # It is detected once.
        written = list(itertools.takewhile(lambda token: token not in generator.rules.stop, row[begun.course.start :]))
        stretches, taken = _split(written, zero, round(frames * frame_seconds / speech.tick))
        for start, end, tokens in stretches:
            times = (round(seek * frame_seconds + ticks * speech.tick, 2) for ticks in (start, end))
            yield Spoken(next(times), next(times), [token for token in tokens if token < zero], language)
        seek += round(taken * speech.tick / frame_seconds) if taken else frames


def _split(tokens: list[int], zero: int, ticks: int) -> tuple[list[tuple[int, int, list[int]]], int | None]:
    """A window's stretches, with their times in ticks. If its last is unfinished, the tick from which to go on."""
    is_time = [token >= zero for token in tokens]
    ends = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not ends:
        last = next((token - zero for token in reversed(tokens) if token >= zero), 0)
        return [(0, last or ticks, tokens)], None
    is_finished = is_time[-2:] == [False, True]
    parts = [tokens[start:end] for start, end in itertools.pairwise([0, *ends, *[len(tokens)] * is_finished])]
    return [(part[0] - zero, part[-1] - zero, part) for part in parts], None if is_finished else parts[-1][-1] - zero
