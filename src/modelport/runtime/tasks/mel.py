"""Log-mel spectrograms, of a clip or of a recording that comes in blocks."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array

_RANGE = 8.0  # In powers of ten below the loudest value.
_SILENCE = -10.0


class Mel:
    """`filters` are [bands, bins]. Each reads only a few bins, so they are applied as such."""

    def __init__(self, filters: Array, frame: int, hop: int, samples: int) -> None:
        self.frame, self.hop, self.samples, self.bands = frame, hop, samples, len(filters)
        self._window = np.hanning(frame + 1)[:-1].astype(np.float32)
        bands, self._bins = np.nonzero((filters != 0) | (np.arange(filters.shape[1]) == filters.argmax(1)[:, None]))
        self._weights, self._starts = filters[bands, self._bins], np.searchsorted(bands, np.arange(len(filters)))

    def _levels(self, padded: Array, count: int) -> Array:
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.frame)[:: self.hop][:count]
        spectra = np.fft.rfft(frames * self._window)
        power = (np.square(spectra.real) + np.square(spectra.imag))[:, self._bins] * self._weights
        levels: Array = np.log10(np.maximum(np.add.reduceat(power, self._starts, 1), 10**_SILENCE)).T
        return levels

    def of_clip(self, audio: Array) -> Array:
        """The log-mel spectrogram of a clip, padded with silence to the whole window."""
        padded = np.pad(np.pad(audio, (0, self.samples - len(audio))), self.frame // 2, "reflect")
        levels = np.full((self.bands, self.samples // self.hop), _SILENCE, np.float32)
        audio_frames = min(levels.shape[1], (len(audio) + self.frame) // self.hop + 1)
        levels[:, :audio_frames] = self._levels(padded, audio_frames)
        return _scaled(levels, levels.max())

    def in_blocks(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """The spectrogram in blocks, not yet scaled. The recording is longer than a frame."""
        held, samples, frames, edge = np.empty(0, np.float32), 0, 0, self.frame // 2
        for block in blocks:
            check_wanted()
            held = np.concatenate([held, block if samples else np.pad(block, (edge, 0), "reflect")])
            samples += len(block)
            if (count := (len(held) - self.frame) // self.hop) > 0:
                yield self._levels(held, count)
                held, frames = held[count * self.hop :], frames + count
        yield self._levels(np.pad(held, (0, edge), "reflect"), samples // self.hop - frames)


def _scaled(levels: Array, loudest: float) -> Array:
    return (np.maximum(levels, loudest - _RANGE) / 4 + 1).astype(np.float32, copy=False)


class Windows:
    """The features of one recording, which `blocks` reads from its start each time.

    The scale depends on its loudest moment, so a long recording is read twice.
    """

    def __init__(self, mel: Mel, blocks: Callable[[], Iterable[Array]], clip: Array | None) -> None:
        self._width, self._first, self.is_clip = mel.samples // mel.hop, 0, clip is not None
        if clip is not None:
            self._rest, self._held, self._frames_read = iter(list[Array]()), mel.of_clip(clip), -(-len(clip) // mel.hop)
            return
        loudest = max(float(levels.max()) for levels in mel.in_blocks(blocks()))
        self._rest = (_scaled(levels, loudest) for levels in mel.in_blocks(blocks()))
        self._held, self._frames_read = np.empty((mel.bands, 0), np.float32), 0

    @property
    def frames_read(self) -> int:
        """The number of frames read so far."""
        return self._frames_read

    def at(self, frame: int) -> tuple[Array, int] | None:
        """The window that begins at this frame, and how many of its frames have audio. It cannot go back."""
        while self._frames_read < frame + self._width and (more := next(self._rest, None)) is not None:
            self._held, self._frames_read = np.concatenate([self._held, more], 1), self._frames_read + more.shape[1]
        if frame >= self._frames_read:
            return None
        self._held, self._first = self._held[:, frame - self._first :], frame
        window = self._held[:, : self._width]
        return np.pad(window, [(0, 0), (0, self._width - window.shape[1])]), min(self._width, self._frames_read - frame)
