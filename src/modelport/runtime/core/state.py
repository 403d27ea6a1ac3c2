"""State pairs: outputs that feed inputs on the next call."""

from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors

Pairs: TypeAlias = Mapping[str, str]  # From an output's name to an input's.


def next_state(pairs: Pairs, outputs: Tensors) -> Tensors:
    return {target: outputs[output] for output, target in pairs.items()}


def fit_state(initial: Tensors, signature: Signature, chunk: Mapping[str, Array]) -> Tensors:
    """The initial state for this first chunk: along an axis that they share, such as the batch, it is repeated."""
    sizes = {axis: size for _, _, axis, size in _dynamic(signature, chunk)}
    state = dict(initial)
    for name, index, axis, size in _dynamic(signature, initial):
        if 0 < size != sizes.get(axis, size):
            state[name] = state[name].take(np.zeros(sizes[axis], np.intp), index)
    return state


def _dynamic(signature: Signature, tensors: Mapping[str, Array]) -> Iterator[tuple[str, int, str, int]]:
    for spec in signature.inputs:
        if spec.name in tensors:
            for index, (axis, size) in enumerate(zip(spec.shape, np.shape(tensors[spec.name]), strict=False)):
                if isinstance(axis, str):
                    yield spec.name, index, axis, size
