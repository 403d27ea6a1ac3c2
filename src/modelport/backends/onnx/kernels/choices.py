"""The ways to run one layer on this CPU, each with an estimate of its time and of the noise that it adds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modelport.backends.onnx.kernels.fused import FusedLayer
from modelport.backends.onnx.kernels.operators import PANEL, SQUARE, TAPS_TO_POINTS, Arithmetic
from modelport.backends.onnx.kernels.packing import INT16_LENGTH
from modelport.backends.onnx.quantize.noise import NoiseModel, Smoothing, floored, reach_of
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.build.quantize.blocks import set_scales
from modelport.build.quantize.mix import Choice, pareto_front
from modelport.build.quantize.rounding import RUN, weight_scales
from modelport.runtime.core.tensors import Array

# For each path, the time of a multiply-add over that of one in fp32, with int8 first. They follow from how many
# instructions each takes, and only rank the choices.
_VNNI = {Arithmetic.INT8: 0.25, Arithmetic.INT16: 0.5}
_TIMES = {
    "avx512-bf16": _VNNI | {Arithmetic.BF16: 0.5},
    "avx512-vnni": _VNNI,
    "avx-vnni": _VNNI,
    "avx512": {Arithmetic.INT8_BLOCKS: 0.56, Arithmetic.INT16: 0.95},
    "avx2": {Arithmetic.INT8_BLOCKS: 0.38, Arithmetic.INT16: 0.55},
    "neon-i8mm": {Arithmetic.INT8: 0.17},
    "neon-dot": {Arithmetic.INT8: 0.25},
    "portable": {Arithmetic.INT8_BLOCKS: 0.8},
}
KNOWN_PATHS = tuple(_TIMES)
_BYTE = 3.0  # The time to read a byte of weights from memory, in multiply-adds.
_CACHED_BYTE = 0.8  # The same from a cache, where a recurrent layer's weights stay from step to step.
# In multiply-adds, what a layer with chains pays for each channel that it rounds and for each sum that it scales, by
# the bytes of a number; and what Winograd's method pays for each channel of a position, on either side.
_ROUNDING, _SCALING, _TRANSFORM = {4: 0, 2: 8, 1: 11}, {4: 0, 2: 2, 1: 6}, 32
_HALO = 1.4  # A band's pixels over those that its positions stand for.
_PADDED = 3  # How much longer a pixel takes if its channels have to be padded.
_BAND_NOISE = 5.0  # Of int16 with one scale for a band, over that with one for each patch.
_WINOGRAD_NOISE = 13.0  # Over that of patches: 117 times as much, but of rows that are a ninth as long.
_BF16_NOISE = 2 * 2.0**-16 / 5  # Of a product's power, from rounding both sides to eight bits.
_USUAL_ROWS = 256
_EXPONENTS = ((0.25, 0.25), (0.5, 0.5), (0.5, 0.0), (0.75, 0.25))


@dataclass(frozen=True, eq=False)
class Way:
    arithmetic: Arithmetic
    smoothing: Smoothing | None = None
    is_winograd: bool = False


def int8_on(path: str) -> Arithmetic:
    return next(iter(_TIMES[path]))


def fastest_wide_on(path: str) -> Arithmetic:
    """The fastest arithmetic whose noise hardly counts."""
    return Arithmetic.INT16 if Arithmetic.INT16 in _TIMES[path] else Arithmetic.FP32


def list_ways(layer: FusedLayer, seen: Activations | None, path: str, with_int8: bool = True) -> list[Choice[Way]]:
    """The ways to run a layer, from the fastest to fp32, each quieter than the one before."""
    rows = seen.rows_per_call if seen else 1
    choices: list[Choice[Way]] = [Choice(None, _time(layer, rows, Arithmetic.FP32, 1))]
    if seen is None:
        return choices
    estimate = _Noise(layer, seen)
    for arithmetic, share in _TIMES[path].items():
        if arithmetic.rounds_rows_to_bytes and not with_int8:
            continue
        way, noise = estimate.best_way(arithmetic)
        if arithmetic is Arithmetic.INT16 and layer.suits_winograd:
            in_squares = _time_in_squares(layer, rows, share)
            choices.append(
                Choice(Way(arithmetic, is_winograd=True), in_squares, _WINOGRAD_NOISE * noise, "int16", "winograd")
            )
        noise *= _BAND_NOISE if arithmetic is Arithmetic.INT16 and layer.is_banded else 1
        choices.append(Choice(way, _time(layer, rows, arithmetic, share), noise, arithmetic.precision))
    return pareto_front(choices)


def fastest_way(layer: FusedLayer, path: str, with_int8: bool = True) -> Choice[Way]:
    """For a draft: whatever its noise, and before anything is known of the layer's input."""
    choices: list[Choice[Way]] = [Choice(None, _time(layer, _USUAL_ROWS, Arithmetic.FP32, 1))]
    for arithmetic, share in _TIMES[path].items():
        if arithmetic.rounds_rows_to_bytes and not with_int8:
            continue
        choices.append(Choice(Way(arithmetic), _time(layer, _USUAL_ROWS, arithmetic, share), 0, arithmetic.precision))
        if arithmetic is Arithmetic.INT16 and layer.suits_winograd:
            in_squares = _time_in_squares(layer, _USUAL_ROWS, share)
            choices.append(Choice(Way(arithmetic, is_winograd=True), in_squares, 0, "int16", "winograd"))
    return min(choices, key=lambda choice: choice.time)


