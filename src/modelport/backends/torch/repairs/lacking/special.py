"""Functions of single values: gamma and error functions, hyperbolic ones, signs and bits."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.nodes import as_tensor, is_tracing, node, untraced

_SHIFT = 8  # From here on, three terms of Stirling's series are as exact as float32.
_FRACTION_FROM, _FRACTION_TERMS = 2.0, 16
_NEWTON_STEPS = 4
_ROOT_2, _ROOT_PI = math.sqrt(2), math.sqrt(math.pi)


def _in_double(function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda input: function(input.double()).to(input.dtype if input.is_floating_point() else torch.float32)


def _lgamma(x: Tensor) -> Tensor:
    positive = torch.where(x > 0, x, 1 - x)
    z = positive + _SHIFT
    series = (
        (z - 0.5) * z.log() - z + math.log(2 * math.pi) / 2 + (1 / 12 - (1 / 360 - 1 / (1260 * z * z)) / (z * z)) / z
    )
    found = series - sum((positive + step).log() for step in range(_SHIFT))
    return torch.where(x > 0, found, math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - found)


def _digamma(x: Tensor) -> Tensor:
    positive, angle = torch.where(x >= 0, x, 1 - x), math.pi * (x - x.round())
    z = positive + _SHIFT
    series = z.log() - 0.5 / z - (1 / 12 - (1 / 120 - 1 / (252 * z * z)) / (z * z)) / (z * z)
    found = series - sum(1 / (positive + step) for step in range(_SHIFT))
    reflected = (found - math.pi * angle.cos() / angle.sin()).masked_fill(angle == 0, torch.nan)
    return torch.where(x >= 0, found, reflected)


def _log_erfc(x: Tensor) -> Tensor:
    """Far out, 1 - erf has no digits left, and Laplace's continued fraction takes over."""
    fraction = far = x.clamp(min=_FRACTION_FROM)
    for term in range(_FRACTION_TERMS, 0, -1):
        fraction = far + term / 2 / fraction
    return torch.where(x < _FRACTION_FROM, (1 - x.erf()).log(), -far * far - (fraction * _ROOT_PI).log())


def _erfc_inverse(y: Tensor) -> Tensor:
    goal = torch.minimum(y, 2 - y).log()
    x = (-goal).sqrt()
    for _ in range(_NEWTON_STEPS):
        now = _log_erfc(x)
        x = x + (now - goal) * (now + x * x).exp() * _ROOT_PI / 2
    x = x.masked_fill(goal == -torch.inf, torch.inf)
    return torch.where(y > 1, -x, x)


def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    apart = (input - other).abs().masked_fill(input == other, 0.0)  # Two infinities are not apart.
    return torch.maximum(input, other) + (-apart).exp().log1p()


def _trunc(input: Tensor) -> Tensor:
    return torch.where(input < 0, input.ceil(), input.floor()) if input.is_floating_point() else input


def _signbit(input: Tensor) -> Tensor:
    return (input < 0) | (1 / input < 0)


def _xlogy(input: Any, other: Any) -> Tensor:
    product: Tensor = input * (other.log() if isinstance(other, Tensor) else math.log(other))
    return product.masked_fill(as_tensor((input == 0) & (other == other)), 0.0)


