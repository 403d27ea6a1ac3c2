"""Samples for a model file that states its inputs. Which sizes it takes, it does not state."""

import contextlib
import itertools
import math
from collections.abc import Collection, Iterator, Mapping

import numpy as np

from modelport.build.reference.limits import MAX_ELEMENTS
from modelport.build.samples.read import Sample
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Array, Tensors

_NAME = "a generated sample (give --samples to replace it)"
_USUAL = (32, 64)
_OTHERS = (48, 128, 224, 256, 512, 1024, 4096, 16000, 48000, 160000, 16, 8, 4, 3, 2, 1, 80, 96, 112, 384, 640)
_MOST_TRIALS = 400


def make_up_samples(entry: SourceEntry, state: Collection[str]) -> list[Sample]:
    """Without the inputs in `state`. If no size is taken, the usual ones are given, for the model's own error."""
    signature = entry.declared
    assert signature is not None
    usual = [_same_size(signature, length) for length in _USUAL]

    def is_taken(sizes: Mapping[str, int]) -> bool:
        shapes = ([sizes.get(str(axis), axis) for axis in spec.shape] for spec in signature.inputs)
        if sum(map(math.prod, shapes)) <= MAX_ELEMENTS:  # type: ignore[arg-type]
            with contextlib.suppress(Exception):
                return bool(entry(next(iter(entry.bind([(_NAME, _inputs(signature, sizes, 0))])))))
        return False

    chosen = usual
    trials = () if state or all(map(is_taken, usual)) else itertools.islice(_sizes_to_try(signature), _MOST_TRIALS)
    if first := next(filter(is_taken, trials), None):
        wider = (first | {axis: 2 * size} for axis, size in reversed(first.items()))
        chosen = [first, next(filter(is_taken, wider), first)]
    samples = [_inputs(signature, sizes, seed) for seed, sizes in enumerate(chosen)]
    return [Sample(_NAME, "arrays", {name: a for name, a in each.items() if name not in state}) for each in samples]


def _same_size(signature: Signature, length: int, rows: int = 1) -> dict[str, int]:
    batch_axes = {spec.shape[0] for spec in signature.inputs if spec.shape}
    wanted = {name: rows if name in batch_axes else length for name in signature.axes}
    return {name: min(max(wanted[name], axis.min), axis.max or 1 << 30) for name, axis in signature.axes.items()}


def _sizes_to_try(signature: Signature) -> Iterator[dict[str, int]]:
    """All axes together. Then the first axes too, which need not be a batch's. Then one axis apart from the others."""
    lengths = (*_USUAL, *_OTHERS)
    yield from (_same_size(signature, length) for length in lengths)
    yield from (_same_size(signature, length, length) for length in lengths)
    for rest, length, axis in itertools.product((64, 256, 32), lengths, signature.axes):
        yield _same_size(signature, rest) | {axis: length}


def _inputs(signature: Signature, sizes: Mapping[str, int], seed: int) -> Tensors:
    random = np.random.default_rng(seed)
    return {spec.name: _values(spec, sizes, random).astype(spec.dtype) for spec in signature.inputs}


def _values(spec: TensorSpec, sizes: Mapping[str, int], random: np.random.Generator) -> Array:
    shape = [sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape]
    others = [size for axis, size in sizes.items() if axis not in spec.shape]
    if "mask" in spec.name.lower() or spec.dtype == "bool":
        return np.ones(shape)
    if spec.dtype == "str":
        return np.asarray(random.choice(["the", "A cold soup", "no"], shape))
    if spec.dtype.startswith("float"):  # A few fixed values are settings, such as a temperature or a speed.
        is_setting = all(isinstance(axis, int) for axis in spec.shape) and len(shape) < 2 and math.prod(shape) <= 4
        return np.asarray(random.uniform(0.5, 1, shape) if is_setting else random.standard_normal(shape))
    if "len" in spec.name.lower() and len(shape) < 2 and others:
        return np.full(shape, max(others))
    return np.asarray(random.integers(0, 256 if spec.dtype == "uint8" else 2, shape))
