"""Running products, extremes and sums of exponentials, in as many rounds as the length has bits."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.lacking.repeat import doubling
from modelport.backends.torch.repairs.lacking.special import logaddexp

_RESULTS: Any = torch.return_types
Parts = Sequence[Tensor]


def _scan(join: Callable[[Parts, Parts], Parts], dim: int, *parts: Tensor) -> list[Tensor]:
    places = torch.arange(parts[0].shape[dim])

    def step(size: Tensor, *now: Tensor) -> list[Tensor]:
        joined = join([each.index_select(-1, (places - size).clamp(min=0)) for each in now], now)
        return [torch.where(places >= size, new, old) for new, old in zip(joined, now, strict=True)]

    found = doubling(parts[0].shape[dim], step, *(each.transpose(dim, -1) for each in parts))
    return [each.transpose(dim, -1) for each in found]


def cumprod(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    values = input.to(dtype or (input.dtype if input.is_floating_point() else torch.int64))
    return _scan(lambda before, now: [before[0] * now[0]], dim, values)[0]


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    return _scan(lambda before, now: [logaddexp(before[0], now[0])], dim, input)[0]


def _running_best(beats: Callable[[Tensor, Tensor], Tensor], input: Tensor, dim: int) -> Any:
    def join(before: Parts, now: Parts) -> Parts:
        is_new = beats(now[0], before[0]) | (now[0] != now[0])
        return [torch.where(is_new, new, old) for new, old in zip(now, before, strict=True)]

    places = torch.ones_like(input, dtype=torch.int64).cumsum(dim) - 1
    return _RESULTS.cummax(_scan(join, dim, input, places))


def cumsum(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    """The exporter does not widen truth values and small integers first, as torch does."""
    return (
        NotImplemented if dtype or input.is_floating_point() or input.dtype == torch.int64 else input.long().cumsum(dim)
    )


OPERATORS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (cumprod, logcumsumexp, cumsum)},
    "cummax": functools.partial(_running_best, torch.ge),
    "cummin": functools.partial(_running_best, torch.le),
}
