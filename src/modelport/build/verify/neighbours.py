"""Whether embeddings keep their nearest neighbours, by cosine."""

import numpy as np

from modelport.runtime.core.tensors import Array

NEAREST = 10
_LEAST_ROWS = 4 * NEAREST
_MOST_ROWS = 1024


def pooled_vectors(rows: Array, data: Array, axis: int) -> Array:
    """One vector for each row. A sequence is averaged over its real positions."""
    others = tuple(each for each in range(1, rows.ndim) if each != axis % rows.ndim)
    return np.asarray(np.where(data, rows, 0).sum(others) / np.maximum(data.sum(others), 1))


class NeighbourTally:
    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._vectors: list[Array] = []
        self.rows = 0

    def add(self, expected: Array, got: Array, data: Array) -> None:
        if self.rows < _MOST_ROWS:
            pair = [pooled_vectors(rows, data, self._axis)[: _MOST_ROWS - self.rows] for rows in (expected, got)]
            self._vectors.append(np.stack(pair))
            self.rows += len(pair[0])

    def kept(self, gain: float = 1.0) -> float | None:
        """The share that is kept, if the errors were `gain` times as large. None with too few rows."""
        if self.rows < _LEAST_ROWS:
            return None
        expected, got = np.concatenate(self._vectors, 1)
        wanted, given = _cosines(expected), _cosines(expected + gain * np.nan_to_num(got - expected))
        last = np.partition(wanted, -NEAREST, axis=1)[:, -NEAREST, None]
        nearest = np.argpartition(given, -NEAREST, axis=1)[:, -NEAREST:]
        return float(np.mean(np.take_along_axis(wanted, nearest, 1) >= last - 1e-12))


def _cosines(vectors: Array) -> Array:
    units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
    cosines: Array = units @ units.T
    np.fill_diagonal(cosines, -np.inf)
    return cosines
