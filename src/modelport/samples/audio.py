"""WAV and FLAC files, as mono float32."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.core.errors import InputError, require
from modelport.core.tensors import Array
from modelport.samples.files import check_size, damaged, decoding

_WHAT = "WAV or FLAC audio"
# What recorders that write to a pipe put in the header, since they cannot go back to it.
_UNKNOWN_LENGTH = 0x7FFF0000


def read_audio(path: Path, sample_rate: int | None = None) -> Array:
    if sample_rate is not None and sample_rate <= 0:
        raise InputError(f"--sample-rate is {sample_rate}. Give the model's rate in Hz, such as 16000.")
    with decoding(path, _WHAT), _open(path) as file:
        _check_wav_is_whole(path)
        rate, expected = file.samplerate, file.frames
        check_size(path, 4 * expected * max(file.channels, (sample_rate or rate) / rate))
        frames = file.read(dtype="float32", always_2d=True)
    if len(frames) < expected:
        raise damaged(path, _WHAT, f"it has {len(frames):,} of its {expected:,} frames")
    if not np.isfinite(frames).all():
        raise damaged(path, _WHAT, "it holds NaN or infinity")
    mono: Array = frames.mean(axis=1, dtype=np.float32)
    if sample_rate not in (None, rate):
        require("soxr", "audio", "Resampling audio")
        import soxr

        mono = soxr.resample(mono, rate, sample_rate)
    if not mono.size:
        raise InputError(f"{path} holds no sound. Replace it or remove it.")
    return mono


def check_same_rate(paths: Sequence[Path]) -> None:
    examples: dict[int, Path] = {}
    for path in paths:
        with decoding(path, _WHAT), _open(path) as file:
            examples.setdefault(file.samplerate, path)
        if len(examples) > 1:
            rates = " but ".join(f"{example} is at {rate} Hz" for rate, example in examples.items())
            raise InputError(f"{rates}. Give the model's rate with --sample-rate, and all are resampled to it.")


def _open(path: Path) -> Any:
    require("soundfile", "audio", "Reading audio")
    import soundfile

    try:
        return soundfile.SoundFile(os.fsencode(path))
    except soundfile.LibsndfileError as error:
        raise damaged(path, _WHAT, error.error_string.rstrip(".")) from None


def _check_wav_is_whole(path: Path) -> None:
    """libsndfile reads a truncated WAV as a shorter one, without a word."""
    with path.open("rb") as file:
        magic = file.read(12)[:4]
        if magic not in (b"RIFF", b"RIFX", b"RF64"):
            return
        long_size = 0
        while len(header := file.read(8)) == 8:
            name, size = struct.unpack(">4sI" if magic == b"RIFX" else "<4sI", header)
            start = file.tell()
            if name == b"ds64":
                long_size = int.from_bytes(file.read(16)[8:], "little")
            if name == b"data":
                declared, present = size if size < _UNKNOWN_LENGTH else long_size, path.stat().st_size - start
                if declared > present:
                    raise damaged(path, _WHAT, f"it has {present:,} of its {declared:,} bytes of sound")
                return
            file.seek(start + size + size % 2)
