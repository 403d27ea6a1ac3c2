"""The channels of an output, and the scale that each has.

Nothing says which axis holds the channels, so every axis of a fixed size is taken to. A value is then held to the
least of the scales that apply to it.
"""

import functools
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from modelport.runtime.core.tensors import Array, Case, Tensors, is_float, read_case, write_case

# One output's largest values: first a scalar for all of it, then an array for each way to divide it into channels.
# Each of those broadcasts against the output.
Scale: TypeAlias = tuple[Array, ...]
Scales: TypeAlias = Mapping[str, Scale]

_MOST_CELLS = 64  # In so small a table, such as a pose matrix, each cell may be a quantity of its own.
_MASK_LEVEL = 9e3  # The least that models add to a score to mask it.


def channel_shapes(sizes: Sequence[int | str | None]) -> list[tuple[int, ...]]:
    """For each way to divide an output into channels, its shape with 1 along the axes that a channel spans."""
    fixed = tuple(size if isinstance(size, int) and size > 1 else 1 for size in sizes)
    axes = [axis for axis, size in enumerate(fixed) if size > 1]
    shapes = [tuple(size if each == axis else 1 for each, size in enumerate(fixed)) for axis in axes]
    if len(axes) > 1 and math.prod(fixed) <= _MOST_CELLS:
        shapes.append(fixed)
    return shapes


def fits(channels: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    return len(channels) == len(shape) and all(count in (1, size) for count, size in zip(channels, shape, strict=True))


def spanned_axes(channels: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, count in enumerate(channels) if count == 1)


def channel_maxima(values: Array, channels: tuple[int, ...]) -> Array:
    return np.asarray(values.max(spanned_axes(channels), keepdims=True, initial=0))


def least(arrays: Iterable[Array]) -> Array:
    return np.asarray(functools.reduce(np.minimum, arrays))


def outlier_level(values: Array) -> float:
    """From this magnitude up, the values stand far apart from the rest, as a mask's fill does. Infinite if none do.

    It is a guess, so it may keep such values from widening a tolerance, but never from being compared.
    """
    magnitude, level = np.abs(values), math.inf
    while (top := float(magnitude.max(where=magnitude < level, initial=0))) > 1:
        rest = float(magnitude.max(where=magnitude < 0.98 * top, initial=0))
        is_mask = top >= _MASK_LEVEL and rest < 0.02 * top
        is_repeated = rest < 0.25 * top and np.count_nonzero(magnitude == top) > 1
        if not rest or not (is_mask or is_repeated):
            break
        level = 0.98 * top
    return level


def ordinary_magnitudes(values: Array) -> Array:
    """The absolute values, with zeros in place of NaNs, infinities and outliers."""
    magnitude = np.abs(values)
    return np.where(magnitude < outlier_level(values), magnitude, 0)


def measure_scales(
    samples: Iterable[Tensors], others: Iterable[Tensors], shapes: Mapping[str, Sequence[int | str | None]]
) -> dict[str, Scale]:
    """Scales from the source's answers to the `samples`. Those to `others` fill in what few samples leave out."""
    largest: dict[str, float] = {}
    channels = {name: [np.zeros(each) for each in channel_shapes(sizes)] for name, sizes in shapes.items()}
    for answers, is_sample in ((samples, True), (others, False)):
        for name, array in (each for outputs in answers for each in outputs.items()):
            if not is_float(array) or name not in channels:
                continue
            magnitude = ordinary_magnitudes(array)
            if is_sample:
                largest[name] = max(largest.get(name, 0.0), float(magnitude.max(initial=0)))
            for known in channels[name]:
                if fits(known.shape, array.shape):
                    np.maximum(known, channel_maxima(magnitude, known.shape), out=known)
    return {name: (np.array(top), *channels[name]) for name, top in largest.items()}


def scales_among(answers: Sequence[Tensors]) -> dict[str, Scale]:
    """Scales for outputs of which nothing is known but these answers."""
    shapes = {}
    for name, first in answers[0].items() if answers else ():
        seen = [each[name].shape for each in answers if name in each and each[name].ndim == first.ndim]
        shapes[name] = [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*seen, strict=True)]
    return measure_scales(answers, (), shapes)


def write_scales(path: Path, scales: Scales) -> None:
    arrays = {f"{name}/{number}": array for name, scale in scales.items() for number, array in enumerate(scale)}
    write_case(path, Case({}, arrays))


def read_scales(path: Path) -> dict[str, Scale]:
    scales: dict[str, Scale] = {}
    for key, array in read_case(path).outputs.items():
        name = key.rpartition("/")[0]
        scales[name] = (*scales.get(name, ()), array)
    return scales
