"""Keep sizes and values as tensors where a model turns them into Python numbers or NumPy arrays."""

from __future__ import annotations

import functools
import inspect
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch._numpy as tensor_numpy
from torch import Tensor
from torch.nn.utils import rnn
from torch.utils._pytree import tree_leaves, tree_map

from modelport.backends.torch.repairs import counted, recurrent
from modelport.backends.torch.repairs.control_flow import gathered
from modelport.backends.torch.repairs.counted import Collected, Counted, Given, as_counted
from modelport.backends.torch.repairs.nodes import as_tensor, is_traced, is_tracing

ndarray: Any = vars(tensor_numpy)["ndarray"]  # torch's substitute for a NumPy array, which holds a tensor.


def _is_size(value: Any) -> bool:
    return is_traced(value) and value.ndim == 0 and value.dtype == torch.int64


def _real(value: Any) -> Tensor:
    """Python works in double precision, which decides which way `int(n * 0.1)` falls."""
    tensor = as_tensor(value)
    return (tensor if tensor.is_floating_point() else tensor.double()).reshape(())


def unwrap(value: Any) -> Any:
    return value.tensor if isinstance(value, ndarray) else value


def _is_real(value: Any) -> bool:
    """Whether this tensor stands for a Python float."""
    return is_traced(value) and value.ndim == 0 and value.dtype == torch.float64


def binary(name: str, left: Any, right: Any, in_place: bool = False) -> Any:
    if isinstance(left, Tensor) or isinstance(right, Tensor):
        left, right = unwrap(left), unwrap(right)
        if all(_is_size(side) or _is_real(side) or isinstance(side, int | float) for side in (left, right)):
            if name == "truediv" or any(_is_real(side) or isinstance(side, float) for side in (left, right)):
                # The exporter would compute in float32 between scalars, so they get an axis for the moment.
                return getattr(operator, name)(_real(left).reshape(1), _real(right).reshape(1)).reshape(())
        else:
            left, right = _as_factor(left, right), _as_factor(right, left)
    # `n += 1` rebinds a number; on the tensor that stands for it, it would change every alias too.
    rebinds = not in_place or (is_traced(left) and left.ndim == 0)
    return getattr(operator, name if rebinds else f"i{name}")(left, right)


def _as_factor(value: Any, other: Any) -> Any:
    """A Python float takes the dtype of the tensor that it meets."""
    if _is_real(value) and isinstance(other, Tensor):
        return value.to(other.dtype if other.is_floating_point() else torch.float32)
    return value


def _extreme(pair: Callable[..., Tensor], whole: Callable[..., Tensor], *values: Any) -> Tensor:
    if len(values) == 1 and isinstance(values[0], Tensor | Collected):
        return whole(values[0].join(0, True) if isinstance(values[0], Collected) else values[0])
    tensors = [as_tensor(value) for value in (values[0] if len(values) == 1 else values)]
    dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
    return functools.reduce(pair, [tensor.to(dtype) for tensor in tensors])


def _length(items: Any) -> Any:
    return items.length if isinstance(items, Counted) else items.shape[0] if is_traced(items) else len(items)


def _sum(items: Any, start: Any = 0) -> Any:
    if isinstance(items, Collected | Tensor):
        return (items.join(0, True) if isinstance(items, Collected) else items).sum(0) + start
    return sum(items, start)


