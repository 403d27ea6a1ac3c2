"""Choose the input shapes that a graph's latency is predicted at."""

import re
from collections.abc import Mapping, Sequence

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature

_MAX_SIZE = 1 << 31


def parse_shapes(flags: Sequence[str]) -> dict[str, list[int]]:
    """Each is `NAME=1,3,224,224`, or the sizes alone for a model's first input."""
    shapes = {}
    for flag in flags:
        name, _, sizes = flag.rpartition("=")
        words = re.split(r"[\s,x×]+", sizes.strip(" []()"))
        if not all(word.isdecimal() for word in words):
            raise InputError(f'--shape "{flag}" is not a shape. Write NAME=1,3,224,224.')
        shapes[name.strip()] = [int(word) for word in words]
    return shapes


def choose_shapes(
    signature: Signature, asked: Mapping[str, Sequence[int]], sampled: Mapping[str, Sequence[int]]
) -> dict[str, list[int]]:
    """An axis takes its size from `asked`, or else from a sample. With neither, a first axis is 1."""
    specs, sizes = {spec.name: spec for spec in signature.inputs}, dict[str, int]()
    asked = {name or next(iter(specs), ""): shape for name, shape in asked.items()}
    for given in ({name: shape for name, shape in sampled.items() if name in specs}, asked):
        for name, shape in given.items():
            if name not in specs:
                raise InputError(f'The model has no input "{name}". It has {", ".join(specs)}.')
            declared = specs[name].shape or tuple(shape)  # A file need not state a rank.
            fits = len(shape) == len(declared) and all(
                isinstance(a, str) or a == b for a, b in zip(declared, shape, strict=True)
            )
            if not fits or not all(0 <= size < _MAX_SIZE for size in shape) or (given is asked and 0 in shape):
                raise InputError(f"The shape {list(shape)} does not fit the input {specs[name]}.")
            sizes |= {axis: int(size) for axis, size in zip(declared, shape, strict=True) if isinstance(axis, str)}
    firsts = {spec.shape[0] for spec in specs.values() if len(spec.shape) > 1}
    for spec in specs.values():
        if open_axes := [axis for axis in spec.shape if isinstance(axis, str) and axis not in sizes.keys() | firsts]:
            example = ",".join(
                str(sizes.get(a, 1 if a in firsts else "N") if isinstance(a, str) else a) for a in spec.shape
            )
            raise InputError(
                f'The size of the axis "{open_axes[0]}" is not known. Add --shape {spec.name}={example}, or --samples.'
            )
    chosen = {name: [sizes.get(a, 1) if isinstance(a, str) else a for a in spec.shape] for name, spec in specs.items()}
    return chosen | {name: list(shape) for name, shape in asked.items()}
