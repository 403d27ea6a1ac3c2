"""A recording's transcript, from a model that generates timestamps: its text, its segments and its words."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.options import rules_for
from modelport.runtime.generation.rules import MASK
from modelport.runtime.tasks.audio import AudioReader
from modelport.runtime.tasks.fallback import Fallback
from modelport.runtime.tasks.kinds.context import Answer, TaskContext
from modelport.runtime.tasks.kinds.generate import generate_seq2seq
from modelport.runtime.tasks.long_form import Spoken, Transcription, WindowTranscript, transcribe_windows
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.texts import as_text
from modelport.runtime.tasks.transcript_options import read_transcript_options
from modelport.runtime.tasks.vad import RATE, Timeline, speech_in
from modelport.runtime.tasks.word_times import split_words

Blocks: TypeAlias = Callable[[], Iterable[Array]]

_PREVIOUS = "<|startofprev|>"
_BEAMS_ACROSS_CUTS = 5  # On speech that was joined from pieces, greedy decoding makes over half as many errors again.


def transcribe_recordings(context: TaskContext, items: Sequence[Any], options: Mapping[str, Any]) -> list[Answer]:
    return _Transcriber(context, options).answers(items)


class _Transcriber:
    def __init__(self, context: TaskContext, given: Mapping[str, Any]) -> None:
        assert isinstance(context.reader, AudioReader) and context.generator.config.speech is not None
        self._context, self._reader, self._speech = context, context.reader, context.generator.config.speech
        self._asked, self._rest = read_transcript_options(given)
        self._options, asked = context.generator.options(self._rest, is_answer=True), self._asked
        rules_for(context.generator.rules, context.generator.config, self._options, None, True)  # Checks the language.
        self._detector = None if asked.vad_filter is False else self._reader.voice_detector
        if asked.vad_filter and self._detector is None:
            raise InputError("This bundle has no voice activity detector. Build it again, or leave vad_filter out.")
        if asked.return_timestamps == "word" and not self._speech.alignment_heads:
            raise InputError(
                "This bundle cannot time words: it is an older one, or its model's generation config has no "
                "alignment_heads. Build it again with them, or ask for timestamps=True."
            )
        thresholds = asked.compression_ratio_threshold, asked.logprob_threshold, asked.no_speech_threshold
        self._fallback, self._prompt = Fallback(asked.temperature, *thresholds), self._prompt_tokens()
        self._has_times = bool(asked.return_timestamps or asked.return_segments)

    def _prompt_tokens(self) -> tuple[int, ...]:
        """As in Whisper, a prompt has at most half of the context, and loses its start."""
        config, texts, asked = self._context.generator.config, self._context.texts, self._asked
        if asked.prompt_ids:
            first, *tokens = asked.prompt_ids
            if max(asked.prompt_ids) >= (config.vocabulary or np.inf):
                raise InputError("prompt_ids has a token outside the vocabulary. Give the text as prompt.")
        elif asked.prompt and asked.prompt.strip():
            first = texts.whole_tokenizer.token_to_id(_PREVIOUS)
            tokens = texts.whole_ids(f" {as_text(asked.prompt.strip())}", adds_special=False)
            if first is None:
                raise InputError(f"This model's tokenizer has no {_PREVIOUS}, so it takes no prompt. Leave it out.")
            if max(tokens) >= min(self._context.generator.rules.stop):
                raise InputError("The prompt spells one of the model's special tokens, such as <|en|>. Remove it.")
        else:
            return ()
        return first, *tokens[-((config.context or 448) // 2 - 1) :]

    def answers(self, items: Sequence[Any]) -> list[Answer]:
        """Clips of which only the plain text is wanted share batches."""
        is_plain = self._fallback == Fallback() or self._options.num_return_sequences > 1 or bool(self._options.stops)
        is_plain = is_plain and not (self._has_times or self._prompt or self._asked.return_language)
        clips = [self._reader.clip(self._reader.blocks(item)) if is_plain else None for item in items]
        short = iter(generate_seq2seq(self._context, [clip for clip in clips if clip is not None], self._rest, "text"))
        return [self._answer(item) if clip is None else next(short) for item, clip in zip(items, clips, strict=True)]

    def _answer(self, item: Any) -> Answer:
        if self._detector is None:
            segments, seconds = self._segments(functools.partial(self._reader.blocks, item), None)
            return Answer(self._as_pipeline_gives(segments), seconds=seconds)
        with speech_in(self._reader.blocks(item), self._detector) as speech:
            timeline = speech.timeline
            is_whole = timeline.spans == [(0, timeline.length)]
            segments = self._segments(speech.blocks, None if is_whole else timeline)[0] if timeline.spans else []
        return Answer(self._as_pipeline_gives(segments), seconds=round(timeline.length / RATE, 2))

    def _segments(self, blocks: Blocks, timeline: Timeline | None) -> tuple[list[dict[str, Any]], float]:
        """The segments, and the seconds of audio in the blocks."""
        reader, windows = self._reader, self._reader.windows(blocks)

        def window_at(frame: int) -> tuple[Tensors, int] | None:
            if (window := windows.at(frame)) is None:
                return None
            features, frames = window
            row = Row({reader.feeds: features, MASK: np.arange(features.shape[-1]) < frames})
            return self._context.batches.stacked([row]), frames

        # Only its words' times tell where to split a segment that spans a cut.
        may_span_cuts = self._has_times and timeline and len(timeline.spans) > 1 and self._speech.alignment_heads
        times_tokens = self._asked.return_timestamps == "word" or bool(may_span_cuts)
        how = Transcription(self._fallback, self._prompt, times_tokens, self._has_times or not windows.is_clip)
        options = self._options
        if timeline and self._rest.get("num_beams") is None and not options.do_sample:
            options = options.model_copy(update={"num_beams": max(options.num_beams, _BEAMS_ACROSS_CUTS)})
        frame_seconds = reader.preprocessing.hop / reader.preprocessing.rate
        segments = [
            part
            for window in transcribe_windows(window_at, frame_seconds, self._context.generator, options, how)
            for spoken in window.segments
            for part in self._parts(window, spoken, timeline)
            if part["text"]
        ]
        return segments, windows.frames_read * reader.preprocessing.hop / reader.preprocessing.rate

    def _parts(self, window: WindowTranscript, spoken: Spoken, timeline: Timeline | None) -> Iterator[dict[str, Any]]:
        """The segment with its times in the recording, split wherever something was cut out between its words."""
        tokenizer = self._context.texts.tokenizer
        # Each language has its code, and then its name.
        code, name, *_ = *(key for key, token in self._speech.languages.items() if token == window.language), None, None
        about = {
            "seek": window.seek,
            "language": name or code,
            "temperature": window.attempt.temperature,
            "avg_logprob": window.attempt.avg_logprob,
            "compression_ratio": window.attempt.compression_ratio,
            "no_speech_prob": window.no_speech_prob,
        }
        words = split_words(spoken.tokens, tokenizer, code) if spoken.times else []
        times = [(spoken.times[word.first][0], spoken.times[word.last][1]) for word in words]
        bounded = (np.clip(pair, spoken.start, spoken.end) for pair in times)
        numbers = [timeline.span_of(*pair) if timeline else 0 for pair in bounded]

        def restored(time: float, number: int) -> float:
            return timeline.restored(time, number) if timeline else time

        if not words:
            middle = (spoken.start + spoken.end) / 2
            first = timeline.span_of(spoken.start, min(middle, spoken.start + 1)) if timeline else 0
            last = timeline.span_of(max(middle, spoken.end - 1), spoken.end) if timeline else 0
            place = {"start": restored(spoken.start, first), "end": restored(spoken.end, last)}
            yield place | {"text": tokenizer.decode(spoken.tokens), "tokens": spoken.tokens, "words": []} | about
        for number, group in itertools.groupby(range(len(words)), numbers.__getitem__):
            own = list(group)
            tokens = spoken.tokens[words[own[0]].first : words[own[-1]].last + 1]
            timed = [
                {"text": words[each].text, "timestamp": _word_times(times[each], number, timeline)} for each in own
            ]
            place = {"start": restored(spoken.start, number), "end": restored(spoken.end, number)}
            yield place | {"text": tokenizer.decode(tokens), "tokens": tokens, "words": timed} | about

    def _as_pipeline_gives(self, segments: list[dict[str, Any]]) -> dict[str, Any]:
        asked = self._asked
        answer: dict[str, Any] = {"text": "".join(each["text"] for each in segments)}
        if asked.return_timestamps == "word":
            chunks = [(word, each) for each in segments for word in each["words"]]
        elif asked.return_timestamps:
            chunks = [({"timestamp": (each["start"], each["end"]), "text": each["text"]}, each) for each in segments]
        else:
            chunks = [(dict(answer), each) for each in segments[:1]]
        if asked.return_timestamps or asked.return_language:
            languages = ({"language": each["language"]} if asked.return_language else {} for _, each in chunks)
            answer["chunks"] = [chunk | language for (chunk, _), language in zip(chunks, languages, strict=True)]
        if asked.return_segments:
            answer["segments"] = [{key: value for key, value in each.items() if key != "words"} for each in segments]
        return answer


def _word_times(times: tuple[float, float], span: int, timeline: Timeline | None) -> tuple[float, float]:
    return timeline.trimmed(*(timeline.restored(time, span) for time in times)) if timeline else times
