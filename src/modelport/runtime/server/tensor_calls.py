"""A call of an entry for tensors: what it will cost, and running it a few rows at a time where that is safe."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.model.entries import LoadedEntry
from modelport.runtime.server.batching import BATCH
from modelport.runtime.server.costs import Cost

_CALL_TOKENS = 1536  # A call with more is no faster on a CPU.
_FLOATS_PER_TOKEN = 600
_TOKEN_BYTES = 32 << 10  # Of a model's activations.
_MASK_BYTES = 8  # For each pair of a row's tokens.


@dataclass(frozen=True)
class ServedEntry:
    """Its rows are independent, and a call takes up to `most_rows` of them, if that is more than 0."""

    entry: LoadedEntry
    most_rows: int

    def cost(self, inputs: Tensors) -> Cost:
        signature, tokens = self.entry.signature, _count_tokens(inputs)
        sizes = signature.sizes(inputs)
        rows = max(1, sizes.get(BATCH, 1))
        given = sum(array.nbytes for array in inputs.values())
        outputs = sum(
            _item_bytes(spec.dtype)
            * math.prod(size if isinstance(size, int) else sizes.get(size, 1) for size in spec.shape)
            for spec in signature.outputs
        )
        share = self._rows_at_once(inputs) / rows if self.most_rows else 1
        has_ids = any(array.dtype.kind in "iu" and array.itemsize > 2 and array.ndim == 2 for array in inputs.values())
        activations = _TOKEN_BYTES * tokens + _MASK_BYTES * has_ids * rows * min(tokens // rows, 1 << 15) ** 2
        return Cost(tokens, given + outputs + int(min(1, share) * (outputs + activations)))

    def run(self, requests: Sequence[Tensors]) -> list[Tensors]:
        """Several requests have the same shapes, but for their rows."""
        if not self.most_rows:
            return [self.entry(**inputs) for inputs in requests]
        if len(requests) == 1:
            return [self._in_slices(requests[0])]
        outputs = self._in_slices({name: np.concatenate([each[name] for each in requests]) for name in requests[0]})
        ends = np.cumsum([_count_rows(inputs) for inputs in requests])
        parts = zip(*(np.split(array, ends[:-1]) for array in outputs.values()), strict=True)
        return [dict(zip(outputs, arrays, strict=True)) for arrays in parts]

    def _rows_at_once(self, inputs: Tensors) -> int:
        """All, if an output's shape depends on the values, and so might differ from one slice to the next."""
        signature, rows = self.entry.signature, _count_rows(inputs)
        known = signature.sizes(inputs)
        if any(spec.dtype == "str" for spec in signature.outputs) or not all(
            isinstance(size, int) or size in known for spec in signature.outputs for size in spec.shape
        ):
            return max(1, rows)
        return max(1, min(self.most_rows, _CALL_TOKENS * rows // max(1, _count_tokens(inputs))))

    def _in_slices(self, inputs: Tensors) -> Tensors:
        rows, step = _count_rows(inputs), self._rows_at_once(inputs)
        if rows <= step:
            return self.entry(**inputs)
        outputs: Tensors = {}
        for start in range(0, rows, step):
            check_wanted()
            some = slice(start, start + step)
            for name, array in self.entry(**{name: array[some] for name, array in inputs.items()}).items():
                if name not in outputs:
                    outputs[name] = np.empty((rows, *array.shape[1:]), array.dtype)
                outputs[name][some] = array
        return outputs


def _count_rows(inputs: Tensors) -> int:
    return len(next(iter(inputs.values())))


def _count_tokens(inputs: Tensors) -> int:
    """A wide whole number is taken for a token's id."""
    counts = (
        array.size if array.dtype.kind in "iuU" and array.itemsize > 2 else array.size // _FLOATS_PER_TOKEN
        for array in inputs.values()
    )
    return max(counts, default=0)


def _item_bytes(dtype: str) -> int:
    return 8 if dtype.endswith("64") else 4
