"""How close lossy outputs are to the source's, pooled over many calls."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from modelport.core.gate import Gate
from modelport.core.tensors import Array, Case, Tensors, is_float

MAX_SNR_DB = 200.0  # Stands for "identical", since JSON has no infinity.
NEAR_TIE = 0.1  # Top two scores closer than this share of the scores' standard deviation.


@dataclass(frozen=True)
class OutputFidelity:
    """`agreement` is of the arg-max for scores and of the values for integers; other outputs have none."""

    name: str
    snr_db: float | None = None
    max_error: float | None = None
    agreement: float | None = None


def without_fill(values: Array) -> Array:
    """True where a value is data: finite, and not a mask's fill such as -1e9, which would drown every error."""
    magnitude = np.abs(values)
    keep: Array = np.isfinite(magnitude)
    while (top := float(magnitude.max(where=keep, initial=0))) >= 9e3:
        rest = keep & (magnitude < 0.98 * top)
        if not 0 < float(magnitude.max(where=rest, initial=0)) < 0.02 * top:
            break
        keep = rest
    return keep


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_SNR_DB
    if signal == 0 or not math.isfinite(noise):
        return -MAX_SNR_DB
    return min(MAX_SNR_DB, 10 * math.log10(signal / noise))


def real_positions(inputs: Tensors, shape: tuple[int, ...]) -> Array:
    """False at the padding, for an output whose leading axes are `shape`, if some input is a mask of that shape."""
    for name, array in inputs.items():
        is_mask = array.dtype == bool or ("mask" in name.lower() and bool(np.isin(array, (0, 1)).all()))
        if array.shape == shape and len(shape) > 1 and is_mask:
            kept: Array = array.astype(bool)
            # A padding mask is true at the padding; an attention mask is true at the data.
            return ~kept if "pad" in name.lower() or not kept.any() else kept
    return np.ones(shape, bool)


class Fidelity:
    """Feed it each call with `add`; shapes must already match."""

    def __init__(self, gate: Gate) -> None:
        self._gate = gate
        self._signal: dict[str, float] = defaultdict(float)
        self._noise: dict[str, float] = defaultdict(float)
        self._worst: dict[str, float] = defaultdict(float)
        self._same: dict[str, list[Array]] = defaultdict(list)
        self._leads: dict[str, list[Array]] = defaultdict(list)
        self._moments: dict[str, Array] = defaultdict(lambda: np.zeros(3))
        self._names: dict[str, None] = {}

    def add(self, case: Case, outputs: Tensors) -> None:
        for name, expected in case.outputs.items():
            self._names[name] = None
            got = outputs[name]
            if not is_float(expected):
                self._same[name].append((expected == got).ravel())
                continue
            data = without_fill(expected)
            wide = expected[data].astype(np.result_type(expected, np.float64))
            error = np.nan_to_num(np.abs(got[data] - wide), nan=np.inf, posinf=np.inf)
            self._signal[name] += float(np.square(np.abs(wide)).sum())
            self._noise[name] += float(np.square(error).sum())
            self._worst[name] = max(self._worst[name], float(error.max(initial=0)))
            if self._gate.is_score(name) and expected.ndim and expected.shape[-1] > 1 and wide.size:
                top = np.partition(expected, -2, axis=-1)
                counted = real_positions(case.inputs, expected.shape[:-1])
                with np.errstate(invalid="ignore"):
                    self._leads[name].append(np.extract(counted, top[..., -1] - top[..., -2]))
                self._same[name].append(np.extract(counted, expected.argmax(-1) == got.argmax(-1)))
                self._moments[name] += wide.size, wide.sum(), np.square(wide).sum()

    def near_tie(self, name: str) -> float:
        """The lead below which a score's winner does not count. It is pooled: one row of two classes has no spread."""
        count, total, squares = self._moments[name]
        return NEAR_TIE * math.sqrt(max(squares / count - (total / count) ** 2, 0)) if count else 0.0

    def outputs(self) -> tuple[OutputFidelity, ...]:
        results = []
        for name in self._names:
            same = np.concatenate(self._same[name]) if self._same[name] else np.empty(0)
            if self._leads[name]:
                same = same[np.concatenate(self._leads[name]) > self.near_tie(name)]
            agreement = float(same.mean()) if same.size else None
            if name in self._signal:
                worst = self._worst[name] if math.isfinite(self._worst[name]) else None
                results.append(OutputFidelity(name, decibels(self._signal[name], self._noise[name]), worst, agreement))
            else:
                results.append(OutputFidelity(name, agreement=agreement))
        return tuple(results)

    def snr_db(self) -> float:
        """The worst float output's signal-to-noise ratio."""
        return min((output.snr_db for output in self.outputs() if output.snr_db is not None), default=MAX_SNR_DB)

    def shortfall(self) -> str | None:
        """Why the lossy gate is missed, or None if it is met."""
        gate = self._gate
        for output in self.outputs():
            if output.snr_db is not None and output.snr_db < gate.min_snr:
                return f'output "{output.name}" has {output.snr_db:.1f} dB SNR; the gate asks for {gate.min_snr:g}'
            if output.agreement is not None and output.agreement < gate.min_agreement:
                return (
                    f'output "{output.name}" agrees with the source on {output.agreement:.1%} of rows; '
                    f"the gate asks for {gate.min_agreement:.1%}"
                )
        return None
