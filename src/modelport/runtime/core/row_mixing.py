"""Whether an artifact's answer for one row depends on the other rows of its batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.runtime.core.gate import Gate
from modelport.runtime.core.rows import RowSplit, take_rows
from modelport.runtime.core.tensors import Tensors, is_float, read_case
from modelport.runtime.core.tolerance import compare_exactly

_OUTLIER = 1000.0


@dataclass(frozen=True)
class IndependentRows:
    """A Case with rows that the source keeps apart, and the index of their axis in its `inputs` and `outputs`.

    It has a `split` if a batch can be run one row at a time.
    """

    path: Path
    inputs: dict[str, int]
    outputs: dict[str, int]
    split: RowSplit | None = None

    def count(self, inputs: Tensors) -> int:
        name, index = next(iter(self.inputs.items()))
        return int(inputs[name].shape[index])


def mixes_rows(call: Callable[[Tensors], Tensors], rows: IndependentRows) -> bool:
    """Every batch has the same shape, so the same kernels run and nothing should differ at all."""
    inputs = read_case(rows.path).inputs
    others = rows.count(inputs) - 1
    for row, other in ((0, -1), (-1, 0)):
        alone = take_rows(call(take_rows(inputs, rows.inputs, [row] * (others + 1))), rows.outputs, [0])
        for batch in _with_neighbours(take_rows(inputs, rows.inputs, [row] + [other] * others), rows):
            try:
                among = take_rows(call(batch), rows.outputs, [0])
            except Exception:
                continue  # To refuse such a batch is no wrong answer.
            if any(_differs(alone, among, name) for name in rows.outputs):
                return True
        if any(is_float(inputs[name]) for name in rows.inputs):
            break  # A neighbour that is so much louder would have shown it, whichever row came first.
    return False


def _differs(alone: Tensors, among: Tensors, name: str) -> bool:
    return alone[name].shape == among[name].shape and compare_exactly(alone[name], among[name], Gate()) is not None


def _with_neighbours(batch: Tensors, rows: IndependentRows) -> Iterator[Tensors]:
    """Batches whose first row stays as it is, while the others' floats become huge, and then infinite."""
    floats = [name for name in rows.inputs if is_float(batch[name])]
    for gain in (_OUTLIER, np.inf) if floats else (1.0,):
        changed = {name: batch[name].copy() for name in floats}
        for name, array in changed.items():
            with np.errstate(all="ignore"):
                np.moveaxis(array, rows.inputs[name], 0)[1:] *= gain
        yield batch | changed
