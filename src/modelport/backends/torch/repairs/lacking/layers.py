"""Layers that exporters take only in their usual form: with running statistics, full bags or fixed settings."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modelport.backends.torch.repairs.pooling import each_axis
from modelport.backends.torch.repairs.scatter import index_add, index_reduce


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    """With the batch's own statistics."""
    if not training or running_mean is not None:
        return NotImplemented
    axes, by_channel = [0, *range(2, input.ndim)], (-1, *[1] * (input.ndim - 2))
    centred = input - input.mean(axes, keepdim=True)
    result = centred / ((centred * centred).mean(axes, keepdim=True) + eps).sqrt()
    result = result if weight is None else result * weight.reshape(by_channel)
    return result if bias is None else result + bias.reshape(by_channel)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """An empty bag gives zeros. Exporters write a loop over the bags, which gives NaN there."""
    if max_norm is not None or weight.dtype == torch.long:  # The latter is an older order of the arguments.
        return NotImplemented
    words = input.reshape(-1).long()
    places = torch.arange(words.shape[0])
    if offsets is None or input.ndim == 2:
        count, bags = input.shape[0], places // input.shape[1]
    else:
        count = offsets.shape[0] - int(include_last_offset)
        starts = offsets.long().clamp(0, None).minimum(torch.as_tensor(words.shape[0]))
        bags = torch.zeros(words.shape[0] + 1, dtype=torch.long).scatter_add(0, starts, torch.ones_like(starts))
        bags = bags.cumsum(0)[:-1] - 1
    if padding_idx is not None:
        bags = torch.where(words == padding_idx % weight.shape[0], count, bags)
    # One more bag takes what belongs to none.
    bags, vectors = torch.where(bags < 0, count, bags), F.embedding(words, weight)
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights.reshape(-1, 1)
    zeros = weight.new_zeros(count + 1, weight.shape[1])
    if mode == "sum":
        return index_add(zeros, 0, bags, vectors)[:-1]
    return index_reduce(zeros, 0, bags, vectors, "amax" if mode == "max" else "mean", include_self=False)[:-1]


def _with_traced_settings(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """A number that the caller gives is a tensor in the trace, and ONNX wants these settings as attributes."""

    def run(input: Tensor, *args: Any, inplace: bool = False, **kwargs: Any) -> Any:
        if not any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
            return NotImplemented
        result = function(input, *args, **kwargs)
        return input.copy_(result) if inplace else result

    return run


def leaky_relu(x: Tensor, negative_slope: Any) -> Tensor:
    return torch.where(x > 0, x, x * negative_slope)


def elu(x: Tensor, alpha: Any) -> Tensor:
    return torch.where(x > 0, x, alpha * (x.clamp(max=0).exp() - 1))


def softplus(x: Tensor, beta: Any = 1.0, threshold: Any = 20.0) -> Tensor:
    return torch.where(x * beta > threshold, x, F.softplus(x * beta, threshold=math.inf) / beta)


def threshold(x: Tensor, threshold: Any, value: Any) -> Tensor:
    return torch.where(x <= threshold, value, x)


def hardtanh(x: Tensor, min_val: Any = -1.0, max_val: Any = 1.0) -> Tensor:
    return x.maximum(torch.as_tensor(min_val).to(x.dtype)).minimum(torch.as_tensor(max_val).to(x.dtype))


def _pool(
    rank: int,
    reduce: Callable[..., Tensor],
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    **rest: Any,
) -> Any:
    """With windows whose size or stride is traced."""
    sizes, steps = each_axis(kernel_size, rank), each_axis(kernel_size if stride is None else stride, rank)
    is_plain = not any(each_axis(padding, rank)) and rest.pop("dilation", 1) == 1 and not any(rest.values())
    if not is_plain or not any(isinstance(each, Tensor) for each in (*sizes, *steps)):
        return NotImplemented
    for axis, size, step in zip(range(input.ndim - rank, input.ndim), sizes, steps, strict=True):
        starts = torch.arange((input.shape[axis] - size) // step + 1) * step
        input = reduce(input[(slice(None),) * axis + (starts[:, None] + torch.arange(size),)], axis + 1)
    return input


_ACTIVATIONS: tuple[Callable[..., Tensor], ...] = (leaky_relu, elu, softplus, threshold, hardtanh)
OPERATORS: dict[str, Callable[..., Any]] = {
    "batch_norm": batch_norm,
    "embedding_bag": embedding_bag,
    **{f"avg_pool{rank}d": functools.partial(_pool, rank, torch.mean) for rank in (1, 2, 3)},
    **{f"max_pool{rank}d": functools.partial(_pool, rank, torch.amax) for rank in (1, 2, 3)},
    **{function.__name__: _with_traced_settings(function) for function in _ACTIVATIONS},
}