def _padded(size: int, unit: int) -> int:
    return size + -size % unit


def _time(layer: FusedLayer, rows: float, arithmetic: Arithmetic, share: float) -> float:
    """For one call, in multiply-adds of fp32."""
    weights, size = layer.inputs * layer.columns, arithmetic.item_bytes
    if layer.recurrence:
        return rows * weights / layer.recurrence.directions * math.hypot(share, _CACHED_BYTE * size)
    if not layer.chains:
        return math.hypot(share * rows, _BYTE * size) * weights
    channels = layer.inputs // layer.taps
    inputs = layer.taps * _padded(channels, arithmetic.run_channels)
    products = _padded(inputs, RUN if arithmetic is Arithmetic.INT8_BLOCKS else 1) * _padded(layer.columns, PANEL // 2)
    rounded = inputs / layer.taps * (math.prod(layer.window.strides) * _HALO if layer.window else 1)
    rounded *= _PADDED if layer.window and inputs > layer.inputs else 1
    around = _ROUNDING[size] * rounded + _SCALING[size] * layer.columns
    return math.hypot(share * rows * products, _BYTE * size * weights) + rows * around


def _time_in_squares(layer: FusedLayer, rows: float, share: float) -> float:
    side, channels, columns = math.ceil(math.sqrt(rows) / SQUARE), layer.inputs // 9, _padded(layer.columns, PANEL)
    squares = side * side
    products = math.hypot(share * squares, _BYTE * 2) * len(TAPS_TO_POINTS) * _padded(channels, 8) * columns
    return products + squares * SQUARE * SQUARE * _TRANSFORM * (max(channels, PANEL) + columns)


def best_smoothing(layer: FusedLayer, seen: Activations, arithmetic: Arithmetic) -> Smoothing | None:
    return _Noise(layer, seen).best_way(arithmetic)[0].smoothing


class _Noise(NoiseModel):
    """The noise model of the kernels, which give each row, or each band of patches, a scale and a zero point."""

    def __init__(self, layer: FusedLayer, seen: Activations) -> None:
        super().__init__(layer.weight(), seen, columns=96, rows=64)
        self._seen, self._is_banded = seen, layer.is_banded
        self._taps = layer.taps if layer.is_banded else 1  # That share their channels' gains.

    def best_way(self, arithmetic: Arithmetic) -> tuple[Way, float]:
        power = self.importance @ np.square(self.rows)
        if arithmetic is Arithmetic.BF16:
            return Way(arithmetic), float(_BF16_NOISE * power @ self.energy)
        if arithmetic is Arithmetic.INT16:
            return Way(arithmetic), float(2 * power.sum() * self.energy.sum() / INT16_LENGTH**2 / 12)
        noises = {smoothing: self._in_int8(smoothing, arithmetic) for smoothing in self._smoothings()}
        best = min(noises, key=noises.__getitem__)
        return Way(arithmetic, best), noises[best]

    def _smoothings(self) -> Iterator[Smoothing]:
        yield Smoothing()
        low, high, norm = self._seen.low.min(0), self._seen.high.max(0), floored(np.sqrt(self._shared(self.energy)))
        for shift in (None, self._shared(self.mean)):
            reach = reach_of(low, high, shift)
            yield from (Smoothing((reach**-a * norm**b).astype(np.float32), shift) for a, b in _EXPONENTS)

    def _shared(self, by_input: Array) -> Array:
        return np.tile(by_input.reshape(self._taps, -1).mean(0), self._taps)

    def _in_int8(self, smoothing: Smoothing, arithmetic: Arithmetic) -> float:
        """The rows are really rounded: the zeros after a ReLU lose nothing, unless they are shifted."""
        rows = smoothing.apply(self.rows)
        axis = None if self._is_banded else 1
        above = rows - rows.min(axis, keepdims=True)
        scale = above.max(axis, keepdims=True) / 255 + np.float32(1e-30)
        errors = self.importance @ np.square(np.rint(above / scale) * scale - above)
        weight = smoothing.offset(self.weight)
        if arithmetic is Arithmetic.INT8:
            squared_scales = np.square(weight_scales(weight, False)).mean()
        else:
            squared_scales = np.square(set_scales(weight)).mean((1, 2)).repeat(RUN)[: len(weight)]
        return self.noise(smoothing, errors, squared_scales)
