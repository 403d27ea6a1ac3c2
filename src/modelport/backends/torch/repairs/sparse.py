"""A sparse matrix as its indices and values, since ONNX has no sparse arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.nodes import INTERNALS, untraced
from modelport.backends.torch.repairs.scatter import index_add, index_put


def is_sparse(value: Any) -> bool:
    return isinstance(value, Sparse) or (isinstance(value, Tensor) and value.layout != torch.strided)


def hide_from_exporter(module: torch.nn.Module) -> None:
    """Make its sparse weights and buffers plain attributes. The exporter would make inputs of them."""
    for part in module.modules():
        for held in () if isinstance(part, torch.jit.ScriptModule) else (part._buffers, part._parameters):
            for name in [name for name, value in held.items() if is_sparse(value)]:
                vars(part)[name] = held.pop(name).detach()  # type: ignore[union-attr]


class Sparse:
    """An entry may come more than once, and then counts as their sum. It `is_coalesced` if none does."""

    is_sparse = True

    def __init__(self, indices: Tensor, values: Tensor, shape: Sequence[Any], is_coalesced: bool = False) -> None:
        self.places, self.entries, self.shape, self.is_unique = indices, values, tuple(shape), is_coalesced
        self.dtype, self.device, self.ndim = values.dtype, values.device, len(self.shape)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func.__name__, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return _transposed(self)
        if name.strip("_") not in _OPERATORS:
            raise AttributeError(f"{name} of a sparse tensor is not supported. Call to_dense() first")
        return lambda *args, **kwargs: apply(name, (self, *args), kwargs)

    def __matmul__(self, other: Any) -> Tensor:
        return _product(self, other)

    def __rmatmul__(self, other: Any) -> Tensor:
        return _product(other, self)

    def __mul__(self, other: Any) -> Any:
        return _scaled(self, other)

    __rmul__ = __mul__


def lift(value: Any) -> Any:
    """A weight's parts enter the graph as constants."""
    if isinstance(value, Sparse) or not is_sparse(value):
        return value
    with untraced(), INTERNALS.DisableTorchFunction():
        whole = value.detach().to_sparse_coo().coalesce()
        return Sparse(whole.indices().clone(), whole.values().clone(), whole.shape, is_coalesced=True)


def apply(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call a torch function, some of whose arguments are sparse."""
    if (operator := _OPERATORS.get(name.strip("_").removeprefix("sparse_"))) is None:
        raise NotImplementedError(f"{name} of a sparse tensor is not supported. Call to_dense() first")
    return operator(*map(lift, args), **kwargs)


def _dense(matrix: Any) -> Tensor:
    if not isinstance(matrix, Sparse):
        return torch.as_tensor(matrix)
    zeros = torch.zeros(matrix.shape, dtype=matrix.dtype)
    result: Tensor = index_put(zeros, matrix.places.unbind(0), matrix.entries, accumulate=True)
    return result


def _transposed(matrix: Sparse, *axes: int) -> Sparse:
    if matrix.ndim != 2:
        raise NotImplementedError("only a sparse tensor of two axes can be transposed. Call to_dense() first")
    return Sparse(torch.stack([matrix.places[1], matrix.places[0]]), matrix.entries, matrix.shape[::-1])


def _product(left: Any, right: Any) -> Tensor:
    """Its time grows with the entries, and not with the matrix."""
    left, right = lift(left), lift(right)
    if isinstance(left, Sparse) and left.ndim == 2 and not isinstance(right, Sparse) and right.ndim <= 2:
        terms = right.index_select(0, left.places[1]) * left.entries.reshape(-1, *[1] * (right.ndim - 1))
        return index_add(right.new_zeros(left.shape[0], *right.shape[1:]), 0, left.places[0], terms)
    if isinstance(right, Sparse) and right.ndim == 2 and not isinstance(left, Sparse) and left.ndim == 2:
        return _product(_transposed(right), left.t()).t()
    return _dense(left) @ _dense(right)


def _scaled(one: Any, other: Any) -> Any:
    matrix, factor = (one, other) if isinstance(one, Sparse) else (other, one)
    if getattr(factor, "ndim", 0):
        return _dense(one) * _dense(other)
    return Sparse(matrix.places, matrix.entries * factor, matrix.shape, matrix.is_unique)


def _part(name: str, matrix: Sparse) -> Any:
    if not matrix.is_unique:
        raise NotImplementedError("the indices and values of a sparse tensor that is made in forward cannot be read")
    return getattr(matrix, name)


def _made(indices: Any, values: Any, size: Any = None, dtype: Any = None, **_: Any) -> Any:
    if size is None:
        raise NotImplementedError("a sparse tensor needs its size. Give sparse_coo_tensor one")
    return Sparse(torch.as_tensor(indices), torch.as_tensor(values, dtype=dtype), size)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mm", "spmm", "matmul", "mv", "bmm"), _product),
    **dict.fromkeys(("t", "transpose", "T", "mT"), _transposed),
    **dict.fromkeys(("coalesce", "detach", "clone", "cpu", "to_sparse", "to_sparse_csr"), lambda matrix: matrix),
    **dict.fromkeys(("mul", "rmul"), _scaled),
    "rmatmul": lambda right, left: _product(left, right),
    "addmm": lambda input, left, right, beta=1, alpha=1: beta * input + alpha * _product(left, right),
    "linear": lambda input, weight, bias=None: _product(input, _transposed(weight)) + (0 if bias is None else bias),
    "to": lambda matrix, *args, **kwargs: Sparse(matrix.places, matrix.entries.to(*args, **kwargs), matrix.shape),
    "float": lambda matrix: Sparse(matrix.places, matrix.entries.float(), matrix.shape, matrix.is_unique),
    "sum": lambda matrix, *args, **kwargs: _dense(matrix).sum(*args, **kwargs),
    "size": lambda matrix, dim=None: matrix.shape if dim is None else matrix.shape[dim],
    "dim": lambda matrix: matrix.ndim,
    "to_dense": _dense,
    "indices": functools.partial(_part, "places"),
    "values": functools.partial(_part, "entries"),
}
# For dense arguments: a tensor that forward makes sparse stays dense in the graph.
MAKERS: dict[str, Callable[..., Any]] = {
    "sparse_coo_tensor": _made,
    **dict.fromkeys(("to_sparse", "to_sparse_csr", "to_dense", "coalesce"), lambda tensor, *_: tensor),
    "_sparse_mm": _product,
}
