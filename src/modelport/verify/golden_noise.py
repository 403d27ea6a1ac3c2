"""How far an artifact's golden outputs may move on another machine."""

from __future__ import annotations

import math

from modelport.core.gate import SCALE_TOLERANCE
from modelport.core.tensors import Case, Tensors, is_float
from modelport.core.tolerance import largest_errors, largest_value, rms_error
from modelport.sources.source import SourceEntry

_QUIET = 0.1  # Of the exact gate's tolerance. An artifact that is this close leaves room for any other rounding.


def noisy_outputs(expected: Tensors, got: Tensors) -> list[str]:
    errors = largest_errors(expected, got)
    return [name for name in errors if errors[name] > _QUIET * SCALE_TOLERANCE * largest_value(expected[name])]


def measure_noise(entry: SourceEntry, golden: Case, exact: bool) -> dict[str, float]:
    """The `noise` of a golden vector in the manifest."""
    try:
        source = Case(golden.inputs, entry(golden.inputs))
    except Exception:
        return {}
    if exact:
        noisy = noisy_outputs(source.outputs, golden.outputs)
        # The artifact's own error is no measure here: if it were a fault, it would excuse itself.
        measured = entry.rounding_noise(source, {}).errors if noisy else {}
        noise = {name: measured[name] for name in noisy if name in measured}
    else:
        pairs = {name: (expected, golden.outputs[name]) for name, expected in source.outputs.items()}
        noise = {
            n: rms_error(*pair) for n, pair in pairs.items() if is_float(pair[0]) and pair[0].shape == pair[1].shape
        }
    return {name: error for name, error in noise.items() if math.isfinite(error)}
