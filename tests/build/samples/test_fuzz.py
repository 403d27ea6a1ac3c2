"""Seeded damage to each kind of sample file gives a sample or one of our errors, and soon."""

import io
import json
import os
import random
import time
import zipfile

import av
import numpy as np
import pyarrow.parquet
import pytest
import soundfile
from PIL import Image

from modelport.build.samples import arrays
from modelport.build.samples.read import read_samples
from modelport.runtime.core.errors import InputError

ROUNDS = int(os.environ.get("MODELPORT_FUZZ_ROUNDS", "150"))
WAVE = np.sin(np.arange(300, dtype=np.float32))
IMAGE = Image.fromarray(np.arange(192, dtype=np.uint8).reshape(8, 8, 3))
PIECES = [
    b"", b"\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b'"', b",", b"\t", b"\n", b"\r", b"[", b"{", b"-", b"\\ud800",
    b"9" * 30, b"1e999", b"sep=;\n", b"\xef\xbb\xbf", b"\xff\xfe", b" ", b"null",
]  # fmt: skip


def saved(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def write_encoded(file, format, codec):
    frame = av.AudioFrame.from_ndarray(WAVE[None].astype(np.float32), "flt", "mono")
    frame.rate, frame.pts = 8000, 0
    with av.open(file, "w", format, container_options={"fflags": "bitexact"}) as container:
        stream = container.add_stream(codec, 8000, layout="mono")
        container.mux([*stream.encode(frame), *stream.encode()])


SEEDS = {
    "a.npy": saved(lambda file: np.save(file, WAVE[:6].reshape(2, 3))),
    "a.npz": saved(lambda file: np.savez_compressed(file, x=WAVE[:6], label=1)),
    "a.wav": saved(lambda file: soundfile.write(file, WAVE[:20], 8000, format="WAV")),
    "a.flac": saved(lambda file: soundfile.write(file, WAVE, 8000, format="FLAC")),
    "a.m4a": saved(lambda file: write_encoded(file, "mp4", "aac")),
    "a.webm": saved(lambda file: write_encoded(file, "webm", "libopus")),
    **{
        f"a.{kind}": saved(lambda file, kind=kind: IMAGE.save(file, kind))
        for kind in ("png", "jpeg", "bmp", "webp", "tiff", "gif", "ppm")
    },
    "a.txt": "one line\nzwei Sätze\n".encode(),
    "a.csv": b'text,label\n"good, very",1\nbad,0\n',
    "a.tsv": b"text\tlabel\ngood\t1\n",
    "a.jsonl": b'{"text": "good", "label": 1}\n{"text": "bad", "label": [0.5]}\n',
    "a.parquet": saved(lambda file: pyarrow.parquet.write_table(pyarrow.table({"text": ["good"], "label": [1]}), file)),
    "metadata.csv": b"file_name,label\na.npy,1\n",
    "metadata.jsonl": b'{"file_name": "a.npy", "label": 1}\n',
}


@pytest.mark.parametrize("name", SEEDS)
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name):
    rng, path, refused = random.Random(name), tmp_path / name, 0
    if name.startswith("metadata"):
        (tmp_path / "a.npy").write_bytes(SEEDS["a.npy"])
    for _ in range(ROUNDS):
        data = SEEDS[name]
        for _ in range(rng.randint(1, 3)):
            at, put = rng.randrange(len(data) + 1), rng.choice([*PIECES, *(rng.randbytes(1) for _ in range(8))])
            data = data[:at] + put + data[at + rng.choice([0, len(put), len(put), 8, len(data)]) :]
        path.write_bytes(data)
        try:
            assert list(read_samples(tmp_path, sample_rate=rng.choice([None, 16000])))
        except InputError as error:
            refused += 1
            assert name in str(error)
    assert refused


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "a" + "\r" * 300_000),
        ("a.csv", "text\n" + '"' * 300_001),
        ("a.csv", "text," + "," * 100_000 + "\n" + "a\n" * 100),
        ("a.jsonl", "[" * 300_000),
        *(("a.jsonl", '{"text": "a", "label": ' + "[" * depth + "]" * depth + "}") for depth in range(900, 1000, 3)),
    ],
    ids=lambda value: value[:7],
)
def test_an_extreme_file_is_judged_at_once(tmp_path, name, text):
    (tmp_path / name).write_text(text)
    started = time.process_time()
    try:
        assert read_samples(tmp_path / name)
    except InputError as error:
        assert name in str(error)
    assert time.process_time() - started < 5


def test_a_long_document_fits_in_a_cell(tmp_path):
    text = "word, " * 50_000 + "end"
    (tmp_path / "a.csv").write_text(f"text,label\n{json.dumps(text)},1\n")
    assert read_samples(tmp_path / "a.csv")[0].data == text


def test_an_npz_with_too_many_arrays_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w") as archive:
        for number in range(arrays.MAX_ARRAYS + 1):
            archive.writestr(f"{number}.npy", b"")
    with pytest.raises(InputError, match=r"a\.npz is over the limit"):
        read_samples(tmp_path / "a.npz")[0]
