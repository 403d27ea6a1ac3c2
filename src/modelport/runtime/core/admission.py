"""Refuse, by name, inputs that lie outside a signature."""

from collections.abc import Mapping

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import IdRange, Signature
from modelport.runtime.core.tensors import Array, dtype_name


def check_names(given: Mapping[str, object], signature: Signature) -> None:
    names = signature.input_names
    problems = [f'unknown input "{name}"' for name in given if name not in names]
    problems += [f'missing input "{name}"' for name in names if name not in given]
    if problems:
        raise InputError(f"{', '.join(problems)}. The inputs are {'; '.join(map(str, signature.inputs))}.")


def check_inputs(inputs: Mapping[str, Array], signature: Signature) -> None:
    check_names(inputs, signature)
    seen: dict[str, tuple[str, int]] = {}
    for spec in signature.inputs:
        array = inputs[spec.name]
        if dtype_name(array) != spec.dtype:
            raise InputError(
                f'input "{spec.name}" has dtype {dtype_name(array)}, expected {spec.dtype}. '
                f'Convert it with .astype("{spec.dtype}").'
            )
        found = f'input "{spec.name}" has shape {list(array.shape)}'
        if array.ndim != len(spec.shape):
            raise InputError(f"{found}, rank {array.ndim}; expected rank {len(spec.shape)}, as in {spec}.")
        for index, (axis, size) in enumerate(zip(spec.shape, array.shape, strict=True)):
            if isinstance(axis, int):
                if size != axis:
                    raise InputError(f"{found}, but axis {index} is fixed at {axis}, as in {spec}.")
            elif not signature.axes[axis].allows(size):
                raise InputError(f'{found}, but axis {index} ("{axis}") must be in {signature.axes[axis]}.')
            elif seen.setdefault(axis, (spec.name, size))[1] != size:
                other, other_size = seen[axis]
                raise InputError(f'{found}, but axis {index} ("{axis}") is {other_size} in "{other}"; they must agree.')


def outside_table(array: Array, ids: IdRange) -> str | None:
    """What is wrong, if some id is not in its embedding table."""
    if not array.size or (len(ids.low) == 1 and ids.low[0] <= array.min() and array.max() <= ids.high[0]):
        return None
    low, high = (np.broadcast_to(np.array(each, array.dtype), array.shape or 1) for each in (ids.low, ids.high))
    wrong = ((array < low) | (array > high)) & ~np.isin(array, ids.markers)
    if not wrong.any():
        return None
    kind, first = np.iinfo(array.dtype), int(np.flatnonzero(wrong)[0])
    ends = [
        f"{'' if bound in (kind.min, kind.max) and bound else bound}" for bound in (low.flat[first], high.flat[first])
    ]
    return f"holds {array.flat[first]}, but the model takes only {'..'.join(ends)} there"
