"""Inverses, linear systems and determinants."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from modelport.backends.torch.repairs.lacking.repeat import doubling, repeat
from modelport.backends.torch.repairs.nodes import concrete

_RESULTS: Any = torch.return_types
_HALVINGS, _TERMS = 20, 8  # For the exponential, which is then good for norms up to some ten thousand.


def _turned(matrix: Tensor) -> Tensor:
    return matrix.transpose(-1, -2)


def _identity(like: Tensor) -> Tensor:
    places = torch.arange(like.shape[-1])
    return (places[:, None] == places).to(like.dtype)


def _eliminate(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting. Gives the solution, and pivots whose product is the determinant."""
    size = matrix.shape[-1]
    rows, zeros = torch.arange(size)[:, None], torch.zeros_like(matrix[..., :1]) + torch.zeros_like(right[..., :1])

    def step(index: Tensor, both: Tensor, pivots: Tensor) -> tuple[Tensor, Tensor]:
        here = index.reshape(1)
        best = both.index_select(-1, here).abs().masked_fill(rows < index, -1.0).argmax(-2, keepdim=True)
        order = torch.where(rows == index, best, torch.where(rows == best, index, rows))
        both = both.gather(-2, order.expand_as(both))
        row = both.index_select(-2, here)
        pivot = row.index_select(-1, here)
        row = row / pivot
        both = torch.where(rows == index, row, both - both.index_select(-1, here) * row)
        return both, torch.where(rows == index, torch.where(best == index, pivot, -pivot), pivots)

    both, pivots = repeat(size, step, torch.cat([matrix + zeros, right + zeros], -1).double(), zeros.double())
    return both[..., size:].to(matrix.dtype), pivots[..., 0]


def inverse(A: Tensor) -> Tensor:
    return _eliminate(A, _identity(A))[0]


def inv_ex(A: Tensor, *, check_errors: bool = False) -> Any:
    solution, pivots = _eliminate(A, _identity(A))
    is_zero = (pivots == 0).int()
    return _RESULTS.linalg_inv_ex((solution, ((is_zero.argmax(-1) + 1) * is_zero.amax(-1)).int()))


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    if not left:
        return _turned(solve(_turned(A), _turned(B)))
    is_vector = B.ndim == 1 or [*map(concrete, B.shape)] == [*map(concrete, A.shape[:-1])]
    return _eliminate(A, B[..., None])[0][..., 0] if is_vector else _eliminate(A, B)[0]


def slogdet(A: Tensor) -> Any:
    pivots = _eliminate(A, A[..., :1])[1]
    pivots = pivots.masked_fill(pivots != pivots, 0.0)  # Those after a zero.
    return _RESULTS.linalg_slogdet((pivots.sign().prod(-1).to(A.dtype), pivots.abs().log().sum(-1).to(A.dtype)))


def logdet(input: Tensor) -> Tensor:
    """The determinant itself soon leaves float32's range."""
    sign, size = slogdet(input)
    result: Tensor = size.masked_fill(sign < 0, torch.nan)
    return result


def cholesky(A: Tensor, upper: bool = False) -> Tensor:
    places = torch.arange(A.shape[-1])

    def step(index: Tensor, rest: Tensor, lower: Tensor) -> tuple[Tensor, Tensor]:
        column = rest.index_select(-1, index.reshape(1))
        column = (column / column.index_select(-2, index.reshape(1)).sqrt()).masked_fill(places[:, None] < index, 0.0)
        return rest - column * _turned(column), torch.where(places == index, column, lower)

    wide = (_turned(A) if upper else A).double()
    lower = repeat(A.shape[-1], step, wide, torch.zeros_like(wide))[1].to(A.dtype)
    return _turned(lower) if upper else lower