def _to_tensor(data: Any, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
    if isinstance(data, Collected):
        data = data.join(0, True)
    if isinstance(data, list | tuple):
        parts = [_to_tensor(part, dtype) for part in data]
        common = functools.reduce(torch.promote_types, [part.dtype for part in parts])
        return torch.stack([part.to(common) for part in parts])
    tensor = as_tensor(unwrap(data))
    was_float = tensor.dtype == torch.float64 and tensor.ndim == 0
    return tensor.to(dtype or (torch.float32 if was_float else tensor.dtype))


def joined(new_axis: bool, tensors: Any, dim: int = 0) -> Tensor:
    if isinstance(tensors, Collected):
        return tensors.join(dim, new_axis)
    if isinstance(tensors, Given) and is_tracing():
        return joined(new_axis, gathered(tensors, list), dim)
    return (torch.stack if new_axis else torch.cat)(list(tensors), dim)


def _padded(sequences: Any, batch_first: bool = False, padding_value: float = 0.0) -> Tensor:
    each_of: Any = gathered if isinstance(sequences, Counted) else lambda items, make: make(items)
    longest = joined(True, each_of(sequences, lambda items: [as_tensor(item.shape[0]) for item in items])).max()

    def pad(item: Tensor) -> Tensor:
        rest = item.new_ones(longest - item.shape[0], *item.shape[1:])  # type: ignore[call-overload]
        return torch.cat([item, (rest * padding_value).to(item.dtype)])

    return joined(True, each_of(sequences, lambda items: list(map(pad, items))), 0 if batch_first else 1)


def _whole(round_off: Callable[[Tensor], Tensor]) -> Callable[[Any], Tensor]:
    return lambda value: (round_off(value) if value.is_floating_point() else value).long().reshape(())


def _isinstance(value: Any, kinds: Any) -> bool:
    stands_for = {recurrent.Padded: rnn.PackedSequence, ndarray: np.ndarray}.get(type(value))
    return isinstance(value, kinds) or bool(stands_for and issubclass(stands_for, kinds))


def _if_listed(function: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    return lambda items, *rest: (replacement if isinstance(items, Counted | Tensor) else function)(items, *rest)


_NUMBERS: dict[Any, Callable[..., Any]] = {
    int: _whole(lambda value: value),
    float: _real,
    bool: lambda value: value.bool().reshape(()),
    round: lambda value, digits=None: _whole(torch.round)(value) if digits is None else value.round(decimals=digits),
    len: _length,
    min: functools.partial(_extreme, torch.minimum, torch.min),
    max: functools.partial(_extreme, torch.maximum, torch.max),
    sum: _sum,
    divmod: lambda a, b: (a // b, a % b),
    isinstance: _isinstance,
    math.ceil: _whole(torch.ceil),
    math.floor: _whole(torch.floor),
    math.trunc: _whole(lambda value: value),
    math.isqrt: lambda value: _real(value).sqrt().floor().long(),
    math.fabs: lambda value: _real(value).abs(),
    math.pow: lambda base, exponent: binary("pow", _real(base), exponent),
    math.log: lambda value, base=math.e: binary("truediv", _real(value).log(), math.log(base)),
    math.prod: lambda values: functools.reduce(operator.mul, values),
    **{
        getattr(math, name): lambda value, name=name: getattr(torch, name)(_real(value))
        for name in ("sqrt", "exp", "log2", "log10", "log1p", "sin", "cos", "tanh", "isnan", "isinf", "isfinite")
    },
    torch.tensor: _to_tensor,
    torch.as_tensor: _to_tensor,
    torch.from_numpy: unwrap,
    torch.equal: lambda a, b: (a == b).all(),
}
_SEQUENCES: dict[Any, Callable[..., Any]] = {
    range: counted.counted_range,
    zip: counted.counted_zip,
    enumerate: _if_listed(enumerate, counted.counted_enumerate),
    reversed: _if_listed(reversed, lambda items: as_counted(items)[::-1]),
    list: _if_listed(list, as_counted),
    torch.unbind: counted.rows_of,
    torch.split: counted.counted_split,
    torch.stack: functools.partial(joined, True),
    torch.cat: functools.partial(joined, False),
    rnn.pad_sequence: _padded,
    rnn.pack_padded_sequence: recurrent.pack,
    rnn.pad_packed_sequence: recurrent.unpack,
}
_METHODS: dict[str, Callable[..., Any]] = {
    "item": lambda tensor: tensor.reshape(()),
    "tolist": lambda tensor: tensor,
    "numpy": lambda tensor, **_: ndarray(tensor),
}
_SEQUENCE_METHODS: dict[str, Callable[..., Any]] = {"unbind": counted.rows_of, "split": counted.counted_split}


def _follows_input(leaf: Any) -> bool:
    return isinstance(leaf, Tensor | Counted | ndarray | recurrent.Padded)


def substitute(function: Any, flow: bool) -> Any:
    """What to call in place of `function`. With `flow`, also what only an ONNX graph can hold."""
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, Tensor | ndarray):
        method = (_METHODS | _SEQUENCE_METHODS if flow else _METHODS).get(name)
        if method and (isinstance(owner, Tensor) or name in ("item", "tolist")):
            return functools.partial(method, unwrap(owner))
    if isinstance(function, torch.nn.RNNBase) and flow:
        layers = functools.partial(recurrent.run_layers, function)
        return lambda input, *a, **k: (layers if isinstance(input, recurrent.Padded) else function)(input, *a, **k)
    library = str(getattr(function, "__module__", None) or type(function).__module__)
    replacement = None
    if library.startswith(("builtins", "math", "torch")) and not isinstance(function, torch.nn.Module):
        replacements = _NUMBERS | _SEQUENCES if flow else _NUMBERS
        replacement = replacements.get(function) if owner is None or inspect.ismodule(owner) else None
    elif library.startswith("numpy") and not isinstance(owner, np.ndarray):
        replacement = _through_torch(
            getattr(tensor_numpy, library.split(".")[1], None) if "." in library else None, name
        )
    if replacement is None:
        return function

    def call(*args: Any, **kwargs: Any) -> Any:
        if not any(map(_follows_input, tree_leaves((args, kwargs)))) or "key" in kwargs:
            return function(*args, **kwargs)
        if function in (int, float, bool, round) or library == "math":
            args = tuple(map(unwrap, args))
        return replacement(*args, **kwargs)

    return call


def _through_torch(package: Any, name: str) -> Callable[..., Any] | None:
    """torch's own implementation of NumPy's functions, which the tracer can see into."""
    twin = getattr(package if package in (tensor_numpy.linalg, tensor_numpy.fft) else tensor_numpy, name, None)
    if twin is None:
        return None
    if isinstance(twin, type):  # np.float32(n) is a cast.
        return lambda value: as_tensor(unwrap(value)).to(getattr(torch, name))

    def call(*args: Any, **kwargs: Any) -> Any:
        result = twin(*tree_map(_plain, args), **tree_map(_plain, kwargs))
        from_sizes = not any(isinstance(leaf, ndarray) for leaf in tree_leaves(args))
        return unwrap(result) if from_sizes and getattr(result, "ndim", None) == 0 else result

    return call


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return ndarray(torch.from_numpy(value))
    return np.dtype(value).name if isinstance(value, np.dtype | type) else value
