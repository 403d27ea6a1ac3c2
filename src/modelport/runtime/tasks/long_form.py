"""Transcribe a recording of any length, a window at a time. Each begins where the last whole segment ended.

Only one window is held in memory. The method and its results are those of transformers' `generate`.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.generation.generator import Encoded, TokenGenerator
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.scores import DecodingState, log_softmax
from modelport.runtime.tasks.fallback import Attempt, Fallback, decode_window
from modelport.runtime.tasks.word_times import QueryKeeper, token_ticks


@dataclass(frozen=True)
class Transcription:
    """`prompt` is the tokens that go before each window's own. With `times_tokens`, each token gets its times."""

    fallback: Fallback = field(default_factory=Fallback)
    prompt: tuple[int, ...] = ()
    times_tokens: bool = False
    has_timestamps: bool = True


@dataclass(frozen=True)
class Spoken:
    """A segment, from `start` to `end` seconds. Its `tokens` are those of its text, with `times` if asked for."""

    start: float
    end: float
    tokens: list[int]
    times: list[tuple[float, float]]


@dataclass(frozen=True)
class WindowTranscript:
    """The transcript of the window that begins at the frame `seek`. Its `tokens` include the prompt."""

    seek: int
    tokens: list[int]
    attempt: Attempt
    no_speech_prob: float
    language: int | None
    segments: list[Spoken]

    @property
    def state(self) -> DecodingState:
        return self.attempt.generation.state


_PLAIN = Transcription()


def transcribe_windows(
    window_at: Callable[[int], tuple[Tensors, int] | None],
    frame_seconds: float,
    generator: TokenGenerator,
    options: GenerationOptions,
    how: Transcription = _PLAIN,
) -> Iterator[WindowTranscript]:
    """`window_at` gives the encoder's inputs from a frame on, and how many frames have audio; or None at the end."""
    speech = generator.config.speech
    assert speech is not None
    zero, frames_per_tick = speech.untimed + 1, round(speech.tick / frame_seconds)
    options = _with_room(options, how)
    seek, own = 0, list[int]()
    while window := window_at(seek):
        check_wanted()
        encoded, frames = generator.encode(window[0]), window[1]
        own = own or generator.begin(encoded, options, is_answer=True).tokens[0].tolist()  # It detects the language.
        first_scores = generator.stepper(encoded).advance(np.array([own[:1]]))[0, 0]
        no_speech_prob = math.exp(log_softmax(first_scores)[speech.untimed - 1])
        prompt = [*how.prompt, *own]
        begin = functools.partial(_begin, generator, encoded, prompt, how.times_tokens)
        attempt, is_silent = decode_window(begin, options, how.fallback, no_speech_prob)
        row = attempt.generation.tokens[0].tolist()
        generated = list(itertools.takewhile(lambda token: token not in generator.rules.stop, row[len(prompt) :]))
        parts, taken = ([], None) if is_silent else _split(generated, zero, round(frames / frames_per_tick))

        ticks: list[int] = []
        if generated and parts and isinstance(keeper := attempt.generation.stepper, QueryKeeper):
            queries = keeper.queries(row[len(prompt) - 1 : -1])[:, 1:]
            ticks = [0, *token_ticks(queries, encoded, speech, frames // frames_per_tick)]
            ticks.append(ticks[-1])  # The last token was never read.
        segments = _segments(parts, ticks, zero, seek * frame_seconds, speech.tick)
        language = next((token for token in own if token in speech.languages.values()), None)
        yield WindowTranscript(seek, row, attempt, no_speech_prob, language, segments)
        seek += taken * frames_per_tick if taken else frames


def _with_room(options: GenerationOptions, how: Transcription) -> GenerationOptions:
    """The prompt does not count against the limits on length."""
    limits = {name: getattr(options, name) for name in ("max_new_tokens", "min_new_tokens", "max_length")}
    raised = {name: limit + len(how.prompt) for name, limit in limits.items() if limit}
    return options.model_copy(update={"return_timestamps": how.has_timestamps, "num_return_sequences": 1} | raised)


def _begin(
    generator: TokenGenerator, encoded: Encoded, prompt: Sequence[int], keeps_queries: bool, options: GenerationOptions
) -> Generation:
    generation = generator.begin(encoded, options, is_answer=True, decoder_prompt=prompt)
    if keeps_queries:
        generation.stepper = QueryKeeper(generator, encoded, generation)
    return generation


def _segments(
    parts: Sequence[tuple[int, int, list[int]]], ticks: Sequence[int], zero: int, offset: float, tick: float
) -> list[Spoken]:
    """`ticks` has the start of each token, and then the end of the last."""

    def seconds(count: int) -> float:
        return round(offset + count * tick, 2)

    segments, place = [], 0
    for first, last, tokens in parts:
        places = [number for number, token in enumerate(tokens, place) if token < zero]
        times = [(seconds(ticks[number]), seconds(ticks[number + 1])) for number in places] if ticks else []
        segments.append(Spoken(seconds(first), seconds(last), [token for token in tokens if token < zero], times))
        place += len(tokens)
    return segments


def _split(tokens: list[int], zero: int, ticks: int) -> tuple[list[tuple[int, int, list[int]]], int | None]:
    """A window's segments, with their times in ticks. If its last is unfinished, the tick from which to go on."""
    is_time = [token >= zero for token in tokens]
    ends = [place for place in range(1, len(tokens)) if is_time[place - 1] and is_time[place]]
    if not ends:
        last = next((token - zero for token in reversed(tokens) if token >= zero), 0)
        return [(0, last or ticks, tokens)], None
    is_finished = is_time[-2:] == [False, True]
    parts = [tokens[start:end] for start, end in itertools.pairwise([0, *ends, *[len(tokens)] * is_finished])]
    return [(part[0] - zero, part[-1] - zero, part) for part in parts], None if is_finished else parts[-1][-1] - zero
