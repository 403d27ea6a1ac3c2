"""One float output's error in each channel, against that channel's own signal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelport.build.reference.outputs.answers import Answers
from modelport.runtime.core.channels import channel_shapes, fits, spanned_axes
from modelport.runtime.core.tensors import Array
from modelport.runtime.core.tolerance import MAX_SNR_DB, decibels

NARROW = 16  # Up to so many places along any axis may each be a quantity of its own.
LEAST_VALUES = 8  # For a mean that is not mostly chance.
CONSTANT = 1e-6  # A spread under this share of the values is float32's rounding.
SPARSE = 0.9

_LEAST_FOR_A_SIZE = 4


@dataclass(frozen=True)
class Channels:
    """One way to divide an output. Each channel's signal is measured from its `centre`, and is at least its `floor`.

    The arrays broadcast against a call's rows. A channel that is mostly zero has a middling one's power as its floor.
    """

    centre: Array
    floor: Array


def find_channels(answers: Answers, axis: int | None) -> tuple[Channels, ...]:
    """The ways to divide an output: along `axis`, along every short one, and cell by cell in a small table."""
    sizes = [None, *(answers.size(each) for each in range(1, answers.rank))]
    shapes = [
        shape
        for shape in channel_shapes(sizes)
        if max(shape) <= NARROW or (axis is not None and math.prod(shape) == shape[axis])
    ]
    return tuple(_channels(answers.arrays, shape) for shape in shapes)


def _channels(arrays: Sequence[Array], shape: tuple[int, ...]) -> Channels:
    axes = spanned_axes(shape)

    def mean(parts: Sequence[Array]) -> Array:
        return np.asarray(sum(np.nansum(part, axes, keepdims=True) for part in parts) / np.maximum(count, 1))

    count = sum((~np.isnan(array)).sum(axes, keepdims=True) for array in arrays)
    centre = mean(arrays)
    variance = mean([np.square(array - centre) for array in arrays])
    moves = (variance > np.square(CONSTANT * centre)) & (count >= LEAST_VALUES)
    power = np.where(moves, variance, variance + np.square(centre))
    middling = float(np.quantile(power[power > 0], 0.5, method="lower")) if power.any() else 0.0
    if math.prod(shape) <= NARROW:
        floor = np.where(power > 0, 0, middling)
    else:
        floor = np.where(mean([array == 0 for array in arrays]) < SPARSE, CONSTANT**2 * middling, middling)
    return Channels(np.where(moves, centre, 0), floor)


class ChannelTally:
    def __init__(self, channels: Channels) -> None:
        self._channels, shape = channels, channels.centre.shape
        self._signal, self._noise, self._counts = np.zeros(shape), np.zeros(shape), np.zeros(shape)

    def add(self, expected: Array, squared_error: Array, data: Array) -> None:
        shape = self._signal.shape
        if fits(shape, expected.shape):
            axes = spanned_axes(shape)
            self._signal += np.square(expected - self._channels.centre).sum(axes, keepdims=True, where=data)
            self._noise += squared_error.sum(axes, keepdims=True)
            self._counts += data.sum(axes, keepdims=True)

    def worst(self) -> tuple[float, str]:
        """The least SNR, and the words for where that is."""
        signal = np.maximum(self._signal, self._channels.floor * self._counts)
        shares = np.where((self._counts >= _LEAST_FOR_A_SIZE) & (signal > 0), self._noise / signal, 0)
        if not shares.any():
            return MAX_SNR_DB, ""
        place = np.unravel_index(shares.argmax(), shares.shape)
        named = [f"channel {place[axis]} of axis {axis}" for axis, size in enumerate(shares.shape) if size > 1]
        return decibels(1, float(shares[place])), f" in {' and '.join(named)}"
