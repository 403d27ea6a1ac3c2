"""Audio files, and the audio of video files, as mono float32. FFmpeg decodes them, through PyAV."""

import contextlib
import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError, require
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array
from modelport.runtime.media.audio_length import sign_of_truncation, stated_seconds
from modelport.runtime.media.decoding import check_size, damaged, decoding

# Some programs save floats on the scale of 32-bit integers. Far past that, a model's sums of squares overflow.
LOUDEST = 2.0**32

_WHAT = "audio"
_BLOCK = 1 << 18  # Samples.
# FFmpeg goes by content, and has formats, such as playlists, that name other files and URLs. These hold their audio.
_CONTAINERS = (
    "wav w64 aiff au caf flac mp3 ogg mov matroska aac ac3 eac3 amr asf avi flv mpeg mpegts wv ape "
    "gsm nistsphere voc avr ircam iff wve pvf epaf"
)
_SETTINGS = {"format_whitelist": ",".join(_CONTAINERS.split()), "protocol_whitelist": "none"}
# Files that were cut from a broadcast, or joined with their tags, have stray bytes between their packets.
_STREAMED = ("mp3", "aac", "mpegts")
_OPUS_RATES = (8000, 12000, 16000, 24000)
_LEAST_SOUND_SHARE = 0.9
_SLACK_SECONDS = 0.15  # A stated length may count an encoder's delay and padding.


def read_audio(path: Path, sample_rate: int | None = None) -> Array:
    if sample_rate is not None and sample_rate <= 0:
        raise InputError(f"--sample-rate is {sample_rate}. Give the model's rate in Hz, such as 16000.")
    with decoding(path, _WHAT), _opened(path) as stream:
        rate, blocks, size = sample_rate or _own_rate(stream), [], 0
        check_size(path, 4 * stated_seconds(stream) * max(stream.rate * stream.channels, rate))
        for block in _blocks(path, stream, rate):
            blocks.append(block)
            check_size(path, size := size + block.nbytes)
        return np.concatenate(blocks)


def read_audio_blocks(path: Path, sample_rate: int) -> Iterator[Array]:
    """Read a recording of any length in blocks. Damage near its end shows only when that is reached."""
    with decoding(path, _WHAT), _opened(path) as stream:
        yield from _blocks(path, stream, sample_rate)


def count_seconds(path: Path) -> float:
    """The length, or that as stereo at 48 kHz if it is longer. 0 for what `read_audio` will refuse.

    A header may lack the length, as a browser's does, or understate it. So the packets are counted, but not decoded.
    """
    seconds = 0.0
    with contextlib.suppress(InputError), decoding(path, _WHAT), _opened(path) as stream:
        tick, least = float(stream.time_base), stream.codec_context.frame_size / stream.rate
        weight = max(1, stream.rate * stream.channels / (2 * 48000))
        for packet in _packets(stream):
            seconds += weight * max((packet.duration or 0) * tick, least)
    return round(seconds, 6)  # The sum's rounding must not take a recording past a limit that it only meets.


def resampled(mono: Array, rate: int, wanted: int) -> Array:
    return mono if rate == wanted else np.asarray(_soxr().resample(mono, rate, wanted))


def check_same_rate(paths: Sequence[Path]) -> None:
    examples: dict[int, Path] = {}
    for path in paths:
        with decoding(path, _WHAT), _opened(path) as stream:
            examples.setdefault(_own_rate(stream), path)
        if len(examples) > 1:
            rates = " but ".join(f"{example} is at {rate} Hz" for rate, example in examples.items())
            raise InputError(f"{rates}. Give the model's rate with --sample-rate, and all are resampled to it.")


def _own_rate(stream: Any) -> int:
    """Opus always decodes at 48 kHz, and its header has the rate that was recorded."""
    header = stream.codec_context.extradata or b""
    recorded = int.from_bytes(header[12:16], "little") if header.startswith(b"OpusHead") else 0
    return recorded if recorded in _OPUS_RATES else int(stream.rate)


