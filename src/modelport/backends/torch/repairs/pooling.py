"""Adaptive pooling for any input size. ONNX pools only with windows of one fixed size."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def each_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def _windows(length: Any, count: Any) -> tuple[Tensor, Tensor]:
    index = torch.arange(count)
    return index * length // count, ((index + 1) * length + count - 1) // count


def _average(values: Tensor, count: Any) -> Tensor:
    starts, ends = _windows(values.shape[-1], count)
    positions = torch.arange(values.shape[-1])[:, None]
    return values @ (((positions >= starts) & (positions < ends)).to(values.dtype) / (ends - starts).to(values.dtype))


def _largest(values: Tensor, count: Any) -> Tensor:
    starts, ends = _windows(values.shape[-1], count)
    # A short window repeats its last element, which cannot change its maximum.
    positions = torch.minimum(starts[:, None] + torch.arange(values.shape[-1] // count + 2), ends[:, None] - 1)
    return values[..., positions].amax(-1)


def _pool(
    reduce: Callable[[Tensor, Any], Tensor], rank: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    sizes = each_axis(output_size, rank)
    if return_indices:
        return NotImplemented
    if all(isinstance(size, int) and size == 1 for size in sizes):
        axes = tuple(range(-rank, 0))
        return input.mean(axes, keepdim=True) if reduce is _average else input.amax(axes, keepdim=True)
    for axis, size in zip(range(-rank, 0), sizes, strict=True):
        if size is not None:
            input = reduce(input.transpose(axis, -1), size).transpose(axis, -1)
    return input


def by_area(input: Tensor, size: Any, scale_factor: Any) -> Any:
    rank = input.ndim - 2
    if size is None:
        factors = each_axis(scale_factor, rank)
        size = [
            (n.double() * factor).floor().long() if isinstance(n, Tensor) else math.floor(n * factor)
            for n, factor in zip(input.shape[2:], factors, strict=True)
        ]
    return _pool(_average, rank, input, size)


OPERATORS: dict[str, Callable[..., Any]] = {
    f"adaptive_{kind}_pool{rank}d": functools.partial(_pool, reduce, rank)
    for kind, reduce in (("avg", _average), ("max", _largest))
    for rank in (1, 2, 3)
}
