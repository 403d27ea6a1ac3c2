"""A model's latency, as the sum of its kernels' times in a device profile."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Literal, TypeAlias

import numpy as np

from modelport.latency.kernel import RUN, Kernel
from modelport.latency.profile import DeviceProfile, Table
from modelport.latency.reference import Pace
from modelport.latency.regressor import Compiled
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array

Method: TypeAlias = Literal["regressor", "table"]

_NEIGHBOURS = 3
_OUTSIDE = 4.0  # A kernel with this many times the work of any that was timed is an extrapolation.
_OUTSIDE_SPREAD, _SIMILAR_SPREAD, _UNKNOWN_SPREAD = 1.3, 2.0, 20.0
_UNKNOWN_SHARE = 0.1  # What an unknown operator does cannot be told from its tensors, however small they are.
_FOR_UNKNOWN = ("Sigmoid", "Tanh", "Arithmetic", "Relu")


@dataclass(frozen=True)
class KernelTime:
    """`basis` is `regressor`, `table` (an exact row), `neighbours`, `similar` (another kind's rows) or `unknown`."""

    name: str
    op: str
    kind: str
    latency_ms: float
    low_ms: float
    high_ms: float
    basis: str


@dataclass(frozen=True)
class Prediction:
    """`unknown` names the operators that the profile lacks. `scale` is the total over that at the usual pace.

    `artifact` names the candidate that it is for.
    """

    latency_ms: float
    low_ms: float
    high_ms: float
    kernels: tuple[KernelTime, ...]
    unknown: tuple[str, ...]
    warnings: tuple[str, ...]
    scale: float
    artifact: str = "onnx-fp32"

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, ensure_ascii=False)


class _Kind:
    def __init__(self, table: Table) -> None:
        self.columns, (sizes, self._ms) = table.columns, table.arrays()
        self.most_work = float(sizes["work"].max())
        self._regressor = table.regressor and Compiled(table.regressor)
        points = np.stack(list(sizes.values()), 1)
        self._exact = dict(zip(map(tuple, points.tolist()), self._ms.tolist(), strict=True))
        self._points = np.log1p(points).astype(np.float32)
        self._lengths = np.square(self._points).sum(1)
        self._rates = np.log(self._ms / _amount(sizes["work"]))

    def times(self, points: Array, method: Method) -> tuple[Array, list[str]]:
        sizes = dict(zip(self.columns, points.T, strict=True))
        if method == "regressor" and self._regressor:
            ms, basis = self._regressor(sizes), "regressor"
        else:
            ms, basis = self._interpolate(points) * _amount(sizes["work"]), "neighbours"
        # A calibrated row is one noisy timing, among thousands that the regressor has averaged.
        if basis == "regressor" and sizes["footprint"].any():
            return ms, [basis] * len(ms)
        exact = [self._exact.get(tuple(point)) for point in points.tolist()]
        times = [time if hit is None else hit for time, hit in zip(ms.tolist(), exact, strict=True)]
        return np.array(times), [basis if hit is None else "table" for hit in exact]

    def _interpolate(self, points: Array) -> Array:
        """The time for a unit of work of the nearest rows, by the logarithms of their sizes."""
        asked, count = np.log1p(points).astype(np.float32), min(_NEIGHBOURS, len(self._points))
        distances = np.maximum(np.square(asked).sum(1)[:, None] - 2 * asked @ self._points.T + self._lengths, 1e-3)
        nearest = np.argpartition(distances, count - 1, 1)[:, :count]
        weights = 1 / np.take_along_axis(distances, nearest, 1)
        return np.asarray(np.exp((weights * self._rates[nearest]).sum(1) / weights.sum(1)))


def _amount(work: Array) -> Array:
    return work + 2000  # About what a kernel's call costs.


