"""Check that the samples agree with each other, and keep them on disk."""

import dataclasses
import hashlib
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from modelport.build.reference.axes import Shapes
from modelport.build.samples.read import Sample
from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Case, Tensors, dtype_name, write_case


@dataclasses.dataclass(frozen=True)
class Kept:
    """`copies` counts the later samples that were the same, and were not kept."""

    name: str
    path: Path
    shapes: Shapes
    group: int | None = None
    label: Any = None
    copies: int = 0

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def store_samples(
    bound: Iterable[tuple[Sample, Tensors]],
    declared: Signature | None,
    folder: Path,
    most: int,
    allow_empty: bool = False,
) -> tuple[list[Kept], list[Shapes]]:
    """Write the samples' inputs to disk, one by one, so that memory does not grow with their number.

    Returns those that were kept, about the first `most`, and the shapes of all. `allow_empty` lets the axes of
    `declared` have size 0.
    """
    declared = declared and _untied(declared, allow_empty)
    kept: list[Kept] = []
    shapes: list[Shapes] = []
    first: Tensors = {}
    varying: set[tuple[str, int]] = set()
    places: dict[str, int] = {}
    for sample, inputs in bound:
        first = first or inputs
        _check_alike(sample.name, inputs, kept[0].name if kept else "", first, declared)
        shapes.append({name: array.shape for name, array in inputs.items()})
        differing = {
            (n, i) for n, shape in shapes[-1].items() for i, size in enumerate(shape) if size != shapes[0][n][i]
        }
        if len(kept) < most or differing - varying:
            # The calls of a recording or of a whole run are all kept, since their sizes tell how its axes move.
            place = places.setdefault(hash_cases([Case(inputs)]), len(kept)) if sample.group is None else len(kept)
            if place < len(kept):
                kept[place] = dataclasses.replace(kept[place], copies=kept[place].copies + 1)
                continue
            path = folder / f"sample-{len(kept)}.npz"
            write_case(path, Case(inputs))
            kept.append(Kept(sample.name, path, shapes[-1], sample.group, sample.label))
        varying |= differing
    if not kept:
        raise InputError("There are no samples. Give at least one, through get_samples() or --samples.")
    return kept, shapes


def _untied(declared: Signature, allow_empty: bool) -> Signature:
    """Files give one name to axes that need not be equal. Where they need to, the model itself refuses the sample."""
    axes, specs = {}, []
    for spec in declared.inputs:
        shape = list(spec.shape)
        for index, axis in enumerate(spec.shape):
            if isinstance(axis, str):
                shape[index] = own = axis if axis not in axes else f"{spec.name}_{index}"
                axes[own] = dataclasses.replace(declared.axes[axis], min=0) if allow_empty else declared.axes[axis]
        specs.append(dataclasses.replace(spec, shape=tuple(shape)))
    return Signature(tuple(specs), declared.outputs, axes)


def spread(items: Sequence[Kept], count: int) -> list[Kept]:
    """`count` items evenly spaced, both ends included; or the middle one."""
    if count == 1:
        return [items[len(items) // 2]]
    return [items[n] for n in sorted({round(step * (len(items) - 1) / (count - 1)) for step in range(count)})]


def hash_cases(cases: Iterable[Case]) -> str:
    digest = hashlib.sha256()
    for case in cases:
        for name, array in (*case.inputs.items(), *case.outputs.items()):
            digest.update(f"{name}{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _check_alike(name: str, inputs: Tensors, first_name: str, first: Tensors, declared: Signature | None) -> None:
    if not inputs and (declared is None or declared.inputs):
        raise InputError(f"{name} has no array that the model takes. Check the names of its inputs.")
    if declared:
        try:
            check_inputs(inputs, declared)
        except InputError as error:
            raise InputError(f"{name}: {error}") from None
    for key, array in inputs.items():
        if array.dtype.kind not in "biufcU":
            raise InputError(f'{name}: "{key}" has dtype {array.dtype}. Inputs must be arrays of numbers or of texts.')
        if dtype_name(array) != dtype_name(first[key]) or array.ndim != first[key].ndim:
            raise InputError(
                f'{name} has "{key}" with dtype {array.dtype} and rank {array.ndim}, but {first_name} has dtype '
                f"{first[key].dtype} and rank {first[key].ndim}. Give every sample the same dtype and rank."
            )
