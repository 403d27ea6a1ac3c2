"""Find the integer inputs that index a table, and the ids that the table has.

A runtime may wrap an id round, or read zeros for it, where the source raises. So `load` checks the ids itself.
"""

from collections.abc import Callable, Sequence

import numpy as np

from modelport.build.reference.generate import Role
from modelport.build.reference.limits import bisect
from modelport.build.sources.source import SourceEntry
from modelport.runtime.core.signature import IdRange, TensorSpec
from modelport.runtime.core.tensors import Tensors

_MOST_COLUMNS = 64  # Up to so many, each may have a table of its own.
_LARGEST_TABLE = 1 << 20
# What marks a missing value, and what a model may therefore take though it refuses the ids beside it.
_MARKERS = (-1, -2, -9, -99, -100, -999, -9999, 255, 999, 9999, 65535, 99999)


def find_id_range(entry: SourceEntry, spec: TensorSpec, role: Role, calls: Sequence[Tensors]) -> IdRange | None:
    """`calls` are inputs that the source takes, the quickest first. A bound has to hold in each of them."""
    calls = [inputs for inputs in calls if inputs[spec.name].size]
    if not calls:
        return None
    width = spec.shape[-1] if len(spec.shape) > 1 else 1
    columns = range(width) if isinstance(width, int) and 1 < width <= _MOST_COLUMNS else (None,)
    kind = np.iinfo(spec.dtype)

    def taker(column: int | None, among: Sequence[Tensors]) -> Callable[[int], bool]:
        def takes(value: int) -> bool:
            return kind.min <= value <= kind.max and any(
                _takes(entry, each, spec.name, column, value) for each in among
            )

        return takes

    lows, highs, markers = list[int | None](), list[int | None](), set[int]()
    for column in columns:
        first, anywhere = taker(column, calls[:1]), taker(column, calls)
        given = calls[0][spec.name] if column is None else calls[0][spec.name][..., column]
        inside = int(given.flat[-1])
        low = _edge(first, inside, min(inside, 0), -_LARGEST_TABLE)
        high = _edge(first, inside, highs[-1] or role.high if highs else role.high, _LARGEST_TABLE)
        lows.append(low if low is not None and _is_wall(anywhere, low, -1) else None)
        highs.append(high if high is not None and _is_wall(anywhere, high, 1) else None)
        outside = (each for each in _MARKERS if _is_beyond(each, lows[-1], -1) or _is_beyond(each, highs[-1], 1))
        markers.update(filter(anywhere, outside))
    if all(each is None for each in (*lows, *highs)):
        return None
    lowest = tuple(int(kind.min) if each is None else each for each in lows)
    highest = tuple(int(kind.max) if each is None else each for each in highs)
    is_uniform = len(set(lowest)) == len(set(highest)) == 1
    count = 1 if is_uniform else len(lowest)
    return IdRange(lowest[:count], highest[:count], tuple(sorted(markers)))


def _takes(entry: SourceEntry, inputs: Tensors, name: str, column: int | None, value: int) -> bool:
    """Whether the source takes the value in one place alone: the last, where padding would lie."""
    array = inputs[name].copy()
    (array if column is None else array[..., column : column + 1]).flat[-1] = value
    try:
        entry(inputs | {name: array})
    except Exception:
        return False
    return True


def _edge(takes: Callable[[int], bool], inside: int, guess: int, far: int) -> int | None:
    """The last value that is taken on the way to `far`. None if that one is."""
    step = 1 if far > 0 else -1
    if not takes(guess):
        return bisect(takes, inside, guess)
    if not takes(guess + step):
        return guess
    return None if abs(guess) >= abs(far) or takes(far) else bisect(takes, guess, far)


def _is_wall(takes: Callable[[int], bool], edge: int, step: int) -> bool:
    beyond = {edge + step * distance for distance in (1, 3, 4, abs(edge) + 7)}
    return not any(map(takes, sorted(beyond - set(_MARKERS) | {edge + step})))


def _is_beyond(value: int, edge: int | None, step: int) -> bool:
    return edge is not None and (value - edge) * step > 0
