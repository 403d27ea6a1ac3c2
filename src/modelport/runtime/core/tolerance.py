"""The comparison of one output with the source's."""

import math
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.channels import (
    Scale,
    Scales,
    channel_maxima,
    fits,
    least,
    ordinary_magnitudes,
    outlier_level,
)
from modelport.runtime.core.gate import RELATIVE_TOLERANCE, SCALE_TOLERANCE, Gate
from modelport.runtime.core.tensors import Array, Tensors, dtype_name, is_float

# A call whose output is all but zero (silence in, silence out) is scaled to this share of the usual output instead:
# what is then allowed is one float32 rounding step of the usual size.
QUIET = 1e-3
# Two float32 programs each err by about the noise, in different ways, and its measure is the largest of few draws.
NOISE_FACTOR = 4.0
# An error under this share of its channel's scale cannot hide a different answer.
SMALL_SHARE = 0.02
FILL_TOLERANCE = 0.01  # A fill in bf16 has three digits.
# As an output's noise: not even its shape is stable in the source.
ANY_SHAPE = np.array(np.nan)
MAX_SNR_DB = 200.0  # Stands for "identical", since JSON has no infinity.


@dataclass(frozen=True)
class Difference:
    """`error` and `allowed` are set when only values differ. `share` of the values do, and all if the form does."""

    text: str
    error: float | None = None
    allowed: float = 0.0
    share: float = 1.0


def largest_value(array: Array) -> float:
    return float(ordinary_magnitudes(array).max(initial=0)) if is_float(array) else 0.0


def scale_of(expected: Array, usual: Scale = (), quiet: float = QUIET) -> Array:
    """What each value's error is measured against: the largest value in this call, or in its channel if that is less.

    A channel counts with its `usual` largest value too, since in one call it may lie near zero by chance.
    """
    magnitude = ordinary_magnitudes(expected)
    overall = max(float(magnitude.max(initial=0)), quiet * float(usual[0]) if usual else 0.0)
    scales = [np.array(overall)]
    for known in usual[1:]:
        if fits(known.shape, expected.shape):
            own = np.maximum(known, channel_maxima(magnitude, known.shape))
            if own.any():  # A channel that is always zero has no scale of its own, and takes a middling one.
                scales.append(np.where(own > 0, own, np.quantile(own[own > 0], 0.5, method="lower")))
    return least(scales)


def absolute_tolerance(expected: Array, gate: Gate, usual: Scale = (), quiet: float = QUIET) -> Array:
    return SCALE_TOLERANCE * scale_of(expected, usual, quiet) if gate.atol is None else np.array(gate.atol)


def errors_of(expected: Array, got: Array) -> Array:
    """Each value's error, which is infinite where the two differ in anything but a finite float."""
    if not is_float(expected):
        return np.where(expected == got, 0, np.float32(np.inf))
    with np.errstate(invalid="ignore", over="ignore"):
        error = np.abs(got - expected.astype(np.result_type(expected, np.float64)))
    if np.isfinite(error).all():
        return np.asarray(error)
    is_same = (expected == got) | (np.isnan(expected) & np.isnan(got))
    return np.where(is_same, 0, np.where(np.isnan(error), np.inf, error))


def compare_form(expected: Array, got: Array, ignored: Array | None = None) -> Difference | None:
    """What every artifact has to keep, however lossy: shape, dtype, and where the NaNs and infinities are."""
    if got.shape != expected.shape:
        return Difference(f"shape {list(got.shape)}, expected {list(expected.shape)}")
    if dtype_name(got) != dtype_name(expected):
        return Difference(f"dtype {got.dtype}, expected {expected.dtype}")
    if is_float(expected):
        special = ~np.isfinite(expected) | ~np.isfinite(got)
        moved = special & (expected != got) & ~(np.isnan(expected) & np.isnan(got))
        if ignored is not None:
            moved = moved & ~ignored
        if moved.any():
            text = f"{got[moved].flat[0]:g} where the source gives {expected[moved].flat[0]:g}"
            return Difference(text, share=float(moved.mean()))
    return None


def compare_exactly(
    expected: Array, got: Array, gate: Gate, usual: Scale = (), noise: Array | None = None, quiet: float = QUIET
) -> Difference | None:
    """Hold one output to the exact gate. `usual` is its scale on the user's samples.

    `noise` is how far each value may lie off because the source is unstable there: infinite where it may be anything.
    """
    if noise is not None and np.isnan(noise).any():
        return None if dtype_name(got) == dtype_name(expected) else compare_form(expected, got)
    if noise is None or not (noise.ndim == 0 or fits(noise.shape, expected.shape)):
        noise = np.zeros(())
    if difference := compare_form(expected, got, np.isinf(noise)):
        return difference
    error = errors_of(expected, got)
    if not is_float(expected):
        wrong = error > noise
        text = f"{int(wrong.sum())} of {wrong.size} values differ"
        return Difference(text, float("inf"), share=float(wrong.mean())) if wrong.any() else None
    relative = (RELATIVE_TOLERANCE if gate.rtol is None else gate.rtol) * np.abs(expected)
    allowed = np.maximum(absolute_tolerance(expected, gate, usual, quiet), noise)
    allowed = allowed + np.where(np.isfinite(relative), relative, 0)
    wrong = error > allowed
    if not wrong.any():
        return None
    error, allowed = error[wrong], allowed[wrong]
    worst = int((error / np.maximum(allowed, 1e-200)).argmax())
    text = f"max error {error[worst]:.2g}, allowed {allowed[worst]:.2g}"
    return Difference(text, float(error[worst]), float(allowed[worst]), float(wrong.mean()))


def first_difference(expected: Tensors, got: Tensors, gate: Gate, usual: Scales | None = None) -> str | None:
    """The name of the first output that is missing or misses the exact gate."""
    for name, array in expected.items():
        if name not in got or compare_exactly(array, got[name], gate, (usual or {}).get(name, ())):
            return name
    return None


def is_shared_outlier(expected: Array, got: Array) -> Array:
    """True at the outliers that both sides give, as nearly as 16 bits can. A mask's fill is among them."""
    magnitude = np.abs(expected)
    with np.errstate(invalid="ignore", over="ignore"):
        return np.asarray(
            (magnitude >= outlier_level(expected)) & (np.abs(got - expected) <= FILL_TOLERANCE * magnitude)
        )


def rms(values: Array, where: Array) -> float:
    chosen = np.abs(values[where]).astype(np.float64)
    return float(np.sqrt(np.square(chosen).sum() / max(chosen.size, 1)))


def rms_error_and_size(expected: Array, got: Array) -> tuple[float, float]:
    """The RMS of the error and of the values, without NaNs, infinities and a mask's fill."""
    data = np.isfinite(expected) & ~is_shared_outlier(expected, got)
    return rms(errors_of(expected, got), data), rms(expected, data)


def decibels(signal: float, noise: float) -> float:
    if noise == 0:
        return MAX_SNR_DB
    if signal == 0 or not math.isfinite(noise):
        return -MAX_SNR_DB
    return min(MAX_SNR_DB, 10 * math.log10(signal / noise))
