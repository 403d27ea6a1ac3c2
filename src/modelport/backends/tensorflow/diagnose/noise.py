"""Estimate a TensorFlow model's own rounding noise.

Many of its kernels have no double precision to compare with. So every weight and input is moved by one unit in its
last place, which is what each rounding does to a value, and the change in the answer is taken for the noise.
"""

from __future__ import annotations

import numpy as np

from modelport.backends.tensorflow.source.entry import TensorFlowEntry
from modelport.backends.tensorflow.source.weights import restoring
from modelport.core.tensors import Array, Case
from modelport.core.tolerance import Noise, largest_errors


def estimate_noise(entry: TensorFlowEntry, case: Case) -> Noise:
    random, variables = np.random.default_rng(0), entry.variables()
    with restoring(variables):
        for variable in variables:
            variable.assign(_nudged(np.asarray(variable.numpy()), random))
        try:
            moved = entry({name: _nudged(array, random) for name, array in case.inputs.items()})
        except Exception:
            return Noise({})
    return Noise(largest_errors(moved, case.outputs))


def _nudged(array: Array, random: np.random.Generator) -> Array:
    """Whole numbers stay: they are exact, and may be ids, which a nudge would turn into other ids."""
    if array.dtype.kind != "f":
        return array
    towards = np.where(random.integers(2, size=array.shape, dtype=bool), *np.array([np.inf, -np.inf], array.dtype))
    return np.where(array == np.round(array), array, np.nextafter(array, towards))
