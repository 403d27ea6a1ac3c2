import io
import random
import re

import numpy as np
import pytest
import soundfile
from PIL import Image

from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError
from modelport.runtime.media import decoding, images

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (16, 16, 3))


def save(path, rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    suffix = path.suffix.lower()
    with path.open("wb") as file:
        if suffix == ".npy":
            np.save(file, NOISE)
        elif suffix == ".npz":
            np.savez_compressed(file, x=NOISE)
        elif suffix in (".wav", ".flac"):
            soundfile.write(file, NOISE.ravel(), rate, format=suffix[1:])
        elif suffix in (".png", ".jpg"):
            Image.fromarray((255 * (NOISE + 0.5)).astype(np.uint8)).save(file)
        else:
            file.write(b"words\n")
    return path


def test_a_folder_is_read_in_natural_order_without_litter_or_sidecars(tmp_path):
    wanted = ["2.wav", "10.WAV", "sub/1.flac"]
    for name in (*wanted, "._2.wav", "__MACOSX/2.wav", ".git/x.png", "Thumbs.db", "README.txt", "2.txt", "info.json"):
        save(tmp_path / name)
    for name in ("2.mp3", "10.lab"):
        save(tmp_path / name)
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    samples = read_samples(tmp_path)
    assert [sample.name for sample in samples] == wanted
    assert [sample.name for sample in samples[1:][::-1]] == wanted[:0:-1]


@pytest.mark.parametrize(
    ("names", "said"),
    [
        ((), "no samples"),
        (("README.md",), "no samples"),
        (("a.wav", "b.png"), r"mixes image \(b.png\) and audio \(a.wav\)"),
        (("a.wav", "b.mid"), "b.mid.*Convert it"),
    ],
)
def test_a_folder_without_one_kind_of_sample_is_refused(tmp_path, names, said):
    for name in names:
        save(tmp_path / name)
    with pytest.raises(InputError, match=said):
        read_samples(tmp_path)


def test_missing_empty_and_unknown_files_are_refused_by_name(tmp_path):
    (tmp_path / "empty.npy").touch()
    for path in (tmp_path / "absent.npy", tmp_path / "empty.npy", save(tmp_path / "a.pkl")):
        with pytest.raises(InputError, match=path.name):
            read_samples(path)


def test_files_are_decoded_only_when_asked_for(tmp_path):
    save(tmp_path / "a.png")
    (tmp_path / "b.png").write_text("not an image")
    samples = read_samples(tmp_path)
    assert (len(samples), samples[0].kind) == (2, "image")
    with pytest.raises(InputError, match=r"b\.png"):
        samples[1]


def test_arrays_come_back_in_native_order(tmp_path):
    foreign = np.asfortranarray(NOISE.astype(">f4"))
    np.save(tmp_path / "a.npy", foreign)
    np.savez(tmp_path / "b.npz", x=foreign, scale=np.int64(3))
    bare, named = (sample.data for sample in read_samples(tmp_path))
    for array in (bare, named["x"]):
        assert array.dtype == np.float32 and array.flags.c_contiguous
        np.testing.assert_array_equal(array, foreign)
    assert named["scale"].shape == ()


@pytest.mark.parametrize(
    ("arrays", "said"),
    [({"x": np.array([{}])}, "objects"), ({"x": np.array(["2024"], "M8[Y]")}, "not numbers"), ({}, "no arrays")],
)
def test_arrays_that_are_not_numbers_are_refused(tmp_path, arrays, said):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(InputError, match=rf"a\.npz.*{said}"):
        read_samples(tmp_path)[0]


def test_audio_is_mixed_down_and_resampled(tmp_path):
    def tone(rate):
        return np.sin(2 * np.pi * 440 * np.arange(rate) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([0.8 * tone(44100), 0.2 * tone(44100)], axis=1), 44100)
    assert read_samples(tmp_path)[0].data.shape == (44100,)
    data = read_samples(tmp_path, sample_rate=16000)[0].data
    assert data.dtype == np.float32
    np.testing.assert_allclose(data[200:-200], 0.5 * tone(16000)[200:-200], atol=1e-3)


def test_differing_rates_need_a_sample_rate(tmp_path):
    save(tmp_path / "a.wav", 8000)
    save(tmp_path / "b.wav", 16000)
    with pytest.raises(InputError, match=r"8000 Hz.*16000 Hz.*--sample-rate"):
        read_samples(tmp_path)


def test_a_wav_recorded_to_a_pipe_is_not_taken_for_truncated(tmp_path):
    path = save(tmp_path / "a.wav")
    path.write_bytes(re.sub(rb"(?s)data....", b"data\xff\xff\xff\xff", path.read_bytes(), count=1))
    assert read_samples(path)[0].data.size == NOISE.size


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (2, 2), 100), (100, 100, 100)),
        ("deep.png", Image.fromarray(np.full((2, 2), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.new("F", (2, 2), 0.2), (51, 51, 51)),
        ("palette.png", Image.new("RGB", (2, 2), "red").convert("P"), (255, 0, 0)),
        ("clear.png", Image.new("RGBA", (2, 2), (1, 2, 3, 0)), (1, 2, 3)),
        ("print.tif", Image.new("CMYK", (2, 2), (0, 255, 255, 0)), (255, 0, 0)),
    ],
)
def test_every_colour_mode_becomes_the_rgb_that_it_shows(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    assert read_samples(tmp_path)[0].data.getpixel((0, 0)) == colour


def test_a_photo_is_turned_upright(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (4, 2)).save(tmp_path / "a.jpg", exif=exif)
    assert read_samples(tmp_path)[0].data.size == (2, 4)


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".wav", ".flac", ".png", ".jpg"])
class TestEveryBinaryKind:
    def test_a_truncated_file_is_refused_by_name(self, tmp_path, suffix):
        path = save(tmp_path / f"cut{suffix}")
        whole = path.read_bytes()
        for length in (3, 30, len(whole) // 2, len(whole) - 40):
            path.write_bytes(whole[:length])
            with pytest.raises(InputError, match=path.name):
                read_samples(path)[0]

    @pytest.mark.filterwarnings("ignore")
    def test_a_fuzzed_file_gives_only_our_error(self, tmp_path, suffix):
        path, rng = save(tmp_path / f"fuzzed{suffix}"), random.Random(0)
        whole = path.read_bytes()
        for _ in range(60):
            content = io.BytesIO(whole)
            content.seek(rng.randrange(150))
            content.write(rng.randbytes(1))
            path.write_bytes(content.getvalue())
            try:
                read_samples(path)[0]
            except InputError as error:
                assert path.name in str(error)

    def test_a_sample_past_the_size_limit_is_refused(self, tmp_path, suffix, monkeypatch):
        monkeypatch.setattr(decoding, "MAX_SAMPLE_BYTES", 100)
        monkeypatch.setattr(images, "MAX_PIXELS", 100)
        with pytest.raises(InputError, match="over the limit"):
            read_samples(save(tmp_path / f"a{suffix}"))[0]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("metadata.csv", "file_name,label,split\nsub/é.wav,1,test\ngone.wav,2,test\n"),
        ("Metadata.CSV", "File Name;Transcription\r\n.\\SUB\\e\u0301.wav;1.0\r\n"),
        ("sub/metadata.jsonl", '{"file_name": "é.wav", "label": 1}\n'),
    ],
)
def test_a_folders_labels_come_from_its_metadata(tmp_path, name, content):
    save(tmp_path / "a.wav")
    save(tmp_path / "sub/é.wav")
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert [sample.label for sample in read_samples(tmp_path)] == [None, "1"]


@pytest.mark.parametrize(
    ("content", "column", "said"),
    [
        (None, "label", "metadata.csv"),
        ("file_name,label\na.wav,1\n", "speaker", "--label-column"),
        ("clip,label\nb.wav,1\n", None, "file_name"),
        ("file_name,label\nb.wav,1\n", None, "names none"),
        ("file_name,label\na.wav,1\na.wav,2\n", None, "metadata.csv:3"),
    ],
)
def test_labels_that_cannot_be_matched_are_refused(tmp_path, content, column, said):
    save(tmp_path / "a.wav")
    if content:
        (tmp_path / "metadata.csv").write_text(content)
    with pytest.raises(InputError, match=said):
        read_samples(tmp_path, label_column=column)
