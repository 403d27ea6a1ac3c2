"""Warping, resizing and unpooling."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

from modelport.backends.torch.repairs.nodes import as_tensor, concrete, is_tracing, node, untraced
from modelport.backends.torch.repairs.pooling import by_area, each_axis

_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def affine_grid(theta: Tensor, size: Sequence[Any], align_corners: bool | None = None) -> Tensor:
    rank = len(size) - 2
    spread = theta.reshape(theta.shape[0], *[1] * rank, rank, rank + 1)
    grid = spread[..., rank]
    for axis, length in enumerate(size[2:]):
        count = as_tensor(length).to(theta.dtype)
        places = 2 * torch.arange(length).to(theta.dtype) + 1 - count
        places = places / ((count - 1).clamp(min=1) if align_corners else count)
        grid = grid + places.reshape(-1, *[1] * (rank - axis)) * spread[..., rank - 1 - axis]
    return grid


def interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **named: Any) -> Any:
    if mode == "area":
        return by_area(input, size, scale_factor)
    rank = input.ndim - 2
    if mode == "nearest-exact":
        for axis, wanted, factor in zip(
            range(-rank, 0), *(each_axis(n, rank) for n in (size, scale_factor)), strict=True
        ):
            length = as_tensor(input.shape[axis])
            count: Any = (length.double() * factor).floor().long() if wanted is None else as_tensor(wanted)
            step = length.float() / count.float() if factor is None else 1 / factor
            input = input.index_select(axis, torch.minimum(((torch.arange(count) + 0.5) * step).long(), length - 1))
        return input
    if not (named.get("antialias") and is_tracing()) or size is None or named.get("align_corners"):
        return NotImplemented
    with untraced():
        result = F.interpolate(input, tree_map(concrete, each_axis(size, rank)), mode=mode, antialias=True)
    sizes = torch.stack([as_tensor(each) for each in (*input.shape[:2], *each_axis(size, rank))])
    settings = {"mode_s": _MODES[mode], "antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
    return node("Resize", [input, None, None, sizes], [result], **settings)[0]  # type: ignore[arg-type]


def _unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Tensor:
    steps = zip(*(each_axis(each, rank) for each in (kernel_size, stride or kernel_size, padding)), strict=True)
    usual = [
        (n - 1) * step + kernel - 2 * pad for n, (kernel, step, pad) in zip(input.shape[-rank:], steps, strict=True)
    ]
    sizes = usual if output_size is None else list(output_size)[-rank:]
    empty = input.new_zeros(*input.shape[:-rank], *sizes)
    return empty.flatten(-rank).scatter(-1, indices.flatten(-rank), input.flatten(-rank)).reshape(empty.shape)


def fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    """The exporter's own version needs a fixed size."""
    if not is_tracing() or input.ndim != 3:
        return NotImplemented
    sizes, kernel, dilations, pads, strides = (
        each_axis(n, 2) for n in (output_size, kernel_size, dilation, padding, stride)
    )
    with untraced():
        result = F.fold(input, tree_map(concrete, sizes), kernel_size, dilation, padding, stride)
    shapes = [torch.stack([as_tensor(size) for size in each]) for each in (sizes, kernel)]
    return node("Col2Im", [input, *shapes], [result], dilations_i=dilations, pads_i=pads * 2, strides_i=strides)[0]


OPERATORS: dict[str, Callable[..., Any]] = {
    **{function.__name__: function for function in (affine_grid, interpolate, fold)},
    **{f"max_unpool{rank}d": functools.partial(_unpool, rank) for rank in (1, 2, 3)},
}
