"""Replay an artifact's golden vectors on this machine."""

import dataclasses
import math
from collections.abc import Callable

import numpy as np

from modelport.runtime.bundle.manifest import RESTORE, ArtifactRecord, Golden
from modelport.runtime.bundle.open import Bundle
from modelport.runtime.core.errors import InputError, VerificationError, first_line
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Array, Case, is_float, read_case
from modelport.runtime.core.tolerance import (
    ANY_SHAPE,
    NOISE_FACTOR,
    Difference,
    compare_exactly,
    compare_form,
    decibels,
    rms_error_and_size,
)
from modelport.runtime.engines.runner import Runner

ANY_SHAPE_EXPONENT = 2**15 - 1


def read_stored(bundle: Bundle, path: str) -> Case:
    try:
        return read_case(bundle.folder / path)
    except Exception as error:  # A checksum shows only that it is the file that was listed.
        raise VerificationError(f"{path} holds no tensors: {first_line(error)}. {RESTORE}") from None


def replay(bundle: Bundle, record: ArtifactRecord, runner_of: Callable[[str], Runner]) -> str | None:
    """What is wrong with the artifact's golden outputs on this machine, or None."""
    for golden in record.golden:
        case = read_stored(bundle, golden.path)
        if problem := compare(case, runner_of(golden.entry), record, bundle.manifest.gate, golden):
            return problem
    return None


def compare(case: Case, runner: Runner, record: ArtifactRecord, gate: Gate, golden: Golden) -> str | None:
    """Another CPU rounds differently, by about as much as the artifact differed from its source."""
    label = golden.path
    try:
        outputs = dict(zip(case.outputs, map(np.asarray, runner(case.inputs)), strict=True))
    except InputError:
        raise
    except Exception as error:
        return f"it raises on {label}: {first_line(error)}"
    for name, expected in case.outputs.items():
        got, noise, tolerance = outputs[name], golden.noise.get(name), tolerance_of(case, name)
        if record.precision == "fp32":
            problem = _exact_problem(expected, got, gate, noise or 0.0, tolerance)
        else:
            problem = _lossy_problem(expected, got, gate, noise, tolerance)
        if problem:
            return f'output "{name}" differs from {label} ({problem})'
    return None


def tolerance_of(case: Case, output: str) -> Array | None:
    """The tolerances, as `compare_exactly` takes noise. Older bundles have one figure for each output."""
    if (exponents := case.tolerances.get(output)) is None:
        return None
    with np.errstate(over="ignore"):
        return np.where(exponents == ANY_SHAPE_EXPONENT, ANY_SHAPE, np.exp2(exponents.astype(np.float64)))


def compare_within(expected: Array, got: Array, gate: Gate, tolerance: Array) -> Difference | None:
    return compare_exactly(expected, got, dataclasses.replace(gate, atol=gate.atol or 0.0), noise=tolerance)


def _exact_problem(expected: Array, got: Array, gate: Gate, noise: float, tolerance: Array | None) -> str | None:
    if tolerance is None:
        difference = compare_exactly(expected, got, gate, noise=np.array(NOISE_FACTOR * noise))
    else:
        difference = compare_within(expected, got, gate, tolerance)
    return difference.text if difference else None


def _lossy_problem(expected: Array, got: Array, gate: Gate, noise: float | None, tolerance: Array | None) -> str | None:
    """The inputs are noise, on which decisions mean nothing. With no `noise` on record, the gate's SNR is the limit."""
    if difference := compare_form(expected, got):
        return difference.text
    if not is_float(expected) or not expected.size:
        return None
    if tolerance is not None and (difference := compare_within(expected, got, Gate(), tolerance)):
        return difference.text
    if not compare_exactly(expected, got, Gate()):
        return None
    error, size = rms_error_and_size(expected, got)
    # Each of the two runs may err by the noise, and few values can all be unlucky.
    factor = 2 * (1 + 2 / math.sqrt(expected.size))
    allowed = size * 10 ** (-gate.min_snr / 20) if noise is None else factor * noise
    if error <= allowed:
        return None
    return f"{decibels(size**2, error**2):.1f} dB SNR, where {decibels(size**2, allowed**2):.1f} is asked for"
