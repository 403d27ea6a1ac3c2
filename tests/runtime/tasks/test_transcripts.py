"""Whole recordings, with a tiny Whisper whose window is two seconds."""

import numpy as np
import openai
import pytest
import soundfile

import modelport
from modelport.runtime.tasks.audio import AudioReader
from modelport.runtime.tasks.record import AudioPreprocessing
from tests.backends.huggingface.families import END, save_whisper
from tests.driving import command
from tests.runtime.server.test_serve import serving

pytestmark = pytest.mark.slow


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
    reader = AudioReader(
        AudioPreprocessing(16000, False, 400, 160, 32000), built[2] / "out/assets/mel_filters.npy", "features"
    )
    windows = reader.windows(tmp_path / "audio.wav")
    for frame in range(0, wanted.shape[1], 173):
        got, heard = windows.at(frame)
        np.testing.assert_allclose(got[:, :heard], wanted[:, frame : frame + 200], atol=2e-4)
        assert not got[:, heard:].any()
    assert windows.at(wanted.shape[1]) is None


@pytest.mark.parametrize(
    "options", [{}, {"language": "german", "task": "translate"}, {"language": "en", "num_beams": 2}], ids=str
)
def test_a_long_recording_has_transformers_own_stretches(built, bundle, options):
    model, processor, folder = built
    features = processor(
        recording(19.37), sampling_rate=16000, truncation=False, padding="longest", return_tensors="pt"
    )
    (segments,) = model.generate(**features, return_timestamps=True, return_segments=True, **options)["segments"]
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


def test_an_unknown_language_is_refused_and_run_prints_the_times(built, bundle):
    with pytest.raises(modelport.InputError, match="language 'xx' is unknown"):
        bundle.predict(recording(1), language="xx")
    lines = command("run", "out", "long.wav", "--timestamps", "--language", "de", cwd=built[2]).stdout.splitlines()
    chunks = bundle.predict(built[2] / "long.wav", timestamps=True, language="de")["chunks"]
    assert lines[-1] == "long.wav: [{:.2f} to {:.2f} s] {}".format(*chunks[-1]["timestamp"], chunks[-1]["text"].strip())


def test_openais_client_gets_the_transcript(built, bundle):
    path = built[2] / "long.wav"
    wanted = bundle.predict(path, language="de", timestamps=True)
    with (
        serving(built[2] / "out") as server,
        openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="-", max_retries=0) as client,
    ):

        def heard(**options):
            return client.audio.transcriptions.create(**{"model": "tiny", "file": path, "language": "de"} | options)

        assert heard().text == heard(response_format="text").strip() == wanted["text"].strip()
        whole = heard(response_format="verbose_json")
        assert [((each.start, each.end), each.text) for each in whole.segments] == [
            tuple(each.values()) for each in wanted["chunks"]
        ]
        assert (whole.language, whole.duration) == ("de", 19.37)
        assert heard(response_format="srt").count(" --> 00:00:") == len(wanted["chunks"])
        assert heard(response_format="vtt").startswith("WEBVTT\n\n00:00:00.")
        for options, message in (({"file": b"not audio"}, "input 1"), ({"prompt": "Names"}, '"prompt"')):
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
