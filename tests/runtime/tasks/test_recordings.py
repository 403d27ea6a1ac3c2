"""The parts of a transcript that need no model."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest

from modelport import InputError
from modelport.runtime.generation.options import GenerationOptions, rules_for
from modelport.runtime.generation.rules import Decoding, GenerationConfig, Speech
from modelport.runtime.tasks import fallback
from modelport.runtime.tasks.subtitles import subtitles
from modelport.runtime.tasks.transcript_options import read_transcript_options
from modelport.runtime.tasks.vad import RATE, Timeline, find_spans
from modelport.runtime.tasks.word_times import _median_filtered, _warped, split_words


def spans_of(*stretches):
    """From the seconds that each probability lasts."""
    probabilities = np.concatenate([np.full(round(seconds * RATE / 512), each) for seconds, each in stretches])
    return np.round(np.array(find_spans(probabilities, 512 * len(probabilities))) / RATE, 1).tolist()


def test_speech_keeps_a_margin_and_its_short_pauses():
    assert spans_of((0.5, 0), (2, 0.9), (0.8, 0), (2, 0.9), (0.5, 0)) == [[0, 5.8]]
    assert spans_of((8, 0), (2, 0.9), (4, 0), (2, 0.6), (2, 0.4), (8, 0)) == [[7.7, 10.3], [13.7, 18.3]]
    assert spans_of((8, 0), (4, 0.45), (4, 0), (0.2, 0.8), (4, 0)) == []
    assert spans_of((8, 0), (0.2, 0.95), (0.5, 0), (0.2, 0.8), (4, 0)) == [[7.7, 8.5]]


def test_a_word_that_takes_in_a_cut_belongs_to_the_side_with_more_of_its_speech():
    timeline = Timeline([(10 * RATE, 13 * RATE), (40 * RATE, 45 * RATE)], 60 * RATE)
    assert (timeline.span_of(2.3, 3.35), timeline.span_of(2.65, 3.6), timeline.span_of(9, 9)) == (0, 1, 1)
    assert [timeline.restored(time, 1) for time in (2.65, 3.6, 9)] == [40, 40.6, 45]


def test_a_word_loses_the_pause_that_it_takes_in():
    timeline = Timeline([(0, 9 * RATE)], 9 * RATE, [(RATE, 3 * RATE), (4 * RATE, 6 * RATE)])
    found = [timeline.trimmed(*times) for times in [(2.5, 4.1), (2.9, 4.4), (1.5, 2), (3.2, 3.5)]]
    assert found == [(2.5, 3.1), (3.9, 4.4), (1.5, 2), (3.2, 3.5)]


@pytest.mark.parametrize("seed", range(8))
def test_the_filter_and_the_warping_are_transformers_own(seed):
    import torch
    from transformers.models.whisper import generation_whisper

    chance = np.random.default_rng(seed)
    matrix, width = chance.normal(size=chance.integers(1, 40, 2)), 1 + 2 * (seed % 5)
    wanted = generation_whisper._median_filter(torch.from_numpy(matrix)[None, None], width)[0, 0]
    assert np.array_equal(_median_filtered(matrix, width), wanted)
    rows, columns = generation_whisper._dynamic_time_warping(matrix)
    assert _warped(matrix) == columns[np.diff(rows, prepend=-1) > 0].tolist()


@pytest.mark.parametrize(("code", "language"), [("en", "english"), ("ja", "japanese")])
def test_words_are_split_as_transformers_splits_them(code, language):
    from transformers.models.whisper.tokenization_whisper import _combine_tokens_into_words

    pieces = [
        *(each.encode() for each in (" a", "b", " (", ")", ",", ' "', "-", " ", "。", "'s", " ¿", "?", "$")),
        b"\xe9\x9b",
        b"\xa8",
    ]
    tokenizer = SimpleNamespace(eos_token_id=99)
    tokenizer.decode = lambda ids, **_: b"".join(pieces[each] for each in ids).decode(errors="replace")
    for seed in range(300):
        tokens = list(itertools.chain(*random.Random(seed).choices([*zip(range(13)), (13, 14)], k=8)))
        texts, _, places = _combine_tokens_into_words(tokenizer, tokens, language)
        wanted = [(text, own[0], own[-1]) for text, own in zip(texts, places, strict=True)]
        assert [(word.text, word.first, word.last) for word in split_words(tokens, tokenizer, code)] == wanted


@pytest.mark.parametrize(
    ("tried", "no_speech", "wanted"),
    [
        ([(-0.3, 1), (-0.1, 1), (-0.1, 1)], 0.9, (0, False)),
        ([(-0.1, 9), (-1.5, 1), (-0.8, 1)], 0.1, (1, False)),
        ([(-0.1, 9), (-1.5, 1), (-2.0, 1)], 0.1, (0.5, False)),
        ([(-1.5, 1), (-0.1, 1), (-0.1, 1)], 0.9, (0, True)),
    ],
)
def test_the_first_sound_attempt_is_kept_or_else_the_likeliest(monkeypatch, tried, no_speech, wanted):
    def attempt(options):
        temperature = options.temperature * options.do_sample
        assert options.num_beams == (1 if temperature else 3)
        return fallback.Attempt(None, temperature, *tried[round(2 * temperature)])

    monkeypatch.setattr(fallback, "_attempt", attempt)
    settings = fallback.Fallback((0, 0.5, 1), 2.4, -1, 0.6)
    kept, is_silent = fallback.decode_window(
        lambda options: options, GenerationOptions(num_beams=3), settings, no_speech
    )
    assert (kept.temperature, is_silent) == wanted


def test_the_fallback_is_on_unless_the_filter_is_off_or_one_temperature_is_given():
    assert len(read_transcript_options({})[0].temperature) == 6
    assert read_transcript_options({"temperature": 0.3})[0].temperature == ()
    assert read_transcript_options({"vad_filter": False})[0].logprob_threshold is None
    with pytest.raises(InputError, match='Give True, False or "word"'):
        read_transcript_options({"return_timestamps": "char"})


def test_a_model_that_knows_only_english_takes_that_as_its_language():
    rules, config = Decoding([[7], [9]], [5], 5, 20), GenerationConfig(speech=Speech({}, {}, 9, 0.02))
    assert rules_for(rules, config, GenerationOptions(language="en", task="transcribe"), None, True).prompt == [
        [7],
        [9],
    ]
    with pytest.raises(InputError, match="only transcribes English"):
        rules_for(rules, config, GenerationOptions(language="de"), None, True)


def test_subtitles_keep_text_from_becoming_markup():
    chunks = [
        {"timestamp": (0, 1), "text": " "},
        {"timestamp": (59.9996, 3661.5), "text": " <b> a -->\n\n{\\an8} 1 < 2"},
    ]
    srt = subtitles(chunks, "srt")
    assert srt.replace("\u2060", "") == "1\n00:01:00,000 --> 01:01:01,500\n<b> a --> {\\an8} 1 < 2\n\n"
    assert srt.count("-->") == 1 and "<b" not in srt and "{\\" not in srt
    assert (
        subtitles(chunks, "vtt") == "WEBVTT\n\n00:01:00.000 --> 01:01:01.500\n&lt;b&gt; a --&gt; {\\an8} 1 &lt; 2\n\n"
    )
