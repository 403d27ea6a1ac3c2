"""Audio to tensors, with NumPy and PyAV alone."""

import functools
import os
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.rules import MASK
from modelport.runtime.media.audio import LOUDEST, read_audio, read_audio_blocks, resampled
from modelport.runtime.tasks.images import existing_file
from modelport.runtime.tasks.mel import Mel, Windows
from modelport.runtime.tasks.record import MEL_FILTERS, VAD_MODEL, AudioPreprocessing
from modelport.runtime.tasks.rows import Row
from modelport.runtime.tasks.vad import open_detector


def as_audio(item: Any, rate: int) -> Array:
    """Mono float32 at `rate`, from a path, an array at that rate, or a dict as transformers' pipelines take it."""
    if isinstance(item, str | os.PathLike):
        return read_audio(existing_file(item, "audio"), rate)
    own_rate = rate
    if isinstance(item, dict) and "sampling_rate" in item:
        own_rate, item = item["sampling_rate"], item.get("raw", item.get("array"))
    array = np.asarray(item) if hasattr(item, "shape") else None
    if array is None or array.ndim != 1 or not array.size or array.dtype.kind != "f":
        given = reprlib.repr(item) if array is None else f"{array.dtype}{list(array.shape)}"
        raise InputError(f"This model takes audio: a path, or floats along one axis at {rate} Hz. It got {given}.")
    if not np.isfinite(array).all() or not (isinstance(own_rate, int | np.integer) and own_rate > 0):
        raise InputError("Audio must be finite, and its sampling_rate a positive whole number.")
    if len(array) * rate < own_rate:
        raise InputError(f"The audio is shorter than one sample at {rate} Hz. Give a longer clip.")
    if (peak := float(np.abs(array).max())) > LOUDEST:
        raise InputError(f"The audio reaches {peak:.0e}. Scale it to lie between -1 and 1.")
    return resampled(array.astype(np.float32, copy=False), int(own_rate), rate)


class AudioReader:
    def __init__(self, config: AudioPreprocessing, assets: Path, feeds: str) -> None:
        self.preprocessing, self.feeds = config, feeds
        self._vad_model = assets / VAD_MODEL
        self._mel: Mel | None = None
        if config.frame:
            filters = np.load(assets / MEL_FILTERS, allow_pickle=False)
            self._mel = Mel(filters, config.frame, config.hop, config.samples)

    def read(self, items: Sequence[Any]) -> list[Row]:
        return [self._row(as_audio(item, self.preprocessing.rate)) for item in items]

    def _row(self, audio: Array) -> Row:
        config, note = self.preprocessing, None
        if config.frame and len(audio) > config.samples:
            note = f"was cut to the first {config.samples / config.rate:g} s, which is all that the model takes"
            audio = audio[: config.samples]
        if config.normalise:
            audio = (audio - audio.mean()) / np.sqrt(audio.var() + np.float32(1e-7))
        if self._mel:
            has_audio = np.arange(0, config.samples, config.hop) < len(audio)
            return Row({self.feeds: self._mel.of_clip(audio), MASK: has_audio}, note=note)
        return Row({self.feeds: audio, MASK: np.broadcast_to(np.int64(1), audio.shape)})

    @property
    def has_windows(self) -> bool:
        return self._mel is not None and not self.preprocessing.normalise

    @functools.cached_property
    def voice_detector(self) -> Any:
        """None if the bundle has none."""
        return open_detector(self._vad_model) if self._vad_model.is_file() else None

    def clip(self, blocks: Iterable[Array]) -> Array | None:
        """The whole audio, or None if it is longer than a window. No more than that is read."""
        read, length = [], 0
        for block in blocks:
            read.append(block)
            if (length := length + len(block)) > self.preprocessing.samples:
                return None
        return np.concatenate(read)

    def windows(self, blocks: Callable[[], Iterable[Array]]) -> Windows:
        assert self._mel is not None
        return Windows(self._mel, blocks, self.clip(blocks()))

    def blocks(self, item: Any) -> Iterator[Array]:
        if isinstance(item, str | os.PathLike):
            return filter(len, read_audio_blocks(existing_file(item, "audio"), self.preprocessing.rate))
        audio = as_audio(item, self.preprocessing.rate)
        samples = self.preprocessing.samples
        return (audio[start : start + samples] for start in range(0, len(audio), samples))
