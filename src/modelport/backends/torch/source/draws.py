"""Make a PyTorch model's random draws follow a seed, as `core.draws` describes."""

from __future__ import annotations

import math
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from modelport.backends.torch.source.devices import CPU
from modelport.runtime.core.draws import PERIOD, SEED_STEP, Distribution, table

_LIBRARIES = ("torch", "modelport")
_COMPOSITE = ("gumbel_softmax",)  # Written in Python, over the functions below.


class Draws(TorchFunctionMode):
    """With no `seed`, every draw of several values is NaN, which shows what depends on it.

    A draw from a generator of the model's own is left alone, since it may be meant to repeat. So are new weights.
    """

    def __init__(self, seed: Tensor | None, device: torch.device = CPU) -> None:
        super().__init__()
        self._seed, self._device = seed, device

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _COMPOSITE:
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        is_left = kwargs.get("generator") or "out" in kwargs or getattr(func, "__module__", "") == "torch.nn.init"
        draw = None if is_left else _DRAWS.get(name)
        result = draw(self._noise, *args, **kwargs) if draw else NotImplemented
        return func(*args, **kwargs) if result is NotImplemented else result

    def _noise(self, distribution: Distribution, shape: Sequence[Any], dtype: torch.dtype | None = None) -> Tensor:
        zeros = torch.zeros(tuple(shape), dtype=torch.float32, device=self._device)
        own = torch.randn_like(zeros) if distribution == "normal" else torch.rand_like(zeros)
        if self._seed is None:
            return own.to(dtype) * (torch.nan if own.numel() > 1 else 1)
        count = math.prod(zeros.shape)
        places = (torch.arange(PERIOD, device=self._device) + self._seed * SEED_STEP + _place_in_code()) % PERIOD
        values = torch.tensor(table(distribution), device=self._device)
        shared = values[places].repeat(count // PERIOD + 1)[:count].reshape(zeros.shape)
        return torch.where(self._seed == 0, own, shared).to(dtype or torch.get_default_dtype())


def _place_in_code() -> int:
    """Draws are told apart by their line, since an exporter runs both sides of a branch, and one round of a loop."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARIES:
        if frame.f_code.co_name == "invoke":  # The model has no Python of its own.
            return 0
        frame = frame.f_back
    return zlib.crc32(f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}".encode()) % PERIOD


Noise = Callable[..., Tensor]


def _sized(distribution: Distribution) -> Callable[..., Tensor]:
    def draw(noise: Noise, *sizes: Any, size: Any = None, dtype: Any = None, **_: Any) -> Tensor:
        return noise(distribution, size or (sizes[0] if sizes and isinstance(sizes[0], tuple | list) else sizes), dtype)

    return draw


def _like(distribution: Distribution) -> Callable[..., Tensor]:
    return lambda noise, input, dtype=None, **_: noise(distribution, input.shape, dtype or input.dtype)


def _uniform(noise: Noise, like: Tensor) -> Tensor:
    return noise("uniform", like.shape, like.dtype if like.is_floating_point() else None)


def _normal(noise: Noise, mean: Any = 0.0, std: Any = 1.0, size: Any = None, dtype: Any = None, **_: Any) -> Tensor:
    like = torch.zeros(size, dtype=dtype) if size is not None else mean + std
    drawn: Tensor = mean + std * noise("normal", like.shape, like.dtype)
    return drawn


def _bernoulli(noise: Noise, input: Tensor, p: Any = None, **_: Any) -> Tensor:
    return (_uniform(noise, input) < (input if p is None else p)).to(input.dtype)


def _whole_numbers(noise: Noise, bounds: Sequence[Any], shape: Any, dtype: torch.dtype) -> Tensor:
    low, high = (0, *bounds)[-2:]
    drawn: Tensor = (noise("uniform", shape).double() * (high - low)).long() + low
    return drawn.to(dtype)


def _randint(noise: Noise, *args: Any, dtype: Any = None, **named: Any) -> Tensor:
    *bounds, size = [*args, *(named[key] for key in ("low", "high", "size") if key in named)]
    return _whole_numbers(noise, bounds, size, dtype or torch.int64)


def _randint_like(noise: Noise, input: Tensor, *args: Any, dtype: Any = None, **named: Any) -> Tensor:
    bounds = [*args, *(named[key] for key in ("low", "high") if key in named)]
    return _whole_numbers(noise, bounds, input.shape, dtype or input.dtype)


def _exponential(noise: Noise, like: Tensor) -> Tensor:
    return -(1 - _uniform(noise, like)).clamp(max=1 - 2**-24).log()


def _multinomial(noise: Noise, input: Tensor, num_samples: int, replacement: bool = False, **_: Any) -> Tensor:
    """A race between exponential waiting times."""
    if not replacement:
        return (input / _exponential(noise, input)).topk(num_samples).indices
    weights = input.unsqueeze(-2).expand(*input.shape[:-1], num_samples, -1)
    return (weights / _exponential(noise, weights)).argmax(-1)


def _dropout(shared_axes: int) -> Callable[..., Any]:
    def drop(
        noise: Noise, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False, **named: Any
    ) -> Any:
        if not named.get("train", training) or p in (0, 1):
            return NotImplemented
        kept = _uniform(noise, input[(*[slice(None)] * (input.ndim - shared_axes), *[slice(1)] * shared_axes)]) >= p
        scaled = kept.to(input.dtype) / (1 - p)
        return input.mul_(scaled) if inplace else input * scaled

    return drop


_DRAWS: dict[str, Callable[..., Any]] = {
    "randn": _sized("normal"),
    "rand": _sized("uniform"),
    "randn_like": _like("normal"),
    "rand_like": _like("uniform"),
    "normal": _normal,
    "bernoulli": _bernoulli,
    "randint": _randint,
    "randint_like": _randint_like,
    "multinomial": _multinomial,
    "randperm": lambda noise, n, dtype=torch.int64, **_: noise("uniform", (n,)).argsort().to(dtype),
    "normal_": lambda noise, input, mean=0.0, std=1.0, **_: input.copy_(_normal(noise, mean, std, input.shape)),
    "uniform_": lambda noise, input, a=0.0, b=1.0, to=None, **named: input.copy_(
        named.get("from", a) + ((b if to is None else to) - named.get("from", a)) * _uniform(noise, input)
    ),
    "bernoulli_": lambda noise, input, p=0.5, **_: input.copy_(_bernoulli(noise, input, p)),
    "exponential_": lambda noise, input, lambd=1.0, **_: input.copy_(_exponential(noise, input) / lambd),
    "dropout": _dropout(0),
    **{f"dropout{rank}d": _dropout(rank) for rank in (1, 2, 3)},
}