def _triangular_inverse(matrix: Tensor, upper: bool, is_unit: bool = False) -> Tensor:
    """Each round joins the inverses of two neighbouring blocks on the diagonal."""
    columns = torch.arange(matrix.shape[-1])
    rows, identity = columns[:, None], _identity(matrix)
    is_read = rows < columns if upper else rows > columns

    def step(size: Tensor, found: Tensor) -> tuple[Tensor]:
        joins = (rows // (2 * size) == columns // (2 * size)) & (rows // size != columns // size)
        return (found - found @ matrix.masked_fill(~(joins & is_read), 0.0) @ found,)

    diagonal = torch.ones_like(matrix) if is_unit else matrix.masked_fill(rows != columns, 1.0)
    return doubling(matrix.shape[-1], step, identity / diagonal)[0]


def solve_triangular(A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False) -> Tensor:
    found = _triangular_inverse(A, upper, unitriangular)
    return found @ B if left else B @ found


def cholesky_inverse(L: Tensor, upper: bool = False) -> Tensor:
    found = _triangular_inverse(_turned(L) if upper else L, upper=False)
    return _turned(found) @ found


def cholesky_solve(B: Tensor, L: Tensor, upper: bool = False) -> Tensor:
    return (cholesky_inverse(L.double(), upper) @ B.double()).to(B.dtype)


def matrix_power(A: Tensor, n: int) -> Tensor:
    base = inverse(A) if n < 0 else A
    return functools.reduce(torch.matmul, [base] * abs(n)) if n else _identity(A).expand_as(A)


def matrix_exp(A: Tensor) -> Tensor:
    small, identity = A.double() / 2**_HALVINGS, _identity(A).double()
    found = identity
    for term in range(_TERMS, 0, -1):
        found = identity + small @ found / term
    for _ in range(_HALVINGS):
        found = found @ found
    return found.to(A.dtype)


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    return functools.reduce(torch.matmul, tensors)


def cov(input: Tensor, *, correction: int = 1) -> Any:
    if input.ndim != 2:
        return NotImplemented
    centred = input - input.mean(1, keepdim=True)
    return centred @ _turned(centred) / (input.shape[1] - correction)


def corrcoef(input: Tensor) -> Tensor:
    centred = input - input.mean(1, keepdim=True)
    unit = centred / (centred * centred).sum(1, keepdim=True).sqrt()
    return (unit @ _turned(unit)).clamp(-1, 1)


def kron(input: Tensor, other: Tensor) -> Any:
    if (input.ndim, other.ndim) != (2, 2):
        return NotImplemented
    return (input[:, None, :, None] * other[:, None]).flatten(2).flatten(0, 1)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: Any = None) -> Any:
    """The exporter's own version takes every `p` for 2."""
    if p == 2:
        return NotImplemented
    apart = (x1[..., None, :] - x2[..., None, :, :]).abs()
    return apart.amax(-1) if p == torch.inf else apart.pow(p).sum(-1).pow(1 / p)


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    products = ((input1[..., None, None, :] @ weight)[..., 0, :] * input2[..., None, :]).sum(-1)
    return products if bias is None else products + bias


def grouped_mm(input: Tensor, weight: Tensor, offs: Tensor | None = None, bias: Any = None, **_: Any) -> Any:
    """A mixture of experts: the rows are sorted by expert, and each run of them ends at its offset."""
    if offs is None or bias is not None or (input.ndim, weight.ndim) != (2, 3):
        return NotImplemented
    ends = [0, *(offs[expert].long() for expert in range(concrete(weight.shape[0])))]
    products = [input[ends[expert] : ends[expert + 1]] @ weight[expert] for expert in range(len(ends) - 1)]
    unrouted = input[ends[-1] :, :1].expand(-1, weight.shape[2])
    return torch.cat([*products, torch.zeros_like(unrouted)])


OPERATORS: dict[str, Callable[..., Any]] = {
    **{
        f"{prefix}{function.__name__}": function
        for prefix in ("", "linalg_")
        for function in (slogdet, cholesky, matrix_power, matrix_exp)
    },
    **{f"linalg_{function.__name__}": function for function in (inv_ex, solve, solve_triangular, multi_dot)},
    **{
        function.__name__: function
        for function in (inverse, logdet, cholesky_inverse, cholesky_solve, cov, corrcoef, kron, cdist, bilinear)
    },
    "linalg_inv": inverse,
    "linalg_vecdot": lambda x, y, dim=-1: (x * y).sum(dim),
    "inner": lambda input, other: torch.tensordot(input, other, ([input.ndim - 1], [other.ndim - 1])),
    "trace": lambda input: input.diagonal().sum(),
    "grouped_mm": grouped_mm,
    "grouped_mm_fallback": grouped_mm,
}
