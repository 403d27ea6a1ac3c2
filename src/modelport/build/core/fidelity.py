"""The terms in which outputs are compared with the source's."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from modelport.runtime.core.tensors import Array, Tensors

# The highest score among classes or among positions; the side of a threshold; the order of rows; the nearest rows.
Decision: TypeAlias = Literal["class", "position", "threshold", "order", "neighbours"]
# What the source or the user says that an output is. "scores" have their classes along the last axis.
Hint: TypeAlias = Literal["scores", "classes", "labels", "ranking", "embedding", "values", "state"]


@dataclass(frozen=True)
class Meaning:
    """The decisions that a user may take from one output. Unless it `is_certain`, they are only possible.

    Classes and labels lie along `axis`. If only some `channels` there decide, they are listed.
    """

    decisions: tuple[Decision, ...] = ()
    axis: int = -1
    is_certain: bool = False
    is_probability: bool = False
    channels: tuple[int, ...] = ()
    is_state: bool = False
    has_rows: bool = True  # Or else a whole call is one row, and its axes count from 1.


@dataclass(frozen=True)
class SampleFidelity:
    name: str
    snr_db: float


@dataclass(frozen=True)
class OutputFidelity:
    """`agreement` is the least among the `decisions`, or that of the values for integers.

    `neighbours` is the share of each row's nearest rows that are kept. `worst` are the samples with the lowest SNR.
    """

    name: str
    snr_db: float | None = None
    max_error: float | None = None
    agreement: float | None = None
    rms_error: float | None = None
    decisions: tuple[Decision, ...] = ()
    neighbours: float | None = None
    worst: tuple[SampleFidelity, ...] = ()


def real_positions(inputs: Tensors, shape: tuple[int, ...]) -> Array:
    """False at the padding, for an output whose leading axes are `shape`, if some input is a mask of that shape.

    It is a guess, so what it leaves out has to be judged as well.
    """
    for name, array in inputs.items():
        is_mask = array.dtype == bool or ("mask" in name.lower() and bool(np.isin(array, (0, 1)).all()))
        if array.shape == shape and len(shape) > 1 and is_mask:
            kept: Array = array.astype(bool)
            # A padding mask is true at the padding; an attention mask is true at the data.
            return ~kept if "pad" in name.lower() or not kept.any() else kept
    return np.ones(shape, bool)
