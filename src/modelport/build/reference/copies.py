"""Find the samples that are copies or near-copies of one another. They show nothing new, and so count as one."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.tensors import Array, Case, Tensors, is_float

_SKETCHED_VALUES = 1024
_MOST_ROWS = 2048  # That are compared, of all samples together.
_NEAR = 0.1  # The distance between near-copies, as a share of their own variation.
_SHARED_PAIRS = 0.7  # Of neighbouring tokens, which sequences that are near-copies have in common.
_OTHER_ANSWER = 0.25
_FEW_SCORES = 32


@dataclass(frozen=True)
class _Row:
    """`form` is what has to be equal. `values` are some of each input's, and `tokens` each sequence's pairs."""

    form: tuple[object, ...]
    values: list[Array]
    tokens: list[frozenset[tuple[int, int]]]
    answers: list[Array]


def number_rows(cases: Iterable[Case], count: int) -> list[list[int]]:
    """For each of the `count` cases, a number for each of its first rows. Copies have the same number."""
    known: dict[tuple[object, ...], list[tuple[int, _Row]]] = defaultdict(list)
    fresh, numbers = itertools.count(), []
    for case in cases:
        numbers.append(list[int]())
        for row in itertools.islice(_rows(case), max(1, _MOST_ROWS // count)):
            number = next((number for number, other in known[row.form] if _is_copy(row, other)), None)
            if number is None:
                known[row.form].append((number := next(fresh), row))
            numbers[-1].append(number)
    return numbers


def _rows(case: Case) -> Iterable[_Row]:
    sizes = {len(array) for array in (*case.inputs.values(), *case.outputs.values()) if array.ndim}
    has_rows = len(sizes) == 1 and max(array.ndim for array in case.inputs.values()) > 1
    if not has_rows:
        return [_sketch(case.inputs, case.outputs)]
    return (_sketch(_row(case.inputs, row), _row(case.outputs, row)) for row in range(sizes.pop()))


def _row(tensors: Tensors, row: int) -> Tensors:
    return {name: array[row] if array.ndim else array for name, array in tensors.items()}


def _sketch(inputs: Tensors, outputs: Tensors) -> _Row:
    form, values, tokens = list[object](), [], []
    for array in inputs.values():
        if array.size <= 1:
            form.append(array.tobytes())
        elif is_float(array) or array.ndim > 1 or array.dtype.itemsize < 4:
            form.append(array.shape)
            values.append(_some(array))
        else:
            tokens.append(frozenset(itertools.pairwise(array.tolist())))
    return _Row(tuple(form), values, tokens, [_some(array) for array in outputs.values()])


def _some(array: Array) -> Array:
    flat = np.ravel(array)
    if flat.size > _SKETCHED_VALUES:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SKETCHED_VALUES)]
    return np.nan_to_num(flat.real.astype(np.float64), posinf=0, neginf=0)


def _is_copy(row: _Row, other: _Row) -> bool:
    """Inputs that look alike are not copies if the source tells them apart, as it does a small defect."""
    if not all(len(a & b) >= _SHARED_PAIRS * len(a | b) for a, b in zip(row.tokens, other.tokens, strict=True)):
        return False
    return all(map(_is_near, row.values, other.values)) and all(map(_is_same_answer, row.answers, other.answers))


def _is_near(first: Array, second: Array) -> bool:
    difference = first - second
    if not (distance := difference @ difference):
        return True
    if distance > _NEAR**2 * (first @ first) or distance > _NEAR**2 * first.var() * first.size:
        return False
    # One large column of a table must not make all its rows look alike.
    sizes = np.maximum(np.abs(first), np.abs(second))
    return bool(np.median(np.abs(difference[sizes > 0]) / sizes[sizes > 0]) < _NEAR)


def _is_same_answer(first: Array, second: Array) -> bool:
    if first.shape != second.shape or not first.size:
        return True
    is_near = np.linalg.norm(first - second) <= _OTHER_ANSWER * np.linalg.norm(first)
    return bool(is_near and (first.size > _FEW_SCORES or first.argmax() == second.argmax()))
