"""Estimate the noise that quantizing a layer adds, and the SmoothQuant-style scaling that lessens it."""

from dataclasses import dataclass

import numpy as np

from modelport.backends.onnx.quantize.statistics import Activations
from modelport.runtime.core.tensors import Array

_COMPENSATED = 0.5  # The share of the weights' rounding noise that GPTQ-style rounding leaves.


@dataclass(frozen=True, eq=False)
class Smoothing:
    """SmoothQuant-style scaling: the input becomes (x - shift) · gain, and the weights make up for it.

    A channel whose gain is 0 is an outlier, and goes through a narrow float product instead.
    """

    gain: Array | None = None
    shift: Array | None = None

    def apply(self, rows: Array) -> Array:
        rows = rows if self.shift is None else rows - self.shift
        return rows if self.gain is None else rows * self.gain

    def offset(self, weight: Array) -> Array:
        if self.gain is None:
            return weight
        inverse = np.divide(1, self.gain, out=np.zeros_like(self.gain), where=self.gain != 0)
        scaled: Array = weight * inverse[:, None]
        return scaled

    @property
    def outliers(self) -> Array:
        return np.empty(0, np.int64) if self.gain is None else np.flatnonzero(self.gain == 0)


class NoiseModel:
    """Rounding errors are taken as uniform and independent, so an output's noise follows from their sizes alone.

    It keeps about so many `columns` of the weights and `rows` of the inputs. `energy` is each input channel's weights'.
    """

    def __init__(self, weight: Array, seen: Activations, columns: int, rows: int) -> None:
        self.weight = np.ascontiguousarray(weight[:, :: max(1, weight.shape[1] // columns)])
        self.energy = np.einsum("ij,ij->i", weight, weight) / weight.shape[1]
        every = max(1, len(seen.sample) // rows)
        self.rows, self.importance = seen.sample[::every], seen.importance[::every] / seen.importance[::every].sum()
        self.mean = seen.importance @ seen.sample
        self._variance = seen.importance @ np.square(seen.sample - self.mean)

    def noise(self, smoothing: Smoothing, input_errors: Array, squared_scales: Array | float) -> float:
        """An output's mean squared error, from each smoothed input channel's, and from the weights' scales."""
        of_inputs = input_errors @ smoothing.offset(smoothing.offset(self.energy[:, None]))[:, 0]
        variance = self._variance if smoothing.gain is None else self._variance * smoothing.gain**2
        return float(of_inputs + _COMPENSATED * (variance * squared_scales).sum() / 12)


def reach_of(low: Array, high: Array, shift: Array | None) -> Array:
    """How far each channel goes from zero, once it is shifted."""
    return floored(np.maximum(high, -low) if shift is None else np.maximum(high - shift, shift - low))


def floored(values: Array) -> Array:
    """Relative to the median. A channel that was quiet in calibration may not stay so, and must not be blown up."""
    typical = float(np.median(values)) or float(values.max()) or 1.0
    relative: Array = np.maximum(values / typical, 0.5)
    return relative
