"""Whole recordings, with a tiny Whisper whose window is two seconds."""

import numpy as np
import openai
import pytest
import soundfile
from transformers.models.whisper.tokenization_whisper import _collate_word_timestamps

import modelport
from modelport.runtime.tasks.audio import AudioReader
from modelport.runtime.tasks.record import AudioPreprocessing
from modelport.runtime.tasks.subtitles import subtitles
from tests.backends.huggingface.families import END, save_whisper
from tests.driving import command
from tests.runtime.server.test_serve import serving

pytestmark = pytest.mark.slow

PLAIN = {"vad_filter": False}


def recording(seconds, seed=0):
    """Its loudness changes, so the scale of its features depends on all of it."""
    random = np.random.default_rng(seed)
    gains = 10 ** random.uniform(-5, -0.7, int(seconds * 4) + 1)
    return (random.standard_normal(int(seconds * 16000)) * gains.repeat(4000)[: int(seconds * 16000)]).astype(
        np.float32
    )


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whisper")
    model, processor = save_whisper(folder / "tiny")
    (folder / "clips").mkdir()
    for number in range(2):
        soundfile.write(folder / "clips" / f"{number}.wav", recording(1.5, number), 16000, "FLOAT")
    modelport.export(folder / "tiny", folder / "clips", folder / "out", budget=1)
    soundfile.write(folder / "long.wav", recording(19.37), 16000, "FLOAT")
    return model, processor, folder


@pytest.fixture(scope="module")
def bundle(built):
    return modelport.load(built[2] / "out")


def test_the_decoder_writes_its_cache_in_place_and_the_encoder_has_none_of_its_weights(built):
    import onnx

    files = built[2] / "out" / "onnx-fp32"
    assert (files / "decoder.cached.onnx").exists()
    assert not [each for each in onnx.load(files / "encoder.onnx").graph.initializer if 365 in each.dims]


@pytest.mark.parametrize("seconds", [2.01, 16.385, 35.0])
def test_the_windows_of_a_file_are_the_features_of_the_whole_recording(built, tmp_path, seconds):
    soundfile.write(tmp_path / "audio.wav", recording(seconds), 16000, "FLOAT")
    wanted = built[1](recording(seconds), sampling_rate=16000, truncation=False, padding="longest").input_features[0]
    reader = AudioReader(AudioPreprocessing(16000, False, 400, 160, 32000), built[2] / "out/assets", "features")
    windows = reader.windows(lambda: reader.blocks(tmp_path / "audio.wav"))
    for frame in range(0, wanted.shape[1], 173):
        got, heard = windows.at(frame)
        np.testing.assert_allclose(got[:, :heard], wanted[:, frame : frame + 200], atol=2e-4)
        assert not got[:, heard:].any()
    assert windows.at(wanted.shape[1]) is None


@pytest.mark.parametrize(
    "options",
    [{}, {"language": "german", "task": "translate"}, {"language": "en", "num_beams": 2}, {"prompt": "Ada"}],
    ids=str,
)
def test_a_long_recording_has_transformers_own_stretches(built, bundle, options):
    model, processor, folder = built
    features = processor(
        recording(19.37), sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt"
    )
    theirs = {"prompt_ids": processor.get_prompt_ids("Ada", "pt")} if "prompt" in options else options
    (segments,) = model.generate(**features, return_timestamps=True, return_segments=True, **theirs)["segments"]
    options = options | PLAIN
    wanted = [
        {"timestamp": (round(float(each["start"]), 2), round(float(each["end"]), 2)), "text": text}
        for each in segments
        if (text := processor.decode([token for token in each["tokens"].tolist() if token < END]))
    ]
    got = bundle.predict(folder / "long.wav", timestamps=True, **options)
    assert got["chunks"] == wanted and len(wanted) > 12
    assert bundle.predict([recording(1), recording(19.37)], **options)[1] == {
        "text": "".join(each["text"] for each in wanted)
    }


@pytest.mark.parametrize(
    "options", [{"language": "de"}, {"task": "translate"}, {"num_beams": 3}, {"return_timestamps": True}], ids=str
)
def test_a_clip_has_transformers_own_tokens(built, bundle, options):
    features = built[1]([recording(1.2), recording(1.9, 1)], sampling_rate=16000, return_tensors="pt").input_features
    wanted = built[0].generate(features, force_unique_generate_call=True, **options)
    assert bundle.generate(input_features=features.numpy(), **options).tolist() == wanted.tolist()


@pytest.mark.parametrize(("seconds", "beams"), [(1.7, 1), (9.3, 1), (5.1, 2)])
def test_words_have_the_times_that_transformers_gives_their_tokens(built, bundle, seconds, beams):
    model, processor, _ = built
    audio, options = recording(seconds, 3), {"num_beams": beams, "language": "de"}
    whole = {"truncation": False, "padding": "longest"} if seconds > 2 else {}
    features = processor(audio, sampling_rate=16000, return_attention_mask=True, return_tensors="pt", **whole)
    asked = dict.fromkeys(("return_timestamps", "return_token_timestamps", "return_segments"), True)
    wanted = []
    for segment in model.generate(**features, **asked, **options)["segments"][0]:
        tokens, ends = segment["tokens"].tolist(), segment["token_timestamps"].double().numpy().round(2).tolist()
        places = [place for place, token in enumerate(tokens) if token < END]
        spoken = [tokens[place] for place in places], [(ends[place - 1], ends[place]) for place in places]
        wanted += _collate_word_timestamps(processor.tokenizer, *spoken, "german", True)
    got = bundle.predict(audio, timestamps="word", return_language=True, **options | PLAIN)["chunks"]
    assert got == wanted and len(wanted) > 1


