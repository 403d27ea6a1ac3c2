"""Sound to tensors, with NumPy and soundfile alone."""

from __future__ import annotations

import os
import reprlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modelport.core.errors import InputError
from modelport.core.tensors import Array
from modelport.samples.audio import read_audio, resampled
from modelport.tasks.pictures import existing_file
from modelport.tasks.record import SoundSteps
from modelport.tasks.rows import MASK, Row

_MEL_RANGE = 8.0  # In powers of ten below the loudest value.


def as_sound(item: Any, rate: int) -> Array:
    """Mono float32 at `rate`, from a path, an array at that rate, or a dict as transformers' pipelines take it."""
    if isinstance(item, str | os.PathLike):
        return read_audio(existing_file(item, "sound"), rate)
    own_rate = rate
    if isinstance(item, dict) and "sampling_rate" in item:
        own_rate, item = item["sampling_rate"], item.get("raw", item.get("array"))
    array = np.asarray(item) if hasattr(item, "shape") else None
    if array is None or array.ndim != 1 or not array.size or array.dtype.kind != "f":
        given = reprlib.repr(item) if array is None else f"{array.dtype}{list(array.shape)}"
        raise InputError(f"This model takes sound: a path, or floats along one axis at {rate} Hz. It got {given}.")
    if not np.isfinite(array).all() or not (isinstance(own_rate, int | np.integer) and own_rate > 0):
        raise InputError("A sound must be finite, and its sampling_rate a positive whole number.")
    return resampled(array.astype(np.float32, copy=False), int(own_rate), rate)


class SoundReader:
    def __init__(self, steps: SoundSteps, filters: Path, feeds: str) -> None:
        self._steps, self._feeds = steps, feeds
        self._filters = np.load(filters, allow_pickle=False) if steps.frame else np.empty(0)

    def read(self, items: Sequence[Any]) -> list[Row]:
        return [self._row(as_sound(item, self._steps.rate)) for item in items]

    def _row(self, sound: Array) -> Row:
        steps, note = self._steps, None
        if steps.frame and len(sound) > steps.samples:
            note = f"was cut to the first {steps.samples / steps.rate:g} s, which is all that the model hears"
            sound = sound[: steps.samples]
        if steps.normalise:
            sound = (sound - sound.mean()) / np.sqrt(sound.var() + np.float32(1e-7))
        if steps.frame:
            heard = np.arange(0, steps.samples, steps.hop) < len(sound)
            return Row({self._feeds: self._log_mel(sound, steps.frame), MASK: heard}, note=note)
        return Row({self._feeds: sound, MASK: np.broadcast_to(np.int64(1), sound.shape)})

    def _log_mel(self, sound: Array, frame: int) -> Array:
        steps = self._steps
        padded = np.pad(np.pad(sound, (0, steps.samples - len(sound))), frame // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, frame)[:: steps.hop][:-1]
        spectra = np.fft.rfft(frames * np.hanning(frame + 1)[:-1].astype(np.float32))
        # Not `@`: BLAS's threads would go on spinning while the model runs.
        bands = np.einsum("bk,tk->bt", self._filters, np.square(spectra.real) + np.square(spectra.imag))
        levels = np.log10(np.maximum(bands, 1e-10))
        scaled: Array = np.maximum(levels, levels.max() - _MEL_RANGE) / 4 + 1
        return scaled.astype(np.float32)
