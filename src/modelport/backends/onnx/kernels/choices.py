"""The ways to run one layer on this CPU, each with an estimate of its time and of the noise that it adds."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modelport.backends.onnx.kernels.fused import FusedLayer
from modelport.backends.onnx.kernels.operators import SQUARE, Arithmetic
from modelport.backends.onnx.kernels.packing import INT16_LENGTH
from modelport.backends.onnx.quantize.noise import NoiseModel, Smoothing, floored, reach_of
from modelport.backends.onnx.quantize.statistics import Activations
from modelport.build.quantize.blocks import set_scales
from modelport.build.quantize.mix import Choice, pareto_front
from modelport.build.quantize.rounding import RUN, weight_scales

# For each path, the time of a multiply-add over that of one in fp32, with int8 first. They follow from how many
# instructions each takes, and only rank the choices.
_VNNI = {Arithmetic.INT8: 0.25, Arithmetic.INT16: 0.5}
_TIMES = {
    "avx512-bf16": _VNNI | {Arithmetic.BF16: 0.5},
    "avx512-vnni": _VNNI,
    "avx-vnni": _VNNI,
    "avx512": {Arithmetic.INT8_BLOCKS: 0.56, Arithmetic.INT16: 0.95},
    "avx2": {Arithmetic.INT8_BLOCKS: 0.38, Arithmetic.INT16: 0.55},
    "neon-dot": {Arithmetic.INT8: 0.25},
    "portable": {Arithmetic.INT8_BLOCKS: 0.8},
}
_BYTE = 3.0  # The time to read a byte of weights from memory, in multiply-adds.
_TRANSFORM = 12.0  # What Winograd's method costs more than patches do, for each channel of a position.
_WINOGRAD_NOISE = 13.0  # Over that of patches: 117 times as much, but of rows that are a ninth as long.
_BF16_NOISE = 2 * 2.0**-16 / 5  # Of a product's power, from rounding both sides to eight bits.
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


def list_ways(layer: FusedLayer, seen: Activations | None, path: str) -> list[Choice[Way]]:
    """The ways to run a layer, from the fastest to fp32, each quieter than the one before."""

    def time(share: float, item_bytes: int) -> float:
        arithmetic, reading = share * (seen.rows_per_call if seen else 1), _BYTE * item_bytes
        return float(np.hypot(arithmetic, reading)) * layer.inputs * layer.columns

    choices: list[Choice[Way]] = [Choice(None, time(1, 4))]
    if seen is not None:
        estimate = _Noise(layer, seen)
        for arithmetic, share in _TIMES[path].items():
            way, noise = estimate.best_way(arithmetic)
            choices.append(Choice(way, time(share, arithmetic.item_bytes), noise, arithmetic.precision))
            if arithmetic is Arithmetic.INT16 and layer.suits_winograd:
                side = seen.rows_per_call**0.5
                points = 36 * np.ceil(side / SQUARE) ** 2 / (9 * seen.rows_per_call)  # For each tap of a position.
                transforms = _TRANSFORM * (layer.inputs / 9 + layer.columns) / (layer.inputs * layer.columns)
                in_squares = time(share * points + transforms, 4 * arithmetic.item_bytes)
                choices.append(Choice(Way(arithmetic, is_winograd=True), in_squares, _WINOGRAD_NOISE * noise, "int16"))
    return pareto_front(choices)


def best_smoothing(layer: FusedLayer, seen: Activations, arithmetic: Arithmetic) -> Smoothing | None:
    return _Noise(layer, seen).best_way(arithmetic)[0].smoothing


class _Noise(NoiseModel):
    """The noise model of the kernels, which give each row a scale and a zero point."""

    def __init__(self, layer: FusedLayer, seen: Activations) -> None:
        super().__init__(layer.weight(), seen, columns=96, rows=64)
        self._seen = seen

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
        low, high, norm = self._seen.low.min(0), self._seen.high.max(0), floored(np.sqrt(self.energy))
        for shift in (None, self.mean):
            reach = reach_of(low, high, shift)
            yield from (Smoothing((reach**-a * norm**b).astype(np.float32), shift) for a, b in _EXPONENTS)

    def _in_int8(self, smoothing: Smoothing, arithmetic: Arithmetic) -> float:
        """The rows are really rounded: the zeros after a ReLU lose nothing, unless they are shifted."""
        rows = smoothing.apply(self.rows)
        above = rows - rows.min(1, keepdims=True)
        scale = above.max(1, keepdims=True) / 255 + np.float32(1e-30)
        errors = self.importance @ np.square(np.rint(above / scale) * scale - above)
        weight = smoothing.offset(self.weight)
        if arithmetic is Arithmetic.INT8:
            squared_scales = np.square(weight_scales(weight, False)).mean()
        else:
            squared_scales = np.square(set_scales(weight)).mean((1, 2)).repeat(RUN)[: len(weight)]
        return self.noise(smoothing, errors, squared_scales)