def test_a_window_is_tried_again_at_higher_temperatures_until_it_is_sound(built, bundle):
    def segments(**options):
        return bundle.predict(recording(1.9), return_segments=True, temperature=(0, 0.5, 1), **options | PLAIN)[
            "segments"
        ]

    greedy = segments()[0]
    features = built[1](recording(1.9), sampling_rate=16000, return_tensors="pt").input_features
    own = built[0].generate(
        features, return_timestamps=True, return_segments=True, output_scores=True, return_dict_in_generate=True
    )
    result = own["segments"][0][0]["result"]
    wanted = built[0]._retrieve_avg_logprobs(result["scores"], result["sequences"][3:], 0)
    assert (greedy["temperature"], greedy["avg_logprob"]) == (0, pytest.approx(float(wanted), abs=1e-3))
    assert segments(logprob_threshold=greedy["avg_logprob"] - 0.01)[0] == greedy
    assert segments(logprob_threshold=0, no_speech_threshold=greedy["no_speech_prob"] / 2) == []
    sampled = bundle.predict(recording(1.9), return_segments=True, temperature=(1, 0), **PLAIN)["segments"]
    assert sampled[0]["temperature"] == 1 and sampled[0]["avg_logprob"] != greedy["avg_logprob"]


def test_what_is_not_speech_gives_no_words_and_is_cut_out_of_the_times(built, bundle, monkeypatch):
    hiss = np.random.default_rng(0).normal(0, 0.05, 160_000).astype(np.float32)
    for audio in (hiss, 0 * hiss, 0.2 * np.sin(np.arange(160_000, dtype=np.float32) / 9)):
        assert bundle.predict(audio, timestamps=True) == {"text": "", "chunks": []}
        assert bundle.predict(audio, **PLAIN)["text"]

    spans, audio = [(32_000, 56_000), (120_000, 150_000)], recording(12)
    monkeypatch.setattr("modelport.runtime.tasks.vad.find_spans", lambda *_: spans)
    kept = np.concatenate([audio[first:end] for first, end in spans])
    for timestamps in (True, "word"):
        got = bundle.predict(audio, timestamps=timestamps, temperature=0, logprob_threshold=None)
        assert got["text"] == bundle.predict(kept, num_beams=5, **PLAIN)["text"]
        places = [
            [a / 16000 <= start <= end <= b / 16000 + 0.01 for a, b in spans]
            for start, end in (each["timestamp"] for each in got["chunks"])
        ]
        assert np.any(places, 1).all() and np.any(places, 0).all()


def test_an_unknown_language_is_refused_and_run_prints_the_times(built, bundle):
    with pytest.raises(modelport.InputError, match="language 'xx' is unknown"):
        bundle.predict(recording(1), language="xx")
    flags = "--language", "de", "--no-vad-filter"
    lines = command("run", "out", "long.wav", "--timestamps", *flags, cwd=built[2]).stdout.splitlines()
    chunks = bundle.predict(built[2] / "long.wav", timestamps=True, language="de", **PLAIN)["chunks"]
    assert lines[-1] == "long.wav: [{:.2f} to {:.2f} s] {}".format(*chunks[-1]["timestamp"], chunks[-1]["text"].strip())
    command("run", "out", "long.wav", "-o", "long.srt", *flags, cwd=built[2])
    assert (built[2] / "long.srt").read_text() == subtitles(chunks, "srt") != ""


def test_openais_client_gets_the_transcript(built, bundle):
    path = built[2] / "long.wav"
    wanted = bundle.predict(path, language="de", timestamps=True, **PLAIN)
    with (
        serving(built[2] / "out") as server,
        openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="-", max_retries=0) as client,
    ):

        def heard(**options):
            usual = {"model": "tiny", "file": path, "language": "de", "extra_body": PLAIN}
            return client.audio.transcriptions.create(**usual | options)

        assert heard().text == heard(response_format="text").strip() == wanted["text"].strip()
        whole = heard(response_format="verbose_json")
        assert [((each.start, each.end), each.text) for each in whole.segments] == [
            tuple(each.values()) for each in wanted["chunks"]
        ]
        assert (whole.language, whole.duration) == ("german", 19.37)
        type(whole).model_validate(whole.model_dump(), strict=True)
        timed = heard(response_format="verbose_json", timestamp_granularities=["word"], prompt="Ada")
        words = bundle.predict(path, language="de", timestamps="word", prompt="Ada", **PLAIN)["chunks"]
        assert [(each.start, each.end) for each in timed.words] == [each["timestamp"] for each in words]
        assert heard(extra_body={}).text == ""
        assert heard(response_format="srt").count(" --> 00:00:") == len(wanted["chunks"])
        assert heard(response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
        for options, message in (({"file": b"not audio"}, "input 1"), ({"prompt": "<|de|>"}, "special tokens")):
            with pytest.raises(openai.BadRequestError, match=message):
                heard(**options)
        for name, value in (("languages", ["de"]), ("keywords", ["Ada"]), ("include", ["logprobs"])):
            with pytest.raises(openai.BadRequestError, match=f'"{name}"'):
                heard(**{name: value})


@pytest.mark.slow
def test_an_artifact_without_a_cache_is_judged_on_the_long_recording_too(built, tmp_path):
    report = modelport.export(built[2] / "tiny", built[2] / "clips", tmp_path / "out", precision="fp16", budget=1)
    (found,) = report.candidates
    assert 0 < found.generation.long_form <= 1 and found.generation.kl < 1e-3
