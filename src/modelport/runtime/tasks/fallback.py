"""Decode one window of a recording, and again at higher temperatures while the text repeats itself or is unlikely."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.scores import log_softmax


@dataclass(frozen=True)
class Fallback:
    """The thresholds have transformers' meaning, and None is no check. Without `temperatures`, it tries once."""

    temperatures: tuple[float, ...] = ()
    compression_ratio_threshold: float | None = None
    logprob_threshold: float | None = None
    no_speech_threshold: float | None = None


@dataclass(frozen=True)
class Attempt:
    """A finished generation of one row. `avg_logprob` is over its new tokens, the stop token too."""

    generation: Generation
    temperature: float
    avg_logprob: float
    compression_ratio: float


def decode_window(
    begin: Callable[[GenerationOptions], Generation],
    options: GenerationOptions,
    fallback: Fallback,
    no_speech_prob: float,
) -> tuple[Attempt, bool]:
    """The first sound attempt, or else the likeliest; and whether the window holds no speech."""
    attempts = []
    for each in [_at(options, temperature) for temperature in fallback.temperatures] or [options]:
        attempt = _attempt(begin(each))
        is_unlikely = fallback.logprob_threshold is not None and attempt.avg_logprob < fallback.logprob_threshold
        if is_unlikely and fallback.no_speech_threshold is not None and no_speech_prob > fallback.no_speech_threshold:
            return attempt, True
        if not is_unlikely and not _repeats(attempt, fallback):
            return attempt, False
        attempts.append(attempt)
    return max(attempts, key=lambda each: (not _repeats(each, fallback), each.avg_logprob)), False


def _repeats(attempt: Attempt, fallback: Fallback) -> bool:
    limit = fallback.compression_ratio_threshold
    return limit is not None and attempt.compression_ratio > limit


def _at(options: GenerationOptions, temperature: float) -> GenerationOptions:
    """Unless a seed is given it is 0, so that a recording always gives the same text."""
    sampling = {"temperature": temperature, "num_beams": 1, "seed": options.seed or 0} if temperature else {}
    return options.model_copy(update={"do_sample": temperature > 0} | sampling)


def _attempt(generation: Generation) -> Attempt:
    options, logprobs = generation.state.options, list[float]()
    generation.watch = lambda _, ruled, chosen: logprobs.append(float(log_softmax(ruled[0])[chosen[0]]))
    tokens = generation.finish()[0, generation.state.start :]
    average = generation.beams.best_score if generation.beams else sum(logprobs) / max(1, len(logprobs))
    packed = tokens.astype("<u2" if tokens.max(initial=0) < 1 << 16 else "<u4").tobytes()
    ratio = len(packed) / len(zlib.compress(packed))
    return Attempt(generation, options.temperature if options.do_sample else 0.0, average, ratio)
