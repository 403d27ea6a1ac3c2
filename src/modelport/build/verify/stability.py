"""Measure how far the source's own answer moves when its rounding, or the order of its ties, is disturbed.

This is the one excuse for a miss at the exact gate. Each function gives the `noise` that `compare_exactly` takes.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from modelport.build.sources.disturbances import Disturbance
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.channels import Scale, Scales, channel_maxima, fits, least, outlier_level
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Array, Case, Tensors, is_float
from modelport.runtime.core.tolerance import (
    ANY_SHAPE,
    NOISE_FACTOR,
    SMALL_SHARE,
    absolute_tolerance,
    errors_of,
    scale_of,
)


class _Movement:
    """How one output moved. `rounding` is each value's largest finite move; those that `jumped` may be anything."""

    def __init__(self, expected: Array, usual: Scale) -> None:
        self.expected, self.usual = expected, usual
        self.rounding = np.zeros(expected.shape, np.float32)
        self.jumped = np.zeros(expected.shape, bool)
        self.step = 0.0  # A quantized tensor has one for all its channels, and few of them are seen to tip.
        self.changes_shape = self.flips = False  # It flips if rounding changes an integer.

    def add(self, got: Array | None, disturbance: Disturbance) -> None:
        expected = self.expected
        if got is None or got.shape != expected.shape:
            self.changes_shape = True
            return
        error = errors_of(expected, got)
        if is_float(expected):
            # A fill may follow the dtype, as its lowest value does, and is no less certain for that.
            error = np.where(np.isfinite(expected) & (np.abs(expected) >= outlier_level(expected)), 0, error)
        if disturbance.reorders_ties:
            self.jumped |= error > (absolute_tolerance(expected, Gate(), self.usual) if is_float(expected) else 0)
        else:
            self.jumped |= np.isinf(error)
            if disturbance.tips_steps:
                self.step = max(self.step, float(error.max(where=np.isfinite(error), initial=0)))
            self.flips |= not is_float(expected) and bool(error.any())
            with np.errstate(over="ignore"):
                self.rounding = np.maximum(self.rounding, np.where(np.isinf(error), 0, error).astype(np.float32))

    def by_channel(self) -> Array:
        """A few draws may leave any one value in its place by luck, but not a whole channel."""
        rounding = np.where(self.jumped, 0, self.rounding)
        shapes = [known.shape for known in self.usual[1:] if fits(known.shape, rounding.shape)]
        maxima = [channel_maxima(rounding, shape) for shape in shapes]
        return NOISE_FACTOR * np.maximum(least([np.asarray(rounding.max(initial=0)), *maxima]), self.step)

    def noise(self, is_sample: bool) -> Array:
        """A probe that is very noisy can be drawn again. On a sample, a large error needs that very value to move."""
        if self.changes_shape or (self.flips and not is_sample):
            return ANY_SHAPE
        noise = self.by_channel()
        if is_sample and is_float(self.expected):
            small = np.minimum(noise, SMALL_SHARE * scale_of(self.expected, self.usual))
            noise = np.maximum(small, NOISE_FACTOR * self.rounding)
        return np.asarray(np.where(self.jumped, np.inf, noise) if self.jumped.any() else noise, np.float32)


def measure_noise(entry: SourceEntry, case: Case, usual: Scales, is_sample: bool, thorough: bool) -> Tensors:
    """Unless it is `thorough`, it makes only the few calls that settle most cases."""
    movements = {name: _Movement(array, usual.get(name, ())) for name, array in case.outputs.items()}
    for disturbance in entry.disturbances(thorough):
        for outputs in _answer(disturbance, case.inputs):
            for name, movement in movements.items():
                movement.add(outputs.get(name), disturbance)
    return {name: movement.noise(is_sample) for name, movement in movements.items()}


def _answer(disturbance: Disturbance, inputs: Tensors) -> Iterator[Tensors]:
    """The disturbed source's outputs, or nothing if the model does not run so."""
    outputs = {}
    with contextlib.suppress(Exception):
        outputs = disturbance.call(inputs)
    if outputs:
        yield outputs


Replay = Callable[[Callable[[Tensors], Tensors]], Iterator[tuple[Case, Tensors, float]]]


def measure_drift(disturbances: Sequence[Disturbance], replay: Replay, usual: Scales) -> Tensors:
    """The source's noise over a whole stream, in which each disturbed source feeds on its own state."""
    noise: Tensors = {}
    for disturbance in (each for each in disturbances if not each.reorders_ties):
        with contextlib.suppress(Exception):  # It does not run so, or goes another way there.
            for case, outputs, _ in replay(disturbance.call):
                for name, expected in case.outputs.items():
                    movement = _Movement(expected, usual.get(name, ()))
                    movement.add(outputs[name], disturbance)
                    noise[name] = np.maximum(noise.get(name, 0), movement.by_channel())
    return noise


def within_own_tolerance(noise: Tensors) -> Tensors:
    """A tolerance that the user set is not widened. Values and shapes that may be anything stay so."""
    return {name: np.where(np.isfinite(array), 0, array) for name, array in noise.items()}
