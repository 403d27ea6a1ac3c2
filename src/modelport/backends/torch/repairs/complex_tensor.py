"""A complex tensor as two real ones, since ONNX has no complex arithmetic."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.nodes import INTERNALS, untraced

# f(a + ib) = f(a) + i f(b) for these, whatever their other arguments.
_LINEAR = frozenset(
    """__getitem__ chunk clone contiguous cumsum detach diff expand expand_as flatten
    flip gather index_select mean moveaxis movedim narrow neg pad permute repeat repeat_interleave reshape roll select
    split squeeze sum swapaxes t tile transpose unbind unflatten unfold unsqueeze view cpu resolve_conj zeros_like
    new_zeros""".split()  # noqa: SIM905
)
_REAL_TYPES = {torch.complex64: torch.float32, torch.complex128: torch.float64}


def atan2(input: Tensor, other: Tensor) -> Tensor:
    """Exporters divide first, which gives NaN at the origin. 1 / x tells the two zeros apart, as torch does."""
    left, below = ((part < 0) | (1 / part < 0) for part in (other, input))
    ratio = torch.where(input.abs() == other.abs(), input.sign() * other.sign(), input / other)  # Also if infinite.
    slope = torch.where(input == 0, torch.zeros_like(input), ratio.atan())
    return slope + left.to(slope.dtype) * math.pi * (1 - 2 * below.to(slope.dtype))


def is_complex(value: Any) -> bool:
    return isinstance(value, Complex | complex) or (isinstance(value, Tensor) and value.dtype.is_complex)


def lift(value: Any) -> Complex:
    if isinstance(value, Complex):
        return value
    with untraced(), INTERNALS.DisableTorchFunction():
        if is_complex(value):  # A weight or a literal: its parts enter the graph as constants.
            whole = torch.as_tensor(value).detach().resolve_conj()
            return Complex(whole.real.clone(), whole.imag.clone())
        value = torch.as_tensor(value)
    return Complex(value, torch.zeros_like(value))


class Complex:
    def __init__(self, real: Tensor, imag: Tensor) -> None:
        self.real, self.imag = real, imag

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func.__name__, func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "device", "size", "dim", "numel"):
            return getattr(self.real, name)
        if name == "dtype":
            return torch.complex128 if self.real.dtype == torch.float64 else torch.complex64
        if name in ("T", "mT"):
            return Complex(getattr(self.real, name), getattr(self.imag, name))
        if name not in _LINEAR and name.removesuffix("_") not in _OPERATORS:
            raise AttributeError(f"{name} of a complex tensor is not supported")
        return lambda *args, **kwargs: apply(name, getattr(Tensor, name, None), (self, *args), kwargs)

    def __getitem__(self, index: Any) -> Complex:
        return Complex(self.real[index], self.imag[index])

    def __setitem__(self, index: Any, value: Any) -> None:
        self.real, self.imag = self.real.clone(), self.imag.clone()
        self.real[index], self.imag[index] = lift(value).real, lift(value).imag


def apply(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function, some of whose arguments are complex."""
    if name == "__setitem__":
        raise NotImplementedError("writing into a complex tensor that was made outside forward is not supported")
    if name in _LINEAR:
        first, rest = lift(args[0]), [value.real if isinstance(value, Complex) else value for value in args[1:]]
        if name == "pad" and kwargs.get("value"):
            raise NotImplementedError("padding a complex tensor with a value is not supported")
        real, imag = (func(part, *rest, **kwargs) for part in (first.real, first.imag))
        return tuple(map(Complex, real, imag)) if isinstance(real, tuple) else Complex(real, imag)
    bare = name.strip("_")
    if bare not in _OPERATORS and name.startswith("__r"):
        return _OPERATORS[bare[1:]](args[1], args[0])
    if bare not in _OPERATORS:
        raise NotImplementedError(f"{name} of a complex tensor is not supported")
    result = _OPERATORS[bare](*args, **kwargs)
    if name == f"{bare}_" and isinstance(args[0], Complex):
        args[0].real, args[0].imag = result.real, result.imag
    return result


def _add(a: Any, b: Any, combine: Callable[[Any, Any], Any] = operator.add) -> Complex:
    a, b = lift(a), lift(b)
    return Complex(combine(a.real, b.real), combine(a.imag, b.imag))


def _product(multiply: Callable[[Any, Any], Any], a: Any, b: Any) -> Complex:
    if not is_complex(a) or not is_complex(b):
        pairs = [(lift(x).real, lift(x).imag) if is_complex(x) else (x, x) for x in (a, b)]
        return Complex(*(multiply(left, right) for left, right in zip(*pairs, strict=True)))
    a, b = lift(a), lift(b)
    real = multiply(a.real, b.real) - multiply(a.imag, b.imag)
    return Complex(real, multiply(a.real, b.imag) + multiply(a.imag, b.real))


