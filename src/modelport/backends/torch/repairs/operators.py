"""While a model is being exported, swap the operators that exporters lack, or get wrong, for ones that they know."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from modelport.backends.torch.repairs import complex_tensor, pooling, registered, scatter, sparse, spectral
from modelport.backends.torch.repairs.complex_tensor import atan2
from modelport.backends.torch.repairs.lacking import images, layers, layouts, linear_algebra, ranks, scans, special
from modelport.backends.torch.repairs.nodes import is_tracing
from modelport.backends.torch.repairs.views import Views


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """A query that may see no key gives zeros in torch; exporters give NaN, or an average."""
    if attn_mask is None and not enable_gqa and not isinstance(scale, Tensor):
        return NotImplemented
    if enable_gqa:
        heads = torch.arange(query.shape[-3]) // (query.shape[-3] // key.shape[-3])
        key, value = key.index_select(-3, heads), value.index_select(-3, heads)
    scores = query @ key.transpose(-1, -2) * (query.shape[-1] ** -0.5 if scale is None else scale)
    if is_causal:
        scores = scores.masked_fill(torch.arange(key.shape[-2]) > torch.arange(query.shape[-2])[:, None], -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    return scores.softmax(-1).masked_fill(scores.amax(-1, keepdim=True) == -math.inf, 0.0) @ value


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """The exporter's own version leaves the example's sizes behind, which breaks nn.MultiheadAttention."""
    dim %= input.ndim
    return input.reshape(*input.shape[:dim], *sizes, *input.shape[dim + 1 :])


def unfold(input: Tensor, dimension: int, size: int, step: int) -> Tensor:
    starts = torch.arange((input.shape[dimension] - size) // step + 1) * step
    dimension %= input.ndim
    windows = input[(slice(None),) * dimension + (starts[:, None] + torch.arange(size),)]
    return windows.permute(*[axis for axis in range(windows.ndim) if axis != dimension + 1], dimension + 1)


def diff(input: Tensor, n: int = 1, dim: int = -1, prepend: Tensor | None = None, append: Tensor | None = None) -> Any:
    joined = torch.cat([part for part in (prepend, input, append) if part is not None], dim)
    before = (slice(None),) * (dim % input.ndim)
    for _ in range(n):
        joined = joined[(*before, slice(1, None))] - joined[(*before, slice(None, -1))]
    return joined


def outer(input: Tensor, vec2: Tensor) -> Any:
    """The exporter's own version does not promote mixed dtypes."""
    return input[:, None] * vec2 if input.dtype != vec2.dtype else NotImplemented


def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    """Exporters refuse the `stable` argument, though the TopK that they write is stable."""
    return NotImplemented if stable is None else input.sort(dim, descending)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    return NotImplemented if stable is None else input.sort(dim, descending).indices


def hypot(input: Tensor, other: Tensor) -> Tensor:
    return (input * input + other * other).sqrt()


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """torch clamps each norm; the exporter clamps their product, which differs for quiet inputs."""
    x1, x2 = (x / (x * x).sum(dim, keepdim=True).sqrt().clamp(min=eps) for x in torch.broadcast_tensors(x1, x2))
    return (x1 * x2).sum(dim)


def log1p(input: Tensor) -> Any:
    """Exporters add the 1, which rounds a small value away."""
    if not input.is_floating_point():
        return NotImplemented
    return torch.where(input.abs() < 0.01, input * (1 - input * (0.5 - input / 3)), (1 + input).log())


def log_sigmoid(input: Tensor) -> Any:
    """Exporters take the logarithm of a sigmoid, which runtimes round to 0 from -18 down."""
    return input.clamp(max=0) - log1p((-input.abs()).exp())


def sinc(input: Tensor) -> Tensor:
    return torch.where(input == 0, torch.ones_like(input), (math.pi * input).sin() / (math.pi * input))


def full(size: Sequence[int], fill_value: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """Without a dtype, the TorchScript exporter makes floats of any value."""
    if dtype is not None or not isinstance(fill_value, int):
        return NotImplemented
    return torch.full(size, fill_value, dtype=torch.bool if isinstance(fill_value, bool) else torch.int64, **options)


def _angle(input: Tensor) -> Tensor:
    return (input < 0).to(input.dtype) * math.pi


_REAL: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": attention,
    "atan2": atan2,
    "arctan2": atan2,
    "angle": _angle,
    "full": full,
    **{
        function.__name__: function
        for function in (unflatten, diff, outer, sort, argsort, hypot, cosine_similarity, log1p, log_sigmoid, sinc)
    },
    **pooling.OPERATORS,
    **scatter.OPERATORS,
}
for _family in (layers, layouts, linear_algebra, images, ranks, scans, special):
    _REAL |= _family.OPERATORS
_WITH_NODES = spectral.OPERATORS | complex_tensor.MAKERS | sparse.MAKERS
_COMPOSITE = ("multi_head_attention_forward",)  # Written in Python, over operators that may need replacing.


class Replacements(TorchFunctionMode):
    """`used` names what was replaced. `onnx_nodes`, for the TorchScript exporter, adds all but real operators."""

    def __init__(self, onnx_nodes: bool) -> None:
        super().__init__()
        self.used: set[str] = set()
        self._onnx_nodes = onnx_nodes
        self.views = Views()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "out" or value is not None}
        name = getattr(func, "__name__", "")
        if name in _COMPOSITE and hasattr(torch.overrides, "redispatch_function"):
            with self:
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        if not self._onnx_nodes:
            return self._call(_REAL.get(name.lstrip("_")), func, args, kwargs)
        if registered.has_python_body(func):
            self.used.add(name.removesuffix(".default"))
            with self:
                return registered.call_body(func, args, kwargs)
        if any(map(sparse.is_sparse, tree_leaves((args, kwargs)))):
            self.used.add("sparse tensors")
            if name == "__get__":
                return getattr(sparse.lift(args[0]), func.__self__.__name__)
            return sparse.apply(name, args, kwargs)
        replacement = _WITH_NODES.get(name)
        if replacement is None and any(map(complex_tensor.is_complex, tree_leaves((args, kwargs)))):
            self.used.add("complex numbers")
            if name != "__get__":
                return complex_tensor.apply(name, func, args, kwargs)
            if func.__self__.__name__ in ("real", "imag"):
                return getattr(complex_tensor.lift(args[0]), func.__self__.__name__)
        if name == "__get__":  # A property, such as mT.
            name = getattr(func.__self__, "__name__", name)
        replacement = replacement or (unfold if func is Tensor.unfold else _REAL.get(name.lstrip("_")))
        if is_tracing() and self.views.is_shared_write(name, args, kwargs):
            self.used.add("writes through views")
            self.views.write(args[0], lambda copy: self._call(replacement, func, (copy, *args[1:]), kwargs))
            return None if name == "__setitem__" else args[0]
        result = self._call(replacement, func, args, kwargs)
        self.views.note(name, func, args, kwargs, result)
        return result

    def _call(self, replacement: Callable[..., Any] | None, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = replacement(*args, **kwargs) if replacement and _takes(replacement, args, kwargs) else NotImplemented
        if result is NotImplemented:
            return func(*args, **kwargs)
        named = func.__self__ if func.__name__ == "__get__" else func
        self.used.add(named.__name__.strip("_").removeprefix("fft_"))
        return result


def _takes(replacement: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> bool:
    """torch's functions have rare forms, such as with `out`, that are left to the exporter."""
    try:
        inspect.signature(replacement).bind(*args, **kwargs)
    except TypeError:
        return False
    return True
