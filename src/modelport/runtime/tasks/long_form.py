"""Transcribe a recording of any length, a window at a time. Each begins where the last whole stretch of speech ended.

Only one window is held in memory. The method and its results are those of transformers' `generate`.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.generator import TokenGenerator
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.scores import DecodingState


@dataclass(frozen=True)
class Spoken:
    """A stretch of speech, from `start` to `end` seconds."""

    start: float
    end: float
    tokens: list[int]
    language: str | None


@dataclass(frozen=True)
class WindowTranscript:
    """The transcript of the window that begins at the frame `seek`. Its `tokens` include the prompt."""

    seek: int
    tokens: list[int]
    state: DecodingState
    segments: list[Spoken]


def transcribe_windows(
    window_at: Callable[[int], tuple[Tensors, int] | None],
    frame_seconds: float,
    generator: TokenGenerator,
    options: GenerationOptions,
) -> Iterator[WindowTranscript]:
    """`window_at` gives the encoder's inputs from a frame on, and how many frames have audio; or None at the end."""
    speech = generator.config.speech
    assert speech is not None
    zero = speech.untimed + 1
    options = options.model_copy(update={"return_timestamps": True, "num_return_sequences": 1})
    names = {token: name for name, token in reversed(speech.languages.items())}
    seek, prompt = 0, list[int]()
    while window := window_at(seek):
        inputs, frames = window
        generation = generator.begin(inputs, options, is_answer=True, decoder_prompt=prompt)
        row = generation.finish()[0].tolist()
        prompt = row[: generation.state.start]  # The language is detected once.
        generated = list(itertools.takewhile(lambda token: token not in generator.rules.stop, row[len(prompt) :]))
        stretches, taken = _split(generated, zero, round(frames * frame_seconds / speech.tick))
        segments = []
        for first, last, tokens in stretches:
            start, end = (round(seek * frame_seconds + ticks * speech.tick, 2) for ticks in (first, last))
            segments.append(Spoken(start, end, [token for token in tokens if token < zero], names.get(row[1])))
        yield WindowTranscript(seek, row, generation.state, segments)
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
