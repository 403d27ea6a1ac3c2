"""How an entry is probed differently when it has state, or is called many times."""

import dataclasses
from collections import Counter
from collections.abc import Container, Mapping, Sequence

import numpy as np

from modelport.build.reference.binding import Bound
from modelport.build.samples.read import MADE_UP
from modelport.runtime.core.draws import SEED
from modelport.runtime.core.signature import Axis, Signature
from modelport.runtime.core.tensors import Tensors

_LARGE_BYTES = 1 << 20
_MAX_BYTES = 2 << 30


def thin_out(calls: Bound, lossy: bool) -> Bound:
    """Large calls, such as a decoder's with its KV cache, would fill the disk. Without `lossy`, few are of any use."""
    seen, total = Counter[int | None](), 0
    for sample, inputs in calls:
        size, position = sum(array.nbytes for array in inputs.values()), seen[sample.group]
        seen[sample.group] += 1
        wanted = sample.group == MADE_UP or position in (0, 1, 7, 63, 255)
        if size < _LARGE_BYTES or wanted or (lossy and total < _MAX_BYTES):
            total += size
            yield sample, inputs


def _counters(inputs: Tensors) -> list[str]:
    integers = {name: array for name, array in inputs.items() if name != SEED and array.dtype.kind in "iu"}
    return [name for name, array in integers.items() if array.size == 1 and array.ndim < 2]


def with_latest_counters(samples: Sequence[Tensors]) -> list[Tensors]:
    """For building probes from. A cache may not be longer than the offset, so the largest offset allows the most."""
    latest = {name: np.max([each[name] for each in samples]) for name in _counters(samples[0])}
    return [each | {name: np.full_like(each[name], top) for name, top in latest.items()} for each in samples]


def without_counter_bounds(
    probed: Mapping[str, Axis], asked: Signature, example: Tensors, state: Container[str]
) -> dict[str, Axis]:
    """Beside a counter, the longest cache that the probes got past the source is no limit of the model."""
    caches = {axis for spec in asked.inputs if spec.name in state for axis in spec.shape} if _counters(example) else ()
    return {n: dataclasses.replace(a, max=asked.axes[n].max) if n in caches else a for n, a in probed.items()}


def allow_empty_state(signature: Signature, initial: Tensors) -> Signature:
    empty = {
        axis
        for spec in signature.inputs
        if spec.name in initial
        for axis, size in zip(spec.shape, initial[spec.name].shape, strict=True)
        if size == 0
    }
    axes = {name: dataclasses.replace(axis, min=0) if name in empty else axis for name, axis in signature.axes.items()}
    return dataclasses.replace(signature, axes=axes)
