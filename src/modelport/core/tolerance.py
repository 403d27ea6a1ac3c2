"""The exact gate's comparison of one output."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from modelport.core.fidelity import without_fill
from modelport.core.gate import RELATIVE_TOLERANCE, SCALE_TOLERANCE, Gate
from modelport.core.tensors import Array, Tensors, dtype_name, is_float

# A call whose output is all but zero (silence in, silence out) is scaled to this share of the usual output instead:
# what is then allowed is one float32 rounding step of the usual size.
_QUIET = 1e-3
# Two float32 programs each err by about the noise, in different ways, and its measure is the largest of few draws.
NOISE_FACTOR = 4.0


@dataclass(frozen=True)
class Difference:
    """`error` is set when only the values differ, so that the source's own rounding noise might explain it."""

    text: str
    error: float | None = None
    allowed: float = 0.0


def largest_value(array: Array) -> float:
    return float(np.abs(array).max(where=without_fill(array), initial=0)) if is_float(array) else 0.0


def compare_form(expected: Array, got: Array) -> Difference | None:
    """What every artifact has to keep, however lossy: shape, dtype, and where the NaNs and infinities are."""
    if got.shape != expected.shape:
        return Difference(f"shape {list(got.shape)}, expected {list(expected.shape)}")
    if dtype_name(got) != dtype_name(expected):
        return Difference(f"dtype {got.dtype}, expected {expected.dtype}")
    if is_float(expected):
        special = ~np.isfinite(expected) | ~np.isfinite(got)
        moved = special & (expected != got) & ~(np.isnan(expected) & np.isnan(got))
        if moved.any():
            return Difference(f"{got[moved].flat[0]:g} where the source gives {expected[moved].flat[0]:g}")
    return None


def compare_exactly(expected: Array, got: Array, gate: Gate, usual: float = 0.0) -> Difference | None:
    """`usual` is this output's largest value on the user's samples."""
    if difference := compare_form(expected, got):
        return difference
    if not is_float(expected):
        wrong = expected != got
        if not wrong.any():
            return None
        return Difference(f"{int(wrong.sum())} of {wrong.size} values differ", float("inf"))
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.result_type(expected, np.float64))
    error = np.abs(got[finite] - wanted)
    floor = SCALE_TOLERANCE * max(largest_value(expected), _QUIET * usual) if gate.atol is None else gate.atol
    allowed = floor + (RELATIVE_TOLERANCE if gate.rtol is None else gate.rtol) * np.abs(wanted)
    excess = np.where(error > allowed, error, 0)
    if not excess.any():
        return None
    worst = int(excess.argmax())
    return Difference(
        f"max error {error[worst]:.2g}, allowed {allowed[worst]:.2g}", float(error[worst]), float(allowed[worst])
    )


def first_difference(expected: Tensors, got: Tensors, gate: Gate) -> str | None:
    """The name of the first output that is missing or misses the exact gate."""
    return next((n for n, array in expected.items() if n not in got or compare_exactly(array, got[n], gate)), None)


def rms_error(expected: Array, got: Array) -> float:
    """Over the values that are data."""
    data = without_fill(expected)
    error = np.abs(got[data] - expected[data].astype(np.result_type(expected, np.float64)))
    return float(np.sqrt(np.square(error).sum() / max(error.size, 1)))


def largest_errors(expected: Tensors, got: Tensors) -> dict[str, float]:
    """For each float output that both have, in one shape."""
    errors = {}
    for name, array in got.items():
        if is_float(array) and name in expected and expected[name].shape == array.shape:
            with np.errstate(invalid="ignore"):
                error = np.abs(expected[name].astype(np.result_type(expected[name], np.float64)) - array)
            errors[name] = float(error.max(where=np.isfinite(error), initial=0))
    return errors


@dataclass(frozen=True)
class Noise:
    """The source's own largest rounding error in each output.

    `tied` are the outputs that change with the order of equal values in a sort or top-k, which torch leaves open.
    """

    errors: dict[str, float]
    tied: tuple[str, ...] = ()