def _power(z: Any) -> Tensor:
    z = lift(z)
    squared: Tensor = z.real * z.real + z.imag * z.imag
    return squared


def _conj(z: Any) -> Complex:
    return Complex(lift(z).real, -lift(z).imag)


def _divide(a: Any, b: Any) -> Complex:
    if is_complex(b):
        a, b = _product(operator.mul, a, _conj(b)), _power(b)
    return _product(operator.truediv, a, b)


def _polar(abs: Tensor, angle: Tensor) -> Complex:
    return Complex(abs * angle.cos(), abs * angle.sin())


def _angle(z: Any) -> Tensor:
    return atan2(lift(z).imag, lift(z).real)


def _pow(z: Any, exponent: float) -> Complex:
    return _product(operator.mul, z, z) if exponent == 2 else _polar(_power(z) ** (exponent / 2), _angle(z) * exponent)


def _join(join: Callable[..., Tensor], tensors: Any, *args: Any, **kwargs: Any) -> Complex:
    parts = [lift(tensor) for tensor in tensors]
    return Complex(join([z.real for z in parts], *args, **kwargs), join([z.imag for z in parts], *args, **kwargs))


def _einsum(equation: str, *operands: Any) -> Complex:
    a, b = operands[0] if len(operands) == 1 else operands
    return _product(functools.partial(torch.einsum, equation), a, b)


def _to(z: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)), torch.complex64)
    z = lift(z)
    return (
        Complex(z.real.to(_REAL_TYPES[dtype]), z.imag.to(_REAL_TYPES[dtype])) if dtype.is_complex else z.real.to(dtype)
    )


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": _add,
    "sub": functools.partial(_add, combine=operator.sub),
    "mul": functools.partial(_product, operator.mul),
    **dict.fromkeys(("matmul", "bmm", "mm"), functools.partial(_product, operator.matmul)),
    **dict.fromkeys(("div", "truediv"), _divide),
    **dict.fromkeys(("abs", "absolute"), lambda z: _power(z).sqrt()),
    **dict.fromkeys(("conj", "conj_physical"), _conj),
    **dict.fromkeys(("cat", "concat"), functools.partial(_join, torch.cat)),
    "stack": functools.partial(_join, torch.stack),
    "angle": _angle,
    "pow": _pow,
    "square": lambda z: _pow(z, 2),
    "sqrt": lambda z: _pow(z, 0.5),
    "exp": lambda z: _polar(lift(z).real.exp(), lift(z).imag),
    "log": lambda z: Complex(_power(z).log() / 2, _angle(z)),
    "sgn": lambda z: _divide(z, _power(z).sqrt().clamp(min=1e-38)),
    "real": lambda z: lift(z).real,
    "imag": lambda z: lift(z).imag,
    "view_as_real": lambda z: torch.stack((lift(z).real, lift(z).imag), -1),
    "where": lambda condition, a, b: _add(a, b, functools.partial(torch.where, condition)),
    "masked_fill": lambda z, mask, value: _add(value, z, functools.partial(torch.where, mask)),
    "einsum": _einsum,
    "to": _to,
    "is_complex": lambda z: True,
    "size": lambda z, *axis: lift(z).real.size(*axis),
    "dim": lambda z: lift(z).real.ndim,
}

for _name in ("add", "sub", "mul", "truediv", "matmul"):
    setattr(Complex, f"__{_name}__", lambda a, b, name=_name: _OPERATORS[name](a, b))
    setattr(Complex, f"__r{_name}__", lambda a, b, name=_name: _OPERATORS[name](b, a))
for _name, _method in (("pow", _pow), ("abs", _OPERATORS["abs"]), ("neg", lambda z: Complex(-z.real, -z.imag))):
    setattr(Complex, f"__{_name}__", _method)


def _filled(func: Callable[..., Tensor]) -> Callable[..., Any]:
    def make(*args: Any, dtype: torch.dtype | None = None, **kwargs: Any) -> Any:
        if dtype not in _REAL_TYPES:
            return NotImplemented
        return Complex(*(func(*args, dtype=_REAL_TYPES[dtype], **kwargs) for _ in range(2)))

    return make


# Functions that make a complex tensor from real ones.
MAKERS: dict[str, Callable[..., Any]] = {
    "complex": lambda real, imag: Complex(*torch.broadcast_tensors(real, imag)),
    "polar": _polar,
    "view_as_complex": lambda input: Complex(input[..., 0], input[..., 1]),
    "zeros": _filled(torch.zeros),
}