class Estimator:
    def __init__(self, profile: DeviceProfile) -> None:
        self.profile = profile
        self._kinds = {kind: _Kind(table) for kind, table in profile.tables.items()}

    def predict(self, kernels: Sequence[Kernel], method: Method = "regressor", pace: Pace | None = None) -> Prediction:
        """With no `pace`, it is at the device's usual one, and the interval takes in the device's drift."""
        kernels = [each for each in kernels if each.kind != RUN or RUN in self._kinds]
        ms, bases = self.times(kernels, method, pace)
        scale = float(ms.sum() / self.times(kernels, method)[0].sum()) if pace else 1.0
        spread = 1 + (self.profile.error if pace else max(self.profile.error, self.profile.unscaled_error))
        doubts = np.array([self._doubt(kernel, basis) for kernel, basis in zip(kernels, bases, strict=True)])
        lows, highs = ms / doubts / spread, ms * doubts * spread
        unknown = tuple(sorted({each.op for each, basis in zip(kernels, bases, strict=True) if basis == "unknown"}))
        notes = {
            "has no timing of {}: their times are guesses, and the interval is wider": unknown,
            "has no timing of {}, and those of a similar kind stand in": {
                each.kind for each, basis in zip(kernels, bases, strict=True) if basis == "similar"
            },
        }
        warnings = [f"The profile {text.format(', '.join(sorted(names)))}." for text, names in notes.items() if names]
        if unsure := sorted({each.op for each in kernels if each.doubt}):
            warnings.append(f"Some sizes in {', '.join(unsure[:8])} depend on the data, so the interval is wider.")
        rows = zip(kernels, ms.tolist(), lows.tolist(), highs.tolist(), bases, strict=True)
        return Prediction(
            float(ms.sum()),
            float(lows.sum()),
            float(highs.sum() + ms.sum() * _UNKNOWN_SHARE * bool(unknown or unsure)),
            tuple(KernelTime(row[0].name, row[0].op, row[0].kind, *row[1:]) for row in rows),
            unknown,
            tuple(warnings),
            scale,
        )

    def times(
        self, kernels: Sequence[Kernel], method: Method = "regressor", pace: Pace | None = None
    ) -> tuple[Array, list[str]]:
        """Each kernel's milliseconds, and what they rest on."""
        pace = pace or self.profile.pace
        moment, unit = (pace.sizes(), pace.unit) if pace else ({}, 1.0)
        by_kind, ms, bases = defaultdict[str, list[int]](list), np.zeros(len(kernels)), [""] * len(kernels)
        for index, kernel in enumerate(kernels):
            by_kind[kernel.kind].append(index)
        for name, indices in by_kind.items():
            found, basis = self._find(name)
            kind = self._kinds[found]
            sizes = [_as_sweep(kernels[i]) if basis == "unknown" else kernels[i].sizes for i in indices]
            points = np.array([[*map(each.get, kind.columns, repeat(0))] for each in sizes], np.float64)
            points = np.where(points, points, [moment.get(column, 0) for column in kind.columns])
            times, own = kind.times(points, method)
            ms[indices] = unit * times
            for index, source in zip(indices, own, strict=True):
                bases[index] = basis or source
        return ms, bases

    def _find(self, name: str) -> tuple[str, str | None]:
        if name in self._kinds:
            return name, None
        family, _, variant = name.partition(".")
        for other in (family, *_RELATIVES.get(family, ())):
            kin = [kind for kind in self._kinds if kind.partition(".")[0] == other]
            if kin:
                return max(
                    kin, key=lambda kind: (kind.partition(".")[2] == variant, len(self.profile.tables[kind].rows))
                ), "similar"
        sweeps = [*(kind for kind in _FOR_UNKNOWN if kind in self._kinds), *self._kinds]
        if not sweeps:
            raise InputError("The profile has no timings. Run modelport latency calibrate for longer.")
        return next((kind for kind in sweeps if "run" in self._kinds[kind].columns), sweeps[0]), "unknown"

    def _doubt(self, kernel: Kernel, basis: str) -> float:
        if basis == "unknown" or kernel.doubt:
            return _UNKNOWN_SPREAD
        if basis == "similar":
            return _SIMILAR_SPREAD
        return _OUTSIDE_SPREAD if kernel.sizes["work"] > _OUTSIDE * self._kinds[kernel.kind].most_work else 1.0


_RELATIVES = {
    "BlockedConv": ("Conv",),
    "Conv": ("BlockedConv",),
    "QLinearConv": ("BlockedConv", "Conv"),
    "IntegerMatMul": ("MatMul",),
    "LSTM": ("GRU",),
    "GRU": ("LSTM",),
    "RNN": ("GRU", "LSTM"),
    "DynamicQuantizeLSTM": ("LSTM",),
    "BlockedResize": ("Resize",),
    **{f"Blocked{pool}": (pool,) for pool in ("MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool")},
    "OwnDirect": ("OwnPointwise", "OwnProduct"),
    "OwnPointwise": ("OwnProduct", "OwnDirect"),
    "OwnProduct": ("OwnPointwise",),
    "OwnConvolution": ("OwnDirect",),
    "OwnWinograd": ("OwnDirect",),
    "OwnClearPadding": ("OwnChain",),
    "OwnLstm": ("OwnGru",),
    "OwnGru": ("OwnLstm",),
    "GlobalMaxPool": ("GlobalAveragePool",),
}


def _as_sweep(kernel: Kernel) -> dict[str, int]:
    """As one pass of a transcendental function over all that it reads and writes."""
    sizes = kernel.sizes
    count = max(sizes["work"] // 64, (sizes["read"] + sizes["written"] + sizes["weights"]) // 8, 1)
    return sizes | {"work": count, "read": 4 * count, "written": 4 * count, "run": count, "moves": 1, "weights": 0}
