"""Run a TensorFlow model with other rounding.

Many of its kernels have no double precision to compare with. So every weight and input is moved by a few units in its
last place, which is what rounding does to a value.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from modelport.backends.tensorflow.source.weights import restoring
from modelport.build.sources.disturbances import Disturbance, nudged, nudging_inputs
from modelport.runtime.core.tensors import Tensors


def disturbances(run: Callable[[Tensors], Tensors], variables: list[Any], thorough: bool) -> list[Disturbance]:
    random = np.random.default_rng(1)

    def with_nudged_weights(inputs: Tensors) -> Tensors:
        with restoring(variables):
            for variable in variables:
                variable.assign(nudged(np.asarray(variable.numpy()), random))
            return run(inputs)

    return nudging_inputs(with_nudged_weights, thorough)
