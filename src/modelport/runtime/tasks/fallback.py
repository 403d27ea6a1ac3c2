"""Decode one window of a recording, and again at higher temperatures while the text repeats itself or is unlikely."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.generator import Encoded, TokenGenerator
from modelport.runtime.generation.loop import Generation
from modelport.runtime.generation.options import GenerationOptions
from modelport.runtime.generation.scores import by_the_rules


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
    generator: TokenGenerator,
    encoded: Encoded,
    options: GenerationOptions,
    prompt: Sequence[int],
    fallback: Fallback,
    no_speech_prob: float,
) -> tuple[Attempt, bool]:
    """The first sound attempt, or else the likeliest; and whether the window holds no speech."""
    attempts = []
    for each in [_at(options, temperature) for temperature in fallback.temperatures] or [options]:
        attempt = _attempt(generator, encoded, each, prompt)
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


def _attempt(generator: TokenGenerator, encoded: Encoded, options: GenerationOptions, prompt: Sequence[int]) -> Attempt:
    generation, logprobs = generator.begin(encoded, options, is_answer=True, decoder_prompt=prompt), list[float]()
    generation.watch = lambda _, ruled, chosen: logprobs.append(logprob_of(int(chosen[0]), ruled[0]))
    tokens = generation.finish()[0, generation.state.start :]
    if options.num_beams > 1:
        logprobs = _replayed(generator, encoded, generation)
    average = float(np.mean(logprobs)) if logprobs else 0.0
    packed = tokens.astype("<u2" if (generator.config.vocabulary or 0) < 1 << 16 else "<u4").tobytes()
    ratio = len(packed) / len(zlib.compress(packed))
    return Attempt(generation, options.temperature if options.do_sample else 0.0, average, ratio)


def _replayed(generator: TokenGenerator, encoded: Encoded, generation: Generation) -> list[float]:
    """The log-probabilities of the best beam's tokens."""
    stepper, tokens, logprobs, read = generator.stepper(encoded), generation.tokens, [], 0
    for place in range(generation.state.start, tokens.shape[1]):
        check_wanted()
        scores, read = stepper.advance(tokens[:, read:place])[:, 0], place
        logprobs.append(logprob_of(tokens[0, place], by_the_rules(scores, tokens[:, :place], generation.state)[0]))
    return logprobs


def logprob_of(token: int, scores: Array) -> float:
    best = scores.max()
    return float(scores[token] - best - np.log(np.exp(scores - best).sum()))
