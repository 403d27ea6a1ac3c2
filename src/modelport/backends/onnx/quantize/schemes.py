"""The ways to run one layer in int8, each with an estimate of its time and of the noise that it adds."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from modelport.backends.onnx.graph.nodes import producer
from modelport.backends.onnx.quantize.layers import Layer
from modelport.backends.onnx.quantize.noise import NoiseModel, Smoothing, floored, reach_of
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.build.quantize.mix import Choice, pareto_front
from modelport.build.quantize.rounding import weight_scales
from modelport.runtime.core.tensors import Array

# Times are in float multiply-adds. They only rank schemes, so rough figures serve.
_OPERATOR = 250_000
_ELEMENT = 16
_GATHERED = 1000
_OUTLIERS = 16
_EXPONENTS = ((0.25, 0.25), (0.5, 0.5), (0.5, 0.0), (0.75, 0.25), (1.0, 0.0))
_TIME_PER_NOISE = 0.02  # Before anything is measured, a tenth of the noise is worth 5% of a layer's time.


@dataclass(frozen=True)
class Scheme:
    """`per_row` scales each token by itself, where otherwise the largest sets the scale for all."""

    smoothing: Smoothing
    per_row: bool = False

    @property
    def method(self) -> str:
        smoothing = self.smoothing
        parts = {
            "scaled": smoothing.gain is not None,
            "shifted": smoothing.shift is not None,
            "outliers": len(smoothing.outliers) > 0,
            "per row": self.per_row,
        }
        return ", ".join(name for name, is_used in parts.items() if is_used)


def list_choices(layer: Layer, seen: Activations | None, saturates: bool) -> list[Choice[Scheme]]:
    """The ways to run a layer, from the fastest to float, each quieter than the one before."""
    choices = [_in_float(layer, seen)]
    if seen is None:
        return choices
    rows, estimate = seen.rows_per_call, _Estimate(layer, seen, saturates)
    for smoothing in estimate.smoothings():
        for per_row in (False, True) if rows > 1 else (False,):
            time = _time(layer, rows, smoothing, per_row, saturates)
            scheme = Scheme(smoothing, per_row)
            choices.append(Choice(scheme, time, estimate.in_int8(smoothing, per_row), method=scheme.method))
    return pareto_front(choices)


def plainest_choice(layer: Layer, seen: Activations | None, saturates: bool) -> Choice[Scheme]:
    """The fastest way, whatever its noise."""
    in_float = _in_float(layer, seen)
    if seen is None:
        return in_float
    plain = Choice(Scheme(Smoothing()), _time(layer, seen.rows_per_call, Smoothing(), False, saturates))
    return plain if plain.time < in_float.time else in_float


def _in_float(layer: Layer, seen: Activations | None) -> Choice[Scheme]:
    return Choice(None, max(seen.rows_per_call if seen else 1, 4) * layer.inputs * layer.outputs)


def first_choice(choices: list[Choice[Scheme]]) -> Choice[Scheme]:
    """Int8 if it is faster, with the refinements that cost next to nothing."""
    return min(choices[:-1] or choices, key=lambda choice: choice.time * choice.noise**_TIME_PER_NOISE)


def _time(layer: Layer, rows: float, smoothing: Smoothing, per_row: bool, saturates: bool) -> float:
    def sweep(width: float) -> float:
        return _OPERATOR + _ELEMENT * rows * width

    width, outliers = layer.inputs / layer.taps, len(smoothing.outliers)
    # With few rows, a product is bound by reading its weights.
    time = (0.5 if saturates else 0.3) * max(rows, 4) * layer.inputs * layer.outputs + sweep(width)
    folds = producer(layer.rows, "LayerNormalization") and len(layer.rows.uses()) == len(layer.products)
    if outliers or not folds:
        time += sweep(width) * ((smoothing.gain is not None) + (smoothing.shift is not None))
    if outliers:
        time += rows * outliers * (layer.outputs + _GATHERED) + _OPERATOR + 2 * sweep(layer.outputs)
    if per_row:
        time += (2 + (layer.taps > 1)) * sweep(layer.inputs) + 2 * sweep(layer.outputs) + 3 * _OPERATOR
    return time


class _Estimate(NoiseModel):
    """The noise model of ONNX Runtime's operators, which take their scale from a tensor's or a row's range."""

    def __init__(self, layer: Layer, seen: Activations, saturates: bool) -> None:
        super().__init__(layer.weight(), seen, columns=256, rows=128)
        self._seen, self._saturates, self._taps = seen, saturates, layer.taps

    def smoothings(self) -> Iterator[Smoothing]:
        """No smoothing, and the best SmoothQuant-style gains with and without a shift and outliers."""
        yield Smoothing()
        low, high = self._by_channel(self._seen.low.min(0), np.min), self._by_channel(self._seen.high.max(0), np.max)
        centre = self._by_channel((self._seen.low + self._seen.high).mean(0) / 2, np.mean)
        norm = floored(np.sqrt(self._by_channel(self.energy, np.mean)))
        for shift in (None, centre):
            reach = reach_of(low, high, shift)
            masks = [np.ones_like(reach)]
            if (channels := len(reach) // self._taps) >= 8 * _OUTLIERS:
                worst = np.argsort((reach * norm)[:channels], kind="stable")[-_OUTLIERS:]
                masks.append(np.tile(np.isin(np.arange(channels), worst, invert=True), self._taps))
            for mask in masks:
                gains = [mask * reach**-a * norm**b for a, b in _EXPONENTS]
                options = [Smoothing(gain.astype(np.float32), shift) for gain in gains]
                yield min(options, key=lambda option: self.in_int8(option, per_row=False))
                yield min(options[:3], key=lambda option: self.in_int8(option, per_row=True))

    def in_int8(self, smoothing: Smoothing, per_row: bool) -> float:
        rows = smoothing.apply(self.rows)
        if per_row:
            reach = np.abs(rows).max(1, keepdims=True) + 1e-30
            span = (rows / reach).max(initial=0) - (rows / reach).min(initial=0)
            squared_span = self.importance @ np.square(span * reach[:, 0])
        else:
            low, high = smoothing.apply(self._seen.low), smoothing.apply(self._seen.high)
            squared_span = np.square(high.max(1, initial=0) - low.min(1, initial=0)).mean()
        # A channel that hardly leaves zero loses no more than it has.
        error = np.minimum(squared_span / 255**2 / 12, 4 * self.importance @ np.square(rows))
        squared_scales = np.square(weight_scales(smoothing.offset(self.weight), self._saturates)).mean()
        return self.noise(smoothing, error, squared_scales)

    def _by_channel(self, values: Array, pool: Callable[..., Array]) -> Array:
        """A convolution's input is smoothed before it is cut into patches, so all taps of a channel go alike."""
        return np.tile(pool(values.reshape(self._taps, -1), axis=0), self._taps)
