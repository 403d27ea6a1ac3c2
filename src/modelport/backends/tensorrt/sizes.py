"""Choose the sizes that an entry's engine is built for, from its samples and its axes' bounds."""

import math
import statistics
from dataclasses import dataclass

import numpy as np

from modelport.build.reference.reference import EntryReference
from modelport.runtime.core.draws import SEED, seeded
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.size_ranges import outside
from modelport.runtime.core.tensors import Array, read_case

_MAX_SHAPE_VALUES = 64  # TensorRT's limit on an input whose values decide shapes.


@dataclass(frozen=True)
class ChosenSizes:
    """Each list holds the least, the tuned and the largest. `narrowed` are the axes that nobody had bounded."""

    sizes: dict[str, list[int]]
    values: dict[str, list[list[int]]]
    narrowed: tuple[str, ...]


def choose_profile(reference: EntryReference, max_batch_size: int | None) -> ChosenSizes:
    signature = reference.signature
    checked = [probe.path for probe in reference.checks if probe.kind == "sample"]
    samples = [kept.path for kept in reference.samples] or checked
    sampled = [signature.sizes(read_case(path).inputs) for path in samples]
    # Most probes have these sizes, which lie just beyond the smallest sample's.
    generated = [signature.sizes(read_case(path).inputs) for path in (*reference.golden, *reference.examples[:1])]
    sizes, narrowed = {}, []
    for name, axis in signature.axes.items():
        seen = [each[name] for each in sampled]
        high = axis.max
        if name == "batch" and max_batch_size is not None:
            if max(seen) > max_batch_size:
                raise InputError(
                    f"--max-batch-size is {max_batch_size}, but a sample has a batch of {max(seen)}. "
                    "Raise it, or give smaller samples."
                )
            high = min(max_batch_size, high or max_batch_size)
        if high is None:
            high = max(each[name] for each in (*sampled, *generated))
            narrowed.append(name)
        # The least size has to be one that the graph can take, and only a probe shows that.
        sizes[name] = [min(*seen, *axis.probed, high), statistics.median_low(seen), high]
    values: dict[str, list[Array]] = {
        spec.name: []
        for spec in signature.inputs
        if np.dtype(spec.dtype).kind in "iu"
        and all(isinstance(size, int) for size in spec.shape)
        and math.prod(map(int, spec.shape)) <= _MAX_SHAPE_VALUES
    }
    for path in (*samples, *reference.golden, *(probe.path for probe in reference.checks)) if values else ():
        inputs = read_case(path).inputs
        for name in () if outside(inputs, signature, sizes) else values:
            values[name].append(inputs[name].ravel())
    if SEED in values:  # The checks share their noise, and `load` asks for the model's own.
        values[SEED].append(seeded(0)[SEED].ravel())
    ranges = {
        name: [np.min(found, 0).tolist(), found[0].tolist(), np.max(found, 0).tolist()]
        for name, found in values.items()
    }
    return ChosenSizes(sizes, ranges, tuple(narrowed))
