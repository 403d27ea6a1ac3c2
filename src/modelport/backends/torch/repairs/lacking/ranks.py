"""Searches in sorted values, order statistics and histograms."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.lacking.layouts import movedim
from modelport.backends.torch.repairs.lacking.repeat import doubling
from modelport.backends.torch.repairs.nodes import as_tensor

_RESULTS: Any = torch.return_types


def searchsorted(
    sorted_sequence: Tensor,
    input: Any,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    edges = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    dtype = torch.result_type(edges, input)
    edges, values, count = edges.to(dtype), as_tensor(input).to(dtype), as_tensor(edges.shape[-1])

    def step(size: Tensor, found: Tensor) -> tuple[Tensor]:
        further = torch.minimum(found + size, count)
        edge = edges[further - 1] if edges.ndim == 1 else edges.gather(-1, further - 1)
        is_beyond = edge > values if right or side == "right" else edge >= values  # Never for NaN, which comes last.
        return (torch.where(is_beyond, found, further),)

    (found,) = doubling(edges.shape[-1] + 1, step, torch.zeros_like(values, dtype=torch.int64), backwards=True)
    return found.int() if out_int32 else found


def bucketize(input: Any, boundaries: Tensor, **options: bool) -> Tensor:
    return searchsorted(boundaries, input, out_int32=options.get("out_int32", False), right=options.get("right", False))


def isin(elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False) -> Tensor:
    hits = (as_tensor(elements)[..., None] == as_tensor(test_elements).reshape(-1)).long().sum(-1)
    return hits == 0 if invert else hits > 0


def _in_order(input: Tensor, dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Sorted with NaNs last, their places, and how many are not NaN."""
    is_missing = input != input
    known = input.masked_fill(is_missing, torch.inf) if input.is_floating_point() else input
    places = known.sort(dim).indices
    return input.gather(dim, places), places, (~is_missing).long().sum(dim, keepdim=True)


def _picked(values: Tensor, places: Tensor, rank: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
    return tuple(
        each.gather(dim, rank) if keepdim else each.gather(dim, rank).select(dim, 0) for each in (values, places)
    )


def _median(skips_nan: bool, input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return _median(skips_nan, input.reshape(-1), 0).values
    values, places, known = _in_order(input, dim)
    rank = (known - 1).clamp(min=0) // 2
    if not skips_nan:
        rank = torch.where(known < input.shape[dim], known, rank)
    return _RESULTS.median(_picked(values, places, rank, dim, keepdim))


def kthvalue(input: Tensor, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    values, places, known = _in_order(input, dim)
    return _RESULTS.kthvalue(_picked(values, places, torch.zeros_like(known) + k - 1, dim, keepdim))


def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Any:
    values, places, _ = _in_order(input, dim)
    last = values.transpose(dim, -1)
    so_far = torch.arange(1, last.shape[-1] + 1) - searchsorted(last.contiguous(), last.contiguous())
    return _RESULTS.mode(_picked(values, places, so_far.argmax(-1, keepdim=True).transpose(dim, -1), dim, keepdim))


def _quantile(
    skips_nan: bool, input: Tensor, q: Any, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
) -> Tensor:
    shares = as_tensor(q).to(input.dtype)
    rows = input.reshape(-1) if dim is None else movedim(input, dim, -1)
    values, _, known = _in_order(rows, -1)
    rank = shares.reshape(-1) * (known - 1).clamp(min=0).to(input.dtype)
    if not skips_nan:
        rank = torch.where(known < rows.shape[-1], known.to(input.dtype), rank)
    rounded = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}.get(interpolation)
    found = values.gather(-1, (rounded or torch.floor)(rank).long())
    if rounded is None:
        weight = 0.5 if interpolation == "midpoint" else rank - rank.floor()
        found = found + weight * (values.gather(-1, rank.ceil().long()) - found)
    found = movedim(found, -1, 0)
    if keepdim:
        found = found.reshape(-1, *[1] * input.ndim) if dim is None else found.unsqueeze(dim % input.ndim + 1)
    return found if shares.ndim else found[0]


def _counts(places: Tensor, is_inside: Tensor, bins: Any, dtype: torch.dtype) -> Tensor:
    places = torch.minimum(places.masked_fill(~is_inside, 0), as_tensor(bins - 1))
    return torch.zeros(bins, dtype=dtype).scatter_add(0, places, is_inside.to(dtype))


def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    values = input.reshape(-1)
    low, high = (values.min(), values.max()) if min == max else (as_tensor(end).to(input.dtype) for end in (min, max))
    margin = (low == high).to(input.dtype)
    low, high = low - margin, high + margin
    places = ((values - low) * bins / (high - low)).long()
    return _counts(places, (values >= low) & (values <= high), bins, input.dtype)


def histogram(input: Tensor, bins: Any = 100, *, range: Any = None, **options: Any) -> Any:
    if options or not (range or isinstance(bins, Tensor)):
        return NotImplemented
    values, edges = input.reshape(-1), torch.linspace(range[0], range[1], bins + 1) if range else bins
    places, is_inside = searchsorted(edges, values, right=True) - 1, (values >= edges[0]) & (values <= edges[-1])
    return _RESULTS.histogram((_counts(places, is_inside, edges.shape[0] - 1, input.dtype), edges))


def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    if dim is not None and input.ndim > 1:
        return NotImplemented
    values = input.reshape(-1)
    is_new = torch.cat([torch.ones_like(values[:1], dtype=torch.bool), values[1:] != values[:-1]])
    runs = is_new.long().cumsum(0) - 1
    found = [values[is_new], *[runs.reshape(input.shape)] * return_inverse]
    if return_counts:
        found.append(torch.zeros_like(runs[is_new]).scatter_add(0, runs, torch.ones_like(runs)))
    return tuple(found) if found[1:] else found[0]


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        function.__name__: function
        for function in (searchsorted, bucketize, isin, kthvalue, mode, histc, histogram, unique_consecutive)
    },
    "median": functools.partial(_median, False),
    "nanmedian": functools.partial(_median, True),
    "quantile": functools.partial(_quantile, False),
    "nanquantile": functools.partial(_quantile, True),
    "msort": lambda input: input.sort(0).values,
    "argwhere": lambda input: input.nonzero(),
    "count_nonzero": lambda input, dim=None: (input != 0).long().sum(dim),
}
