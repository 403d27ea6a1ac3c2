"""Find the axis, if there is one, along which the source answers each row as it would that row alone."""

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from modelport.build.reference.generate import Generator, ProbeDesign
from modelport.build.reference.reference import EntryReference
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.row_mixing import IndependentRows
from modelport.runtime.core.rows import RowSplit, places_of, take_rows
from modelport.runtime.core.tensors import Array, Case, Tensors, is_float, read_case, write_case

_MOST_AXES = 3
_SAME = 1e-3  # Kernels round differently at another batch size, but by far less than this.


def find_independent_rows(entry: SourceEntry, reference: EntryReference, folder: Path) -> IndependentRows | None:
    state = reference.prober
    generator = Generator([read_case(each).inputs for each in state.patterns], state.signature)
    generator.roles = dict(state.roles)
    for rows, design in _candidates(reference, folder / "rows.npz"):
        with contextlib.suppress(Exception):
            if _are_independent(entry, rows, inputs := generator.make(design)):
                write_case(rows.path, Case(inputs))
                padded = generator.make(dataclasses.replace(design, padding="right"))
                return dataclasses.replace(rows, split=rows.split and _with_mask(entry, reference, rows.split, padded))
    return None


def _with_mask(entry: SourceEntry, reference: EntryReference, split: RowSplit, padded: Tensors) -> RowSplit:
    """Name the mask, if the source answers a row the same with and without the padding that it hides."""
    signature, roles = reference.signature, reference.prober.roles
    is_any_length = set(reference.prober.steps.values()) <= {1} and reference.streams is None
    for name in (name for name, role in roles.items() if role.kind == "mask" and role.keep and is_any_length):
        trimming = RowSplit(split.axis, name)
        axis = trimming.length_axis(signature)
        if axis is None or any(spec.shape.count(axis) > 1 for spec in (*signature.inputs, *signature.outputs)):
            continue
        with contextlib.suppress(Exception):
            row = take_rows(padded, places_of(signature.inputs, split.axis), [-1])
            real = range(np.count_nonzero(row[name]))
            whole = take_rows(entry(row), places_of(signature.outputs, axis), real)
            cut = entry(take_rows(row, places_of(signature.inputs, axis), real))
            if len(real) < row[name].size and all(_is_same(whole[output], cut[output]) for output in whole):
                return trimming
    return split


def _candidates(reference: EntryReference, path: Path) -> Iterator[tuple[IndependentRows, ProbeDesign]]:
    """The axes that may hold rows, each with a design whose rows all differ."""
    state, signature = reference.prober, reference.signature
    for axis in sorted(signature.axes, key=lambda axis: axis != "batch")[:_MOST_AXES]:
        given, returned = places_of(signature.inputs, axis), places_of(signature.outputs, axis)
        if returned and all(spec.shape.count(axis) < 2 for spec in (*signature.inputs, *signature.outputs)):
            # The axes of a model's parts were given shared names after they were probed.
            own = next(spec.shape[given[spec.name]] for spec in state.signature.inputs if spec.name in given)
            sizes = state.base | {str(own): max(2, signature.axes[axis].min)}
            can_split = len(returned) == len(signature.outputs) and signature.axes[axis].allows(1)
            rows = IndependentRows(path, given, returned, RowSplit(axis) if can_split else None)
            yield rows, ProbeDesign(sizes, private=True)
    leading = {spec.shape[0] for spec in (*signature.inputs, *signature.outputs) if spec.shape}
    if len(leading) == 1 and isinstance(size := leading.pop(), int) and size > 1:
        given = {spec.name: 0 for spec in signature.inputs if spec.shape}
        returned = {spec.name: 0 for spec in signature.outputs if spec.shape}
        yield IndependentRows(path, given, returned), ProbeDesign(state.base, private=True)


def _are_independent(entry: SourceEntry, rows: IndependentRows, inputs: Tensors) -> bool:
    together = entry(inputs)
    count = 1 if rows.split else rows.count(inputs)
    for row in (0, -1):
        alone = take_rows(entry(take_rows(inputs, rows.inputs, [row] * count)), rows.outputs, [0])
        among = take_rows(together, rows.outputs, [row])
        if not all(_is_same(alone[name], among[name]) for name in rows.outputs):
            return False
    return True


def _is_same(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not is_float(first):
        return np.array_equal(first, second)
    largest = np.abs(first).max(where=np.isfinite(first), initial=0)
    return bool(np.allclose(first, second, rtol=0, atol=_SAME * largest, equal_nan=True))
