"""Noise that a source and its artifact can be made to share.

A model that draws noise gets the input `SEED`. At 0 it draws its own. At any other value each draw reads a fixed table
instead, so that two runtimes compute with the same numbers. That noise repeats, and is only for verifying.
"""

import dataclasses
import functools
from typing import Literal, TypeAlias

import numpy as np

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors

SEED = "modelport_seed"
PERIOD = 4099  # A prime, so no axis repeats in step with it.
SEED_STEP = 613  # How far along the table the next seed starts.

Distribution: TypeAlias = Literal["normal", "uniform"]


@functools.cache
def table(distribution: Distribution) -> Array:
    random = np.random.default_rng(0)
    return random.standard_normal(PERIOD, np.float32) if distribution == "normal" else random.random(PERIOD, np.float32)


def seeded(seed: int) -> Tensors:
    return {SEED: np.array(seed, np.int64)}


def without_seed(signature: Signature) -> Signature:
    return dataclasses.replace(signature, inputs=tuple(spec for spec in signature.inputs if spec.name != SEED))