def _soxr() -> Any:
    require("soxr", "audio", "Resampling audio")
    import soxr

    return soxr


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    """The file's main audio stream. FFmpeg is given the bytes alone, and no way to open anything."""
    require("av", "audio", "Reading audio")
    import av

    format = "gsm" if path.suffix.lower() == ".gsm" else None  # Only these have no header.
    with path.open("rb") as file:
        unnamed: Any = SimpleNamespace(read=file.read, seek=_seeking(file), tell=file.tell)
        try:
            with av.open(unnamed, "r", format, container_options=_SETTINGS, metadata_errors="ignore") as container:
                stream: Any = container.streams.best("audio")
                if stream is None or stream.codec_context is None or not stream.rate:
                    raise InputError(f"{path} has no audio track that can be decoded. Replace it or remove it.")
                yield stream
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            raise damaged(path, _WHAT, str(error.strerror).rstrip(".")) from None


def _seeking(file: Any) -> Any:
    def seek(offset: int, whence: int) -> int:
        """FFmpeg tries places before a short file's start, and expects a status where Python raises."""
        try:
            return int(file.seek(offset, whence))
        except (OSError, ValueError):
            return -1

    return seek


def _packets(stream: Any) -> Iterator[Any]:
    return (packet for packet in stream.container.demux(stream) if packet.size)


def _blocks(path: Path, stream: Any, wanted: int) -> Iterator[Array]:
    if evidence := sign_of_truncation(path):
        raise damaged(path, _WHAT, evidence)
    seconds = 0.0
    for rate, frames in itertools.groupby(_frames(path, stream), lambda frame: frame.rate):  # Joined files may differ.
        resampler = None if rate == wanted else _soxr().ResampleStream(rate, wanted, 1)
        for block in _joined(map(_mono, frames), max(1, _BLOCK * rate // max(rate, wanted))):
            check_wanted()
            if not np.isfinite(block).all():
                raise damaged(path, _WHAT, "it holds NaN or infinity")
            if (peak := np.abs(block).max()) > LOUDEST:
                raise damaged(path, _WHAT, f"its values reach {peak:.0e}, where full scale is 1")
            seconds += len(block) / rate
            yield resampler.resample_chunk(block) if resampler else block
        if resampler:
            yield resampler.resample_chunk(np.empty(0, np.float32), last=True)
    if seconds < (stated := stated_seconds(stream)) - _SLACK_SECONDS:
        raise damaged(path, _WHAT, f"it has {seconds:,.1f} of its {stated:,.1f} seconds")
    if round(seconds * wanted, 6) < 1:  # Not one sample at that rate.
        raise InputError(f"{path} holds no audio. Replace it or remove it.")


def _frames(path: Path, stream: Any) -> Iterator[Any]:
    import av

    count = broken = 0
    for count, packet in enumerate(_packets(stream), 1):  # noqa: B007 - it is read after the loop
        try:
            yield from stream.decode(packet)
        except av.InvalidDataError:
            if stream.container.format.name not in _STREAMED:
                raise
            broken += 1
    yield from stream.decode(None)
    if count - broken < _LEAST_SOUND_SHARE * count:
        raise damaged(path, _WHAT, f"{broken:,} of its {count:,} packets do not decode")


def _mono(frame: Any) -> Array:
    values = frame.to_ndarray()
    channels = values if frame.format.is_planar else values.reshape(frame.samples, -1).T
    mono: Array = channels.mean(0, np.float32) if len(channels) > 1 else channels[0].astype(np.float32)
    if values.dtype.kind == "f":
        return mono
    full = np.float32(2.0 ** (8 * values.itemsize - 1))
    return (mono - full if values.dtype.kind == "u" else mono) / full


def _joined(pieces: Iterable[Array], size: int) -> Iterator[Array]:
    """The same samples in blocks of `size`, but for the last."""
    held, length = [], 0
    for piece in pieces:
        held.append(piece)
        if (length := length + len(piece)) >= size:
            whole, length = np.concatenate(held), length % size
            yield from whole[: len(whole) - length].reshape(-1, size)
            held = [whole[len(whole) - length :]]
    if length:
        yield np.concatenate(held)
