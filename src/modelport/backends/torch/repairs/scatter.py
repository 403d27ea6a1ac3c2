"""Scatters that stay right when an index repeats. Exporters often let the last write win."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def _spread(index: Tensor, like: Tensor, dim: int) -> Tensor:
    return index.long().reshape([-1 if axis == dim % like.ndim else 1 for axis in range(like.ndim)]).expand_as(like)


def index_add(input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> Tensor:
    return input.scatter_add(dim, _spread(index, source, dim), source if alpha == 1 else source * alpha)


def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if include_self and reduce != "mean":
        return input.scatter_reduce(dim, index, src, reduce)
    counts = torch.zeros_like(input).scatter_add(dim, index, torch.ones_like(src))
    if reduce in ("sum", "mean"):
        result = (input if include_self else torch.zeros_like(input)).scatter_add(dim, index, src)
        if reduce == "mean":
            divisor = (counts + int(include_self)).clamp(min=1)
            result = result / divisor if input.is_floating_point() else result // divisor
    else:
        limits = torch.finfo(input.dtype) if input.is_floating_point() else torch.iinfo(input.dtype)
        neutral = {"amax": limits.min, "amin": limits.max, "prod": 1}[reduce]
        result = torch.full_like(input, neutral).scatter_reduce(dim, index, src, reduce)
    return torch.where(counts > 0, result, input)


def index_reduce(input: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, **options: bool) -> Tensor:
    return scatter_reduce(input, dim, _spread(index, source, dim), source, reduce, **options)


def index_put(input: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False) -> Any:
    if not accumulate or any(index is None or index.dtype == torch.bool for index in indices):
        return NotImplemented
    linear: Any = 0
    for index, size in zip(indices, input.shape, strict=False):
        linear = linear * size + torch.where(index < 0, index + size, index)
    rest = input.shape[len(indices) :]
    updates = values.expand(*linear.shape, *rest).reshape(-1, *rest)
    return index_add(input.reshape(-1, *rest), 0, linear.reshape(-1), updates).reshape(input.shape)


def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Tensor:
    values = torch.ones_like(input, dtype=torch.int64) if weights is None else weights
    counts = torch.zeros((input.max() + 1).clamp(min=minlength), dtype=values.dtype)  # type: ignore[call-overload]
    result: Tensor = counts.scatter_add(0, input.long(), values)
    return result


def _in_place(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(input: Tensor, *args: Any, **kwargs: Any) -> Any:
        result = function(input, *args, **kwargs)
        return result if result is NotImplemented else input.copy_(result)

    return run


_SCATTERS: tuple[Callable[..., Any], ...] = (index_add, scatter_reduce, index_reduce, index_put)
OPERATORS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (*_SCATTERS, bincount)},
    **{f"{function.__name__}_": _in_place(function) for function in _SCATTERS},
}
