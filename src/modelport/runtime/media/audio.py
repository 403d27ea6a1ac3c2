"""Audio in any format that libsndfile decodes, as mono float32."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.tensors import Array
from modelport.runtime.media.audio_length import mp3_states_length, sign_of_truncation
from modelport.runtime.media.decoding import check_size, damaged, decoding

_WHAT = "audio that libsndfile reads"
_UNKNOWN_FRAMES = 2**63 - 1
_BLOCK = 1 << 18  # Frames.


def read_audio(path: Path, sample_rate: int | None = None) -> Array:
    if sample_rate is not None and sample_rate <= 0:
        raise InputError(f"--sample-rate is {sample_rate}. Give the model's rate in Hz, such as 16000.")
    with decoding(path, _WHAT), _open_whole(path) as file:
        rate = file.samplerate
        check_size(path, 4 * file.frames * max(file.channels, (sample_rate or rate) / rate))
        mono = resampled(np.concatenate(list(_mono_blocks(path, file))), rate, sample_rate or rate)
    if not mono.size:
        raise _silent(path)
    return mono


def read_audio_blocks(path: Path, sample_rate: int) -> Iterator[Array]:
    """Read a recording of any length in blocks. Damage near its end shows only when that is reached."""
    with decoding(path, _WHAT), _open_whole(path) as file:
        if file.samplerate == sample_rate:
            yield from _mono_blocks(path, file)
            return
        require("soxr", "audio", "Resampling audio")
        import soxr

        stream = soxr.ResampleStream(file.samplerate, sample_rate, 1)
        size = max(1, _BLOCK * file.samplerate // max(sample_rate, file.samplerate))
        yield from map(stream.resample_chunk, _mono_blocks(path, file, size))
        yield stream.resample_chunk(np.empty(0, np.float32), last=True)


def _open_whole(path: Path) -> Any:
    file = _open(path)
    evidence = sign_of_truncation(path, file.extra_info)
    if evidence or file.frames in (0, _UNKNOWN_FRAMES):
        file.close()
        raise damaged(path, _WHAT, evidence) if evidence else _length_unknown(path) if file.frames else _silent(path)
    return file


def _mono_blocks(path: Path, file: Any, size: int = _BLOCK) -> Iterator[Array]:
    count = 0
    # Some codecs, such as GSM, cannot seek, and are read only when they are told how much.
    while len(frames := file.read(min(size, file.frames - count), dtype="float32", always_2d=True)):
        if not np.isfinite(frames).all():
            raise damaged(path, _WHAT, "it holds NaN or infinity")
        count += len(frames)
        yield frames.mean(axis=1, dtype=np.float32)
    if file.format == "MP3" and not mp3_states_length(path):
        _check_estimate_reaches_end(path)
    elif count < file.frames:
        raise damaged(path, _WHAT, f"it has {count:,} of its {file.frames:,} frames")


def _silent(path: Path) -> InputError:
    return InputError(f"{path} holds no audio. Replace it or remove it.")


def count_seconds(path: Path) -> float:
    """The length by the header, or as stereo at 48 kHz if that is longer. 0 for what `read_audio` will refuse."""
    try:
        with _open(path) as file:
            frames = file.frames * (file.frames != _UNKNOWN_FRAMES)
            return float(max(frames / file.samplerate, frames * file.channels / (2 * 48000)))
    except InputError:
        return 0.0


def resampled(mono: Array, rate: int, wanted: int) -> Array:
    if rate == wanted:
        return mono
    require("soxr", "audio", "Resampling audio")
    import soxr

    return np.asarray(soxr.resample(mono, rate, wanted))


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
        file = soundfile.SoundFile(os.fsencode(path))
    except soundfile.LibsndfileError as error:
        raise damaged(path, _WHAT, error.error_string.rstrip(".")) from None
    # libsndfile takes any bytes at all for audio if they are called .au or .snd. Only .gsm files have no header.
    if file.format == "RAW" and path.suffix.lower() != ".gsm":
        file.close()
        raise damaged(path, _WHAT, "it has no header")
    return file


def _check_estimate_reaches_end(path: Path) -> None:
    """libsndfile stops at an MP3's estimated length, which at a variable bit rate can be a fraction of the true one."""
    import soundfile

    with contextlib.suppress(soundfile.LibsndfileError), path.open("rb") as raw, soundfile.SoundFile(raw) as file:
        file.read(dtype="int16")
        if raw.tell() < 0.9 * path.stat().st_size:  # Tags may follow the audio.
            raise _length_unknown(path)


def _length_unknown(path: Path) -> InputError:
    return InputError(f"{path} does not state its length, so it cannot be read to its end. Convert it to WAV.")
