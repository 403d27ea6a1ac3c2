"""How far an artifact's golden outputs may move on another machine."""

import dataclasses
import math
from pathlib import Path

import numpy as np

from modelport.build.sources.source import SourceEntry
from modelport.build.verify.gates import differences
from modelport.build.verify.stability import measure_noise
from modelport.runtime.bundle.golden import ANY_SHAPE_EXPONENT
from modelport.runtime.core.channels import Scale, Scales, channel_maxima, fits, least
from modelport.runtime.core.gate import RELATIVE_TOLERANCE, SCALE_TOLERANCE, Gate
from modelport.runtime.core.tensors import Array, Case, Tensors, is_float, read_case, write_case
from modelport.runtime.core.tolerance import NOISE_FACTOR, absolute_tolerance, errors_of, rms_error_and_size, scale_of

_QUIET = 0.1  # Of the exact gate's tolerance. An artifact that is this close leaves room for any other rounding.
_LUCK = 4.0  # A channel's scale rests on few values, and on another machine no source can excuse a miss.
_FEW_CHANNELS = 16
_LOSSY_SHARE = 0.25  # Of a channel's scale.


def is_noisy(expected: Tensors, got: Tensors, usual: Scales) -> bool:
    """Whether it would miss an exact gate that is ten times as strict."""
    for name, array in expected.items():
        if is_float(array) and array.shape == got[name].shape:
            allowed = absolute_tolerance(array, Gate(), usual.get(name, ())) + RELATIVE_TOLERANCE * np.abs(array)
            if (errors_of(array, got[name]) > _QUIET * allowed).any():
                return True
    return any(differences(expected, got, Gate(), usual, {}))


def add_tolerances(entry: SourceEntry, path: Path, usual: Scales, exact: bool) -> dict[str, float]:
    """Write tolerances into the golden vector at `path`. Gives its `noise` for the manifest."""
    golden = read_case(path)
    try:
        source = Case(golden.inputs, entry(golden.inputs))
    except Exception:
        return {}
    floats = {n: a for n, a in golden.outputs.items() if is_float(a) and a.shape == source.outputs[n].shape}
    if exact:
        # The artifact's own error is no measure here: if it were a fault, it would excuse itself.
        is_worth_it = is_noisy(source.outputs, golden.outputs, usual)
        noise = measure_noise(entry, source, usual, is_sample=False, thorough=True) if is_worth_it else {}
        tolerances = {name: _exact_tolerance(array, usual.get(name, ())) for name, array in floats.items()}
        tolerances |= {name: np.maximum(array, tolerances.get(name, 0)) for name, array in noise.items()}
        errors = {name: float(array.max(initial=0)) / NOISE_FACTOR for name, array in noise.items() if name in floats}
    else:
        tolerances = {n: _lossy_tolerance(source.outputs[n], array, usual.get(n, ())) for n, array in floats.items()}
        errors = {name: rms_error_and_size(source.outputs[name], array)[0] for name, array in floats.items()}
    exponents = {name: _exponents(array) for name, array in tolerances.items()}
    write_case(path, dataclasses.replace(golden, tolerances=exponents), compress=True)
    return {name: error for name, error in errors.items() if math.isfinite(error)}


def _exact_tolerance(array: Array, usual: Scale) -> Array:
    return SCALE_TOLERANCE * np.minimum(scale_of(array, usual[:1]), _LUCK * scale_of(array, usual))


def _lossy_tolerance(expected: Array, got: Array, usual: Scale) -> Array:
    """The whole output is held to its noise. This keeps a small channel among a few from hiding in that.

    A rare class's probability can be half or twice as large on another CPU, so values within one are left out.
    """
    few = [each for each in usual[1:] if each.size <= _FEW_CHANNELS and fits(each.shape, got.shape)]
    if not few or (np.abs(got) <= 1).all():
        return np.array(np.inf)
    own = least(channel_maxima(errors_of(expected, got), each.shape) for each in few)
    return np.maximum(_LOSSY_SHARE * scale_of(got, (usual[0], *few), quiet=1), NOISE_FACTOR * own)


def _exponents(tolerance: Array) -> Array:
    """Rounded up, they say nothing of any one sample. See `bundle.golden.tolerance_of`."""
    with np.errstate(divide="ignore", invalid="ignore"):
        exponents = np.ceil(np.log2(np.asarray(tolerance, np.float64)))
    return np.asarray(np.nan_to_num(exponents, nan=ANY_SHAPE_EXPONENT, posinf=2000, neginf=-2000), np.int16)
