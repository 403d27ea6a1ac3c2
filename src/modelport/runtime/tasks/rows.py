"""Inputs that are ready for the model, and running them in batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.signature import Signature, TensorSpec
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.generation.rules import MASK
from modelport.runtime.tasks.record import TaskRecord

T = TypeVar("T")

_MOST_ROWS = {"text": 64, "image": 8, "audio": 4}
# A batch of more positions than this is no faster on a CPU, and its activations leave the cache.
_MOST_TOKENS = 1536
_MOST_PADDING = 1.5  # The longest row of a batch over the shortest.


@dataclass(frozen=True)
class Row:
    """`inputs` have no batch axis. `origin` helps a task to read the outputs: an encoding, or an image's size."""

    inputs: Tensors
    origin: Any = None
    note: str | None = None  # What was lost of the input.


class Batches:
    def __init__(self, record: TaskRecord, signature: Signature, call: Callable[[Tensors], Tensors]) -> None:
        self._record, self._signature, self._call = record, signature, call
        first = signature.inputs[0].shape
        self._pads = record.joins == "padded" and record.medium == "text" and MASK in signature.input_names
        self._least_rows, most = self._bounds(first[0])
        self._most_rows = 1 if record.joins == "never" else min(most or 1 << 30, _MOST_ROWS[record.medium])
        self._least_length = self._bounds(first[1])[0] if self._pads else 0

    def _bounds(self, size: int | str) -> tuple[int, int | None]:
        if isinstance(size, int):
            return size, size
        return self._signature.axes[size].min, self._signature.axes[size].max

    def run(
        self, rows: Sequence[Row], finish: Callable[[Row, Tensors], T], call: Callable[[Tensors], Tensors] | None = None
    ) -> list[T]:
        """Each row's outputs go to `finish` at once, so that a large batch's are not kept. They keep its padding."""
        results: dict[int, T] = {}
        for numbers in self._share_out(rows):
            check_wanted()
            outputs = (call or self._call)(self.stacked([rows[number] for number in numbers]))
            wanted = {name: outputs[name] for name in self._record.outputs_read}
            for place, number in enumerate(numbers):
                results[number] = finish(rows[number], {name: array[place] for name, array in wanted.items()})
        return [results[number] for number in range(len(rows))]

    def stacked(self, rows: Sequence[Row]) -> Tensors:
        batch = [*rows, *[rows[-1]] * (self._least_rows - len(rows))]
        return {spec.name: self._stacked(batch, spec) for spec in self._signature.inputs}

    def _share_out(self, rows: Sequence[Row]) -> Iterator[list[int]]:
        """Split the rows into batches, the longest first, so that a lack of memory shows at once."""
        shapes = [next(iter(row.inputs.values())).shape for row in rows]
        order = sorted(range(len(rows)), key=shapes.__getitem__, reverse=True)
        for _, alike in itertools.groupby(order, lambda number: self._pads or shapes[number]):
            batch: list[int] = []
            for number in alike:
                if batch and not self._has_room(len(batch), shapes[batch[0]][0], shapes[number][0]):
                    yield batch
                    batch = []
                batch.append(number)
            yield batch

    def _has_room(self, count: int, longest: int, length: int) -> bool:
        if self._record.medium != "text":
            return count < self._most_rows
        is_even = longest <= _MOST_PADDING * length or (count + 1) * longest < _MOST_TOKENS // 4
        return count < self._most_rows and (count + 1) * longest <= _MOST_TOKENS and is_even

    def _stacked(self, batch: Sequence[Row], spec: TensorSpec) -> Array:
        if spec.name not in batch[0].inputs:
            raise InputError(f'The model also takes "{spec.name}", which cannot be made from its input.')
        arrays = [row.inputs[spec.name] for row in batch]
        if not self._pads:
            channels = tuple(range(1, len(spec.shape) - arrays[0].ndim))  # Some models give mono audio such an axis.
            return np.expand_dims(np.stack(arrays).astype(spec.dtype, copy=False), channels)
        fill = self._record.text.pad_id if self._record.text and spec.name == self._record.feeds else 0
        stacked = np.full((len(arrays), max(len(arrays[0]), self._least_length)), fill, spec.dtype)
        for target, array in zip(stacked, arrays, strict=True):
            target[: len(array)] = array
        return stacked
