"""Per-channel int8 weights, rounded to nearest or GPTQ-style: later weights offset earlier ones' errors."""

from typing import Protocol

import numpy as np

from modelport.runtime.core.tensors import Array

# Without VNNI, two neighbouring u8 x s8 products are summed in 16 bits. 255 x 128 still fits, so it is enough that
# each pair of weights sums to at most 128: nearly a bit more than holding every weight to 64.
PAIR_LIMIT = 128
_SPAN = 1024  # Inputs whose errors offset each other. Bounding it keeps the time in step with the model's size.
_BLOCK = 128
RUN = 16


def weight_scales(weight: Array, saturates: bool) -> Array:
    """For each output, the finest scale at which its weights fit."""
    scales = np.maximum(weight.max(0), -weight.min(0)) / 127
    if saturates and len(weight) > 1:
        pairs = weight[0:-1:2] + weight[1::2]
        scales = np.maximum(scales, np.maximum(pairs.max(0), -pairs.min(0)) / (PAIR_LIMIT - 1))
    return np.where(scales > 0, scales, 1).astype(np.float32)


def round_weights(weight: Array, saturates: bool, sample: Array | None = None) -> tuple[Array, Array]:
    """The integers and their scales. With a `sample` of centred inputs, the rounding is GPTQ-style."""
    scales = weight_scales(weight, saturates)
    exact = np.ascontiguousarray(weight / scales)
    if sample is None or len(sample) < 2:
        # Two roundings add at most 1 to a pair, which `weight_scales` left room for.
        return np.rint(exact).astype(np.int8), scales
    return round_with_feedback(exact, sample, _Integers(saturates)).astype(np.int8), scales


class Grid(Protocol):
    """The values that weights may take. It is shown the inputs' weights in order."""

    def begin_run(self, rows: Array) -> None:
        """The next RUN rows, as they stand before any of them is rounded."""

    def snap(self, index: int, row: Array) -> Array:
        """Round one input's weights to the grid. It may overwrite `row`."""


class _Integers:
    def __init__(self, saturates: bool) -> None:
        self._saturates, self._last = saturates, np.zeros(1, np.float32)

    def begin_run(self, rows: Array) -> None:
        pass

    def snap(self, index: int, row: Array) -> Array:
        np.rint(row, out=row)
        if self._saturates and index % 2:
            np.minimum(row, PAIR_LIMIT - self._last, out=row)
            np.maximum(row, -PAIR_LIMIT - self._last, out=row)
        self._last = np.minimum(np.maximum(row, -127, out=row), 127, out=row)
        return row


def round_with_feedback(exact: Array, sample: Array, grid: Grid) -> Array:
    spans = range(0, len(exact), _SPAN)
    return np.concatenate(
        [_round_span(exact[at : at + _SPAN], _feedback(sample[:, at : at + _SPAN]), grid) for at in spans]
    )


def _feedback(sample: Array) -> Array:
    """GPTQ's error feedback: row k says how much of each earlier input's rounding error input k takes over."""
    rows, width = sample.shape
    covariance = (sample.T @ sample).astype(np.float64)
    variance = covariance.diagonal().copy()
    # With few rows most correlations are chance, so they are shrunk, the more the fewer there are.
    shrinkage = 0.02 + 0.25 * width / rows
    covariance[np.diag_indices(width)] += shrinkage * (variance + np.median(variance)) + 1e-4 * variance.mean() + 1e-30
    upper = np.linalg.cholesky(covariance[::-1, ::-1])[::-1, ::-1]
    return np.ascontiguousarray((upper / upper.diagonal()).T, np.float32)


def _round_span(exact: Array, feedback: Array, grid: Grid) -> Array:
    """Errors are passed on by matrix products, between blocks and then between runs. Only a run goes row by row."""
    rounded, error = np.empty_like(exact), np.empty_like(exact)
    for start in range(0, len(exact), _BLOCK):
        block = slice(start, start + _BLOCK)
        wanted = exact[block] + feedback[block, :start] @ error[:start]
        for first in range(start, start + len(wanted), RUN):
            rows = wanted[first - start : first - start + RUN]
            rows += feedback[first : first + len(rows), start:first] @ error[start:first]
            grid.begin_run(rows)
            for index, row in enumerate(rows, first):
                # Not `@`: BLAS would wake its threads for each row, which on a busy machine is many times slower.
                row += np.einsum("i,ij->j", feedback[index, first:index], error[first:index])
                rounded[index] = grid.snap(index, row)
                np.subtract(exact[index], rounded[index], out=error[index])
    return rounded
