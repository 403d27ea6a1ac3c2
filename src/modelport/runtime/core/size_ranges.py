"""The sizes that an engine was built for. It takes no others, whatever the signature allows."""

from collections.abc import Mapping, Sequence
from typing import TypeAlias

import numpy as np

from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Tensors

# For each dynamic axis: the least size, the one that kernels are tuned for, and the largest.
SizeRanges: TypeAlias = Mapping[str, Sequence[int]]


def outside(inputs: Tensors, signature: Signature, profile: SizeRanges) -> str | None:
    """Why an engine with this profile cannot take these inputs, or None if it can."""
    for spec in signature.inputs:
        shape = inputs[spec.name].shape
        for index, (axis, size) in enumerate(zip(spec.shape, shape, strict=True)):
            if isinstance(axis, str) and axis in profile and not profile[axis][0] <= size <= profile[axis][2]:
                fix = "--max-batch-size" if axis == "batch" else f"--dynamic {spec.name}:{index}=MIN..MAX"
                return (
                    f'input "{spec.name}" has shape {list(shape)}, but this artifact was built for axis {index} '
                    f'("{axis}") in {profile[axis][0]}..{profile[axis][2]}. Build it again with {fix}.'
                )
    return None


def shapes_at(signature: Signature, profile: SizeRanges) -> dict[str, list[tuple[int, ...]]]:
    """Each input's least, tuned and largest shape."""
    return {
        spec.name: [tuple(profile[a][point] if isinstance(a, str) else a for a in spec.shape) for point in range(3)]
        for spec in signature.inputs
    }


def cut_to(inputs: Tensors, signature: Signature, most: Mapping[str, int]) -> Tensors:
    """The inputs, with no axis longer than its `most`."""
    sizes = {axis: min(size, most[axis]) for axis, size in signature.sizes(inputs).items()}
    shapes = {spec.name: [sizes[a] if isinstance(a, str) else a for a in spec.shape] for spec in signature.inputs}
    return resized(inputs, shapes)


def resized(inputs: Tensors, shapes: Mapping[str, Sequence[int]]) -> Tensors:
    """The inputs cut or repeated along each axis, which keeps token ids and masks valid."""
    result = {}
    for name, array in inputs.items():
        if not array.size:
            array = np.zeros(shapes[name], array.dtype)
        for index, size in enumerate(shapes[name]):
            if array.shape[index] != size:
                array = array.take(range(size), index, mode="wrap")
        result[name] = array
    return result
