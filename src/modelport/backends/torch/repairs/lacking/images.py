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
_CUBIC = -0.75  # The coefficient of torch's cubic convolution.
_FLOAT32_ROUNDING = 2**-24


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
    if size is None and any(isinstance(each, Tensor) for each in each_axis(scale_factor, rank)):
        return _by_traced_scales(input, each_axis(scale_factor, rank), mode, **named)
    if not (named.get("antialias") and is_tracing()) or size is None or named.get("align_corners"):
        return NotImplemented
    with untraced():
        result = F.interpolate(input, tree_map(concrete, each_axis(size, rank)), mode=mode, antialias=True)
    sizes = torch.stack([as_tensor(each) for each in (*input.shape[:2], *each_axis(size, rank))])
    settings = {"mode_s": _MODES[mode], "antialias_i": 1, "exclude_outside_i": 1, "cubic_coeff_a_f": -0.5}
    return node("Resize", [input, None, None, sizes], [result], **settings)[0]  # type: ignore[arg-type]


def _by_traced_scales(input: Tensor, scales: Sequence[Any], mode: str, **named: Any) -> Any:
    """The scales are inputs, or follow from them."""
    if not is_tracing() or named.get("antialias"):
        return NotImplemented
    scales = [_as_written(as_tensor(scale)) for scale in scales]
    lengths = [as_tensor(length).double() for length in input.shape[2:]]
    sizes = [(length * scale).floor().long() for length, scale in zip(lengths, scales, strict=True)]
    if named.get("recompute_scale_factor") or named.get("align_corners"):
        return F.interpolate(input, sizes, mode=mode, align_corners=named.get("align_corners"))
    for axis, (size, scale) in enumerate(zip(sizes, scales, strict=True), 2):
        places = torch.arange(size).float()
        input = _resampled(input, axis, places, (1 / scale).float(), mode)
    return input


def _as_written(scale: Tensor) -> Tensor:
    """A float32 input as the Python float that it came from: a short decimal, or else a hair more, as 5 / 6 is."""
    if scale.dtype != torch.float32:
        return scale.double()
    million = as_tensor(1e6)
    decimal = (scale.double() * million).round() / million
    return torch.where(decimal.float() == scale, decimal, scale.double() * as_tensor(1 + _FLOAT32_ROUNDING))


def _resampled(input: Tensor, axis: int, places: Tensor, step: Tensor, mode: str) -> Tensor:
    """Along one axis. As in torch, an axis that keeps its length is left as it is by all but the cubic mode."""
    length = as_tensor(input.shape[axis])

    def at(indices: Tensor) -> Tensor:
        return input.index_select(axis, torch.minimum(indices.long().clamp(min=0), length - 1))

    if mode != "bicubic":
        step = torch.where(as_tensor(places.shape[0]) == length, 1.0, step)
    if mode == "nearest":
        return at((places * step).floor())
    centres = (places + 0.5) * step - 0.5
    centres = centres if mode == "bicubic" else centres.clamp(min=0)
    first = centres.floor()
    share = (centres - first).reshape(-1, *[1] * (input.ndim - 1 - axis))
    if mode != "bicubic":
        return at(first) * (1 - share) + at(first + 1) * share
    near = [((_CUBIC + 2) * x - (_CUBIC + 3)) * x * x + 1 for x in (share, 1 - share)]
    far = [_CUBIC * (((x - 5) * x + 8) * x - 4) for x in (1 + share, 2 - share)]
    return at(first - 1) * far[0] + at(first) * near[0] + at(first + 1) * near[1] + at(first + 2) * far[1]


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
