import random
import re

import numpy as np
import pytest
import soundfile

from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError

RATE = 8000
TONE = 0.4 * np.sin(2 * np.pi * 440 * np.arange(4 * RATE) / RATE)
CODECS = [
    ("a.mp3", "MP3", None),
    ("a.ogg", "OGG", "VORBIS"),
    ("a.OPUS", "OGG", "OPUS"),
    ("a.aiff", "AIFF", None),
    ("a.aifc", "AIFF", "ULAW"),
    ("a.au", "AU", None),
    ("a.caf", "CAF", "ALAC_16"),
    ("a.w64", "W64", None),
    *(("a.wav", "WAV", codec) for codec in ("GSM610", "G721_32", "IMA_ADPCM", "MS_ADPCM", "NMS_ADPCM_32", "ALAW")),
]


@pytest.mark.parametrize(("name", "format", "codec"), [*CODECS, ("a.sph", "NIST", None), ("a.gsm", "RAW", "GSM610")])
def test_every_codec_gives_the_audio_that_was_saved(tmp_path, name, format, codec):
    soundfile.write(tmp_path / name, TONE, RATE, codec, format=format)
    audio = read_samples(tmp_path)[0].data
    assert len(audio) == pytest.approx(len(TONE), abs=512)
    assert np.abs(audio[: len(TONE)] - TONE).mean() < 0.03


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


def test_an_mp3_that_would_be_read_only_in_part_is_refused(tmp_path):
    path = tmp_path / "a.mp3"
    path.write_bytes(mp3_without_length(path, "VARIABLE"))
    with pytest.raises(InputError, match="does not state its length"):
        read_samples(path)[0]


def test_a_flac_without_a_length_is_not_called_too_large(tmp_path):
    path = tmp_path / "a.flac"
    soundfile.write(path, TONE, RATE)
    path.write_bytes(re.sub(rb"(?s)\A(.{22}).{4}", lambda header: header[1] + bytes(4), path.read_bytes()))
    with pytest.raises(InputError, match="does not state its length"):
        read_samples(path)[0]
