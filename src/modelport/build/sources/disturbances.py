"""Other ways to run a source that are just as right: with other rounding, or with its ties in another order."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.tensors import Array, Tensors

DRAWS = 8
# How far the terms of a sum are moved, in units in their last place. The sum then moves about as much as when a few
# hundred terms are added up in another order.
ULPS = 4


@dataclass(frozen=True)
class Disturbance:
    """`call` gives the disturbed answer. It raises, or gives nothing, where it does not apply.

    One that `tips_steps` moves the values of a quantized model from one step of a grid to the next.
    """

    call: Callable[[Tensors], Tensors]
    reorders_ties: bool = False
    tips_steps: bool = False


def nudged(array: Array, random: np.random.Generator) -> Array:
    """Whole numbers stay: their sums are exact, and they may be ids, which a nudge would turn into other ids."""
    if array.dtype.kind != "f":
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        moved = array + np.spacing(array) * random.integers(-ULPS, ULPS + 1, array.shape).astype(array.dtype)
    return np.where(array == np.round(array), array, moved)


def nudging_inputs(call: Callable[[Tensors], Tensors], thorough: bool) -> list[Disturbance]:
    """All that can be done to a source whose insides are out of reach."""
    random = np.random.default_rng(0)
    disturbance = Disturbance(lambda inputs: call({name: nudged(array, random) for name, array in inputs.items()}))
    return [disturbance] * (DRAWS if thorough else 1)
