"""Operators that only move values about, or that make indices and windows."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from modelport.backends.torch.repairs.nodes import INTERNALS, as_tensor, is_tracing, untraced


def as_size(count: Tensor) -> Any:
    """torch takes a tensor wherever it takes a size, though its annotations do not say so."""
    return count


def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    """The exporter's own version takes a negative destination for another."""
    moves = zip(*([each] if isinstance(each, int) else each for each in (source, destination)), strict=True)
    moved = {target % input.ndim: axis % input.ndim for axis, target in moves}
    rest = (axis for axis in range(input.ndim) if axis not in moved.values())
    return input.permute([moved[place] if place in moved else next(rest) for place in range(input.ndim)])


def permute(input: Tensor, *axes: Any, dims: Any = None) -> Any:
    """The exporter leaves negative axes as they are."""
    order = dims or (axes[0] if isinstance(axes[0], tuple | list) else axes)
    return input.permute([axis % input.ndim for axis in order]) if min(order, default=0) < 0 else NotImplemented


def repeat_interleave(input: Tensor, repeats: Any = None, dim: int | None = None, output_size: Any = None) -> Any:
    """The exporter's own version mistakes a negative axis, and needs ranks that it often does not know."""
    if repeats is None:
        return repeat_interleave(torch.arange(input.shape[0]), input, 0)
    values, axis = (input.reshape(-1), 0) if dim is None else (input, dim % input.ndim)
    if isinstance(repeats, Tensor) and repeats.ndim:
        ends = repeats.long().expand(values.shape[axis]).cumsum(0)
        starts = ends.new_zeros(as_size(ends[-1] + 1)).scatter_add(0, ends, torch.ones_like(ends))
        return values.index_select(axis, starts.cumsum(0)[:-1])
    before, after = values.shape[: axis + 1], values.shape[axis + 1 :]
    return (
        values.unsqueeze(axis + 1).expand(*before, repeats, *after).reshape(*before[:-1], before[-1] * repeats, *after)
    )


def tensor_split(input: Tensor, indices_or_sections: Any, dim: int = 0) -> Any:
    cuts, before = indices_or_sections, [slice(None)] * (dim % input.ndim)
    if isinstance(cuts, int):
        size, longer = input.shape[dim] // cuts, as_tensor(input.shape[dim] % cuts)
        cuts = [number * size + longer.clamp(max=number) for number in range(1, cuts)]
    if not isinstance(cuts, tuple | list):
        return NotImplemented
    return tuple(input[(*before, slice(start, end))] for start, end in itertools.pairwise([None, *cuts, None]))


def roll(input: Tensor, shifts: Any, dims: Any = None) -> Any:
    """The exporter's own version needs fixed shifts."""
    if dims is None or not any(isinstance(each, Tensor) for each in tree_leaves(shifts)):
        return NotImplemented
    for shift, dim in zip(tree_leaves(shifts), tree_leaves(dims), strict=True):
        input = input.index_select(dim, (torch.arange(input.shape[dim]) - shift) % input.shape[dim])
    return input


def stride(input: Tensor, dim: int | None = None) -> Any:
    """As if the tensor were laid out in order, as `as_strided` reads it here. The tracer would freeze them."""
    if not is_tracing():
        return NotImplemented
    strides = tuple(math.prod(input.shape[axis + 1 :]) for axis in range(input.ndim))
    return strides if dim is None else strides[dim]


def as_strided(input: Tensor, size: Sequence[Any], stride: Sequence[Any], storage_offset: Any = None) -> Any:
    if not is_tracing():
        return NotImplemented
    places = as_tensor(0 if storage_offset is None else storage_offset)
    for length, step in zip(size, stride, strict=True):
        places = places[..., None] + torch.arange(length) * step
    return input.reshape(-1)[places]


def copy_(input: Tensor, other: Any, non_blocking: bool = False) -> Any:
    if not is_tracing() or not isinstance(other, Tensor):
        return NotImplemented
    value = other.to(input.dtype).expand_as(input)
    with untraced():
        input.copy_(value)
    INTERNALS._set_value_trace(input, INTERNALS._get_value_trace(value))
    return input


