"""One float output's error against its signal: pooled, for each band of channels, and for each row."""

import math

import numpy as np

from modelport.build.reference.outputs.channels import ChannelTally
from modelport.build.reference.outputs.statistics import OutputStatistics, channel_weights
from modelport.runtime.core.tensors import Array
from modelport.runtime.core.tolerance import MAX_SNR_DB, decibels

_MANY_VALUES = 32  # A row with fewer can lie near the usual answer by chance, without being quiet.
_QUIETEST = 1e-5  # Of the usual row's power. Silence has no SNR of its own.


class NoiseTally:
    def __init__(self, stats: OutputStatistics) -> None:
        self._stats = stats
        bands = len(stats.variances) + 1  # The last is for the channels that hardly move.
        self._signal, self._noise, self._counts = np.zeros(bands), np.zeros(bands), np.zeros(bands)
        self._rows: list[Array] = []
        self.names: list[str] = []
        self._power = self.max_error = 0.0
        self._channels = [ChannelTally(each) for each in stats.channels]

    def add(self, expected: Array, got: Array, data: Array, name: str) -> None:
        """The arrays are rows, and `data` says which of their values count."""
        stats = self._stats
        is_whole = bool(data.all())

        def counted(values: Array) -> Array:
            return values if is_whole else np.where(data, values, 0)

        def power(values: Array) -> Array:
            return self._by_channel(np.square(counted(values)))

        error = counted(np.abs(got - expected))
        if math.isnan(largest := float(error.max(initial=0))):
            error, largest = np.nan_to_num(error, nan=np.inf, posinf=np.inf), math.inf
        self.max_error = max(self.max_error, largest)
        squared_error, from_zero = np.square(error), power(expected)
        for tally in self._channels:
            tally.add(expected, squared_error, data)
        noise, counts = self._by_channel(squared_error), self._by_channel(data)
        bands = stats.bands if noise.shape[1] == len(stats.bands) else np.zeros(1, int)
        np.add.at(self._signal, bands, power(expected - _fitted(stats.mean, expected)).sum(0))
        np.add.at(self._noise, bands, noise.sum(0))
        np.add.at(self._counts, bands, counts.sum(0))
        self._power += float(from_zero.sum())

        weights = channel_weights(bands, stats.variances)
        values = counts.sum(1)
        level = counted(expected).reshape(len(data), -1).sum(1) / np.maximum(values, 1)
        centres = (_fitted(stats.median, expected), level.reshape(-1, *[1] * (data.ndim - 1)))
        powers = [noise @ weights, *(power(expected - centre) @ weights for centre in centres), from_zero @ weights]
        self._rows.append(np.stack([values, *(each / np.maximum(values, 1) for each in powers)], 1)[values > 0])
        self.names += [f"row {row + 1} of {name}" if len(data) > 1 else name for row in np.flatnonzero(values)]

    def _by_channel(self, values: Array) -> Array:
        """[rows, channels]. At a size that the samples did not have, the channels cannot be told apart."""
        axis = self._stats.axis
        if axis is None or axis >= values.ndim or values.shape[axis] != len(self._stats.bands):
            return np.asarray(values.reshape(len(values), 1, -1).sum(2))
        return np.asarray(values.sum(tuple(each for each in range(1, values.ndim) if each != axis)))

    @property
    def rms_error(self) -> float:
        return math.sqrt(self._noise.sum() / max(self._counts.sum(), 1))

    @property
    def rms_value(self) -> float:
        return math.sqrt(self._power / max(self._counts.sum(), 1))

    def worst_channel(self) -> tuple[float, str]:
        return min((tally.worst() for tally in self._channels), default=(MAX_SNR_DB, ""))

    @property
    def plain_snr_db(self) -> float:
        """The SNR against the values as they are, offset and all."""
        return decibels(self._power, self._noise.sum())

    def snr_db(self) -> tuple[float, str]:
        """The least of the whole output and of each band, and the words for which that is."""
        found = [(decibels(self._signal.sum(), self._noise.sum()), "")]
        if len(self._stats.variances) > 1:
            for band in np.flatnonzero(self._signal[:-1]).tolist():
                found.append((decibels(self._signal[band], self._noise[band]), self._describe(band)))
        return min(found)

    def _describe(self, band: int) -> str:
        channels = np.flatnonzero(self._stats.bands == band)
        listed = ", ".join(map(str, channels[:4])) + (f" and {len(channels) - 4} more" if len(channels) > 4 else "")
        return f" in channel{'s' * (len(channels) > 1)} {listed} of axis {self._stats.axis}"

    def row_shares(self) -> Array:
        """For each row, the power of its error over that of its signal."""
        values, noise, from_median, from_level, from_zero = np.concatenate([np.empty((0, 5)), *self._rows]).T
        stats, meaning = self._stats, self._stats.meaning
        if meaning.is_certain or (meaning.is_probability and not meaning.channels):
            return np.asarray(noise / np.maximum(from_median, 1.0))  # Scores have one scale in every row.
        usual = stats.usual_row
        few = np.maximum(from_median, usual)
        few = np.minimum(few, from_zero) if stats.is_magnitude else few
        signal = np.where(values < _MANY_VALUES, few, np.minimum(from_median, from_level))
        return np.asarray(noise / np.maximum(signal, _QUIETEST * usual))

    def share(self) -> float:
        """One figure for the noise in all bands and rows. Those of independent causes add up."""
        usual = (self._counts[:-1] * self._stats.variances)[self._counts[:-1] > 0]
        in_bands = self._noise[:-1][self._counts[:-1] > 0] / np.maximum(usual, 1e-300)
        return float(in_bands.mean() + self.row_shares().mean()) / 2 if len(in_bands) else 0.0


def _fitted(centre: Array, rows: Array) -> Array:
    """At a size that the samples did not have, only the overall level is known."""
    if centre.ndim != rows.ndim:
        return np.asarray(centre.mean())
    unfit = tuple(axis for axis, size in enumerate(centre.shape) if size not in (1, rows.shape[axis]))
    return np.asarray(centre.mean(unfit, keepdims=True))
