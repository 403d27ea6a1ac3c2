import random
import re
import socket

import av
import numpy as np
import pytest
import soundfile

from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError
from modelport.runtime.media.audio import count_seconds, read_audio

RATE = 8000
TONE = 0.4 * np.sin(2 * np.pi * 440 * np.arange(4 * RATE) / RATE)
CODECS = [
    ("a.mp3", "MP3", None),
    ("a.ogg", "OGG", "VORBIS"),
    ("a.OPUS", "OGG", "OPUS"),
    ("a.aiff", "AIFF", None),
    ("a.aifc", "AIFF", "ULAW"),
    ("a.au", "AU", None),
    ("a.caf", "CAF", None),
    ("a.w64", "W64", None),
    *(("a.wav", "WAV", codec) for codec in ("GSM610", "IMA_ADPCM", "MS_ADPCM", "ALAW")),
]


@pytest.mark.parametrize(("name", "format", "codec"), [*CODECS, ("a.sph", "NIST", None), ("a.gsm", "RAW", "GSM610")])
def test_every_codec_gives_the_audio_that_was_saved(tmp_path, name, format, codec):
    soundfile.write(tmp_path / name, TONE, RATE, codec, format=format)
    audio = read_samples(tmp_path)[0].data
    assert len(audio) == pytest.approx(len(TONE), abs=512)
    assert np.abs(audio[: len(TONE)] - TONE[: len(audio)]).mean() < 0.03


@pytest.mark.parametrize(("name", "format", "codec"), CODECS)
def test_a_file_that_was_cut_off_is_refused_in_every_codec(tmp_path, name, format, codec):
    path = tmp_path / name
    soundfile.write(path, TONE, RATE, codec, format=format)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    with pytest.raises(InputError, match=f"{name} is truncated"):
        read_samples(path)[0]


@pytest.mark.parametrize("name", ["a.au", "a.snd", "a.mp3", "a.ogg"])
def test_noise_with_the_name_of_audio_is_refused(tmp_path, name):
    (tmp_path / name).write_bytes(random.Random(0).randbytes(500))
    with pytest.raises(InputError, match=f"{name} is truncated, damaged or not audio"):
        read_samples(tmp_path)[0]


def mp3_without_length(path, mode):
    """As an encoder leaves it when it writes to a pipe."""
    soundfile.write(path, TONE, 16000, bitrate_mode=mode, compression_level=0.5)
    whole = path.read_bytes()
    return whole[whole.index(whole[:2], 100) :]


def test_an_mp3_whose_tags_make_it_seem_longer_is_read(tmp_path):
    path, tag = tmp_path / "a.mp3", b"ID3\3\0\0\0\0\x20\0" + bytes(4096)
    path.write_bytes(tag + mp3_without_length(path, "CONSTANT"))
    assert len(read_samples(path)[0].data) == pytest.approx(len(TONE), abs=2000)


def test_an_mp3_or_a_flac_that_does_not_state_its_length_is_read_to_its_end(tmp_path):
    (path := tmp_path / "a.mp3").write_bytes(mp3_without_length(path, "VARIABLE"))
    assert len(read_samples(path)[0].data) == pytest.approx(len(TONE), abs=2000)
    soundfile.write(path := tmp_path / "a.flac", TONE, RATE)
    path.write_bytes(re.sub(rb"(?s)\A(.{22}).{4}", lambda header: header[1] + bytes(4), path.read_bytes()))
    assert len(read_samples(path)[0].data) == len(TONE)


def test_mp3s_that_were_joined_with_their_tags_are_read_whole(tmp_path):
    path = record(tmp_path / "a.mp3", "libmp3lame")
    path.write_bytes(2 * path.read_bytes())
    assert len(read_audio(path, RATE)) == pytest.approx(2 * len(TONE), abs=2000)


def record(path, codec, rate=48000, layout="stereo", video=None, **options):
    """The tone as a phone or a browser saves it, perhaps beside a video that goes on for longer."""
    tone = 0.4 * np.sin(2 * np.pi * 440 * np.arange(4 * rate, dtype=np.float32) / rate)
    with av.open(path, "w", options=options) as file:
        images = file.add_stream(video, 1, width=16, height=16) if video else None
        if codec:
            audio = file.add_stream(codec, rate, layout=layout)
            frame = av.AudioFrame.from_ndarray(tone.repeat(audio.channels)[None], "flt", layout)
            frame.rate, frame.pts = rate, 0
            file.mux([packet for packet in (*audio.encode(frame), *audio.encode()) if packet.size])
        for image in [*(av.VideoFrame(16, 16, "yuv420p") for _ in range(6)), None] if images else ():
            file.mux(images.encode(image))
    return path


RECORDED = {
    "phone.m4a": {"codec": "aac", "rate": 44100, "layout": "mono"},
    "lossless.m4a": {"codec": "alac"},
    "safari.mp4": {"codec": "aac", "movflags": "frag_keyframe+empty_moov"},
    "video.MP4": {"codec": "aac", "video": "mpeg4", "movflags": "faststart"},
    "chrome.webm": {"codec": "libopus", "live": "1"},
    "video.mkv": {"codec": "flac", "video": "mpeg4"},
    "surround.mka": {"codec": "flac", "layout": "7.1"},
    "radio.aac": {"codec": "aac"},
    "bytes.wav": {"codec": "pcm_u8"},
}


@pytest.mark.parametrize("name", RECORDED)
def test_what_phones_and_browsers_record_is_read_and_counted_under_any_name(tmp_path, name):
    path = record(tmp_path / name, **RECORDED[name])
    audio = read_samples(tmp_path, sample_rate=RATE)[0].data
    assert len(audio) == pytest.approx(len(TONE), abs=512)
    assert np.abs(np.fft.rfft(audio[RATE : 3 * RATE]))[880] / RATE == pytest.approx(0.4, abs=0.02)
    assert np.array_equal(read_audio(upload := path.rename(tmp_path / "input 1"), RATE), audio)
    assert count_seconds(upload) == pytest.approx(16 if "surround" in name else 4, rel=0.03)


@pytest.mark.parametrize("name", ["phone.m4a", "video.MP4", "surround.mka"])
def test_a_recording_that_was_cut_off_is_refused(tmp_path, name):
    path = record(tmp_path / name, **RECORDED[name])
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="is truncated"):
        read_audio(path)


def test_a_video_without_audio_says_so(tmp_path):
    with pytest.raises(InputError, match="has no audio track"):
        read_audio(path := record(tmp_path / "a.mp4", None, video="mpeg4"))
    assert count_seconds(path) == 0


@pytest.mark.parametrize("name", ["list.m3u8", "list.mp3"])
def test_a_playlist_opens_nothing_that_it_names(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    record(tmp_path / "part.aac", "aac")
    segments = "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n"
    with socket.create_server(("127.0.0.1", 0)) as server:
        named = tmp_path / "part.aac", f"http://127.0.0.1:{server.getsockname()[1]}/part.aac"
        for text in (*map(segments.format, named), "ffconcat version 1.0\nfile part.aac\n"):
            (tmp_path / name).write_text(text)
            with pytest.raises(InputError, match="not audio"):
                read_audio(tmp_path / name)
            assert count_seconds(tmp_path / name) == 0
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