def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    padded = torch.nn.functional.pad(input, (max(-offset, 0), max(offset, 0)))
    places = torch.arange(padded.shape[-1])
    square = torch.where(places[:, None] + offset == places, padded[..., None], padded.new_zeros(()))
    return square if (dim1, dim2) == (-2, -1) else movedim(square, (-2, -1), (dim1, dim2))


def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal)


def fill_diagonal_(input: Tensor, fill_value: float) -> Any:
    if input.ndim != 2:
        return NotImplemented
    return input.masked_fill_(torch.arange(input.shape[0])[:, None] == torch.arange(input.shape[1]), fill_value)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    for _ in range(k % 4):
        input = input.flip(dims[1]).transpose(dims[0], dims[1])
    return input


def take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None) -> Tensor:
    if dim is None:
        return input.reshape(-1)[indices.reshape(-1)]
    along = (*[slice(None)] * (dim % input.ndim), slice(1))
    wide = input + torch.zeros_like(indices[along], dtype=input.dtype)
    return wide.gather(dim, indices + torch.zeros_like(input[along], dtype=indices.dtype))


def slice_scatter(
    input: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Tensor:
    places = torch.arange(input.shape[dim])[start:end:step]
    return input.index_copy(dim, places, src)


def select_scatter(input: Tensor, src: Tensor, dim: int, index: Any) -> Tensor:
    return input.index_copy(dim, torch.arange(input.shape[dim])[index].reshape(1), src.unsqueeze(dim))


def _scatter(is_in_place: bool, input: Tensor, dim: int, index: Tensor, src: Any = None, **named: Any) -> Any:
    """The tracer cannot record a truth value as the value to write."""
    value = named.get("value", src)
    if not isinstance(value, bool):
        return NotImplemented
    filled = torch.full_like(index, int(value)).to(input.dtype)
    return input.scatter_(dim, index, filled) if is_in_place else input.scatter(dim, index, filled)


def _triangle(is_lower: bool, row: Any, col: Any, offset: int = 0, dtype: Any = torch.int64, **_: Any) -> Tensor:
    apart = torch.arange(col) - torch.arange(row)[:, None]
    return (apart <= offset if is_lower else apart >= offset).nonzero().transpose(0, 1).to(dtype)


def cartesian_prod(*tensors: Tensor) -> Any:
    if len(tensors) < 2:
        return NotImplemented
    return torch.stack(torch.meshgrid(*tensors, indexing="ij"), -1).reshape(-1, len(tensors))


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: float = 1.0, dim: int = -1) -> Tensor:
    last = movedim(y, dim, -1)
    places = x if x is None or x.ndim == 1 else movedim(x, dim, -1)
    widths = dx if places is None else places[..., 1:] - places[..., :-1]
    return ((last[..., 1:] + last[..., :-1]) * widths).sum(-1) / 2


def _stacked(axis: int, widen: Callable[[Tensor], Tensor], tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([widen(each) for each in tensors], axis)


def _as_constant(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))):
        return NotImplemented
    with untraced():
        return function(*args, **kwargs)


_PLAIN: tuple[Callable[..., Any], ...] = (
    movedim, repeat_interleave, copy_, diag_embed, diag, fill_diagonal_, rot90, take_along_dim, slice_scatter,
    permute, roll, tensor_split, stride, as_strided, select_scatter, cartesian_prod, trapezoid,
)  # fmt: skip
OPERATORS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in _PLAIN},
    **{
        name: functools.partial(_as_constant, getattr(torch, name))
        for name in ("hamming_window", "blackman_window", "bartlett_window", "kaiser_window", "logspace")
    },
    "scatter": functools.partial(_scatter, False),
    "scatter_": functools.partial(_scatter, True),
    "tril_indices": functools.partial(_triangle, True),
    "triu_indices": functools.partial(_triangle, False),
    "column_stack": functools.partial(_stacked, 1, lambda each: each[:, None] if each.ndim == 1 else each),
    "dstack": functools.partial(_stacked, 2, torch.atleast_3d),
    "moveaxis": movedim,
    "fliplr": lambda input: input.flip(1),
    "flipud": lambda input: input.flip(0),
    "ravel": lambda input: input.reshape(-1),
    "mT": lambda input: input.transpose(-1, -2),
    "mH": lambda input: input.transpose(-1, -2),
}