def _nanmean(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return _nansum(input, dim, keepdim) / (input == input).to(input.dtype).sum(dim, keepdim)


def _nansum(input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor:
    return input.masked_fill(input != input, 0).sum(dim, keepdim)


def _isclose(input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    return (input == other) | (((input - other).abs() <= atol + rtol * other.abs()) & other.isfinite())


def _rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    mean = input.pow(2).mean(tuple(range(-len(normalized_shape), 0)), keepdim=True)
    normed = input * (mean + (torch.finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return normed if weight is None else normed * weight


def _as_node(operator: str, function: Callable[..., Tensor], input: Any, *others: Any) -> Any:
    """ONNX has it, and the TorchScript exporter does not know."""
    if not is_tracing() or not isinstance(input, Tensor):
        return NotImplemented
    with untraced():
        result = function(input, *others)
    if result.dtype == torch.bool:
        return NotImplemented
    return node(operator, [as_tensor(each).to(result.dtype) for each in (input, *others)], [result])[0]


def _floor_divide(input: Any, other: Any) -> Any:
    """The exporter rounds towards zero. That is right for sizes, which are the tensors with no axis."""
    return torch.div(input, other, rounding_mode="floor") if getattr(input, "ndim", 0) else NotImplemented


def _over_axes(is_all: bool, input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The exporter takes several axes for none."""
    if not isinstance(dim, tuple | list):
        return NotImplemented
    exceptions = (input == 0 if is_all else input != 0).long().sum(dim, keepdim)
    return exceptions == 0 if is_all else exceptions > 0


_IN_DOUBLE: dict[str, Callable[[Tensor], Tensor]] = {
    "lgamma": _lgamma,
    "gammaln": _lgamma,
    "digamma": _digamma,
    "erfc": lambda x: _log_erfc(x).exp(),
    "erfcx": lambda x: (_log_erfc(x) + x * x).exp(),
    "erfinv": lambda x: _erfc_inverse(1 - x),
    "ndtr": lambda x: _log_erfc(-x / _ROOT_2).exp() / 2,
    "log_ndtr": lambda x: _log_erfc(-x / _ROOT_2) - math.log(2),
    "ndtri": lambda x: -_ROOT_2 * _erfc_inverse(2 * x),
    "expm1": lambda x: torch.where(x.abs() < 1e-6, x + x * x / 2, x.exp() - 1),
    "exp2": lambda x: (x * math.log(2)).exp(),
    "entr": lambda x: (-_xlogy(x, x)).masked_fill(x < 0, -torch.inf),
}
_BITS = {"or": "BitwiseOr", "xor": "BitwiseXor"}

OPERATORS: dict[str, Callable[..., Any]] = {
    **{f"{prefix}{name}": _in_double(function) for prefix in ("", "special_") for name, function in _IN_DOUBLE.items()},
    **{
        function.__name__.lstrip("_"): function
        for function in (logaddexp, _trunc, _signbit, _xlogy, _nanmean, _nansum, _isclose, _rms_norm)
    },
    **{
        name: functools.partial(_as_node, name.capitalize(), getattr(torch, name))
        for name in ("sinh", "cosh", "asinh", "acosh", "atanh")
    },
    **{
        spelling: functools.partial(_as_node, operator, getattr(torch, f"bitwise_{name}"))
        for name, operator in _BITS.items()
        for spelling in (f"{name}__", f"bitwise_{name}")
    },
    **dict.fromkeys(("invert__", "bitwise_not"), functools.partial(_as_node, "BitwiseNot", torch.bitwise_not)),
    "rshift__": lambda input, other: torch.div(input, 2**other, rounding_mode="floor"),
    **dict.fromkeys(("floordiv__", "floor_divide"), _floor_divide),
    "all": functools.partial(_over_axes, True),
    "any": functools.partial(_over_axes, False),
    "special_xlogy": _xlogy,
    "frac": lambda input: input - _trunc(input),
    "sgn": lambda input: input.sign(),
    "copysign": lambda input, other: torch.where(_signbit(as_tensor(other)), -input.abs(), input.abs()),
    "heaviside": lambda input, values: torch.where(input == 0, values, (input > 0).to(input.dtype)),
    "deg2rad": lambda input: input * (math.pi / 180),
    "rad2deg": lambda input: input * (180 / math.pi),
    "fmax": lambda input, other: torch.where((input > other) | (other != other), input, other),
    "fmin": lambda input, other: torch.where((input < other) | (other != other), input, other),
    "isneginf": lambda input: input == -torch.inf,
    "isposinf": lambda input: input == torch.inf,
    "float_power": lambda input, exponent: as_tensor(input).double() ** exponent,
    "ldexp": lambda input, other: input * 2.0**other,
    "addcdiv": lambda input, tensor1, tensor2, value=1: input + value * tensor1 / tensor2,
    "threshold": lambda input, threshold, value, inplace=False: (
        NotImplemented if inplace else input.masked_fill(input <= threshold, value)
    ),
}
