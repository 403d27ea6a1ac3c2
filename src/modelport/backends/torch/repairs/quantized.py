"""Compute a model that is quantized already with ordinary operators, rounding exactly where torch's kernels do."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from modelport.backends.torch.repairs import quantized_cells
from modelport.backends.torch.repairs.nodes import concrete, is_tracing, node, untraced

_LEAST_SCALE = 6.1e-5  # torch's own, for a range that it finds at run time.
_SEVEN_BITS = 127
_AVERAGING = ("avg_pool", "mean", "interpolate")


@dataclasses.dataclass(frozen=True)
class IntegerGrid:
    scale: Any
    zero: Any
    low: int = 0
    high: int = 255


_FIXED_GRIDS = {
    "sigmoid": IntegerGrid(1 / 256, 0),
    "hardsigmoid": IntegerGrid(1 / 256, 0),
    "tanh": IntegerGrid(2 / 256, 128),
}
# Operators of torch.ops.quantized that end in their output's scale and zero point.
_IN_FLOAT: dict[str, Callable[..., Tensor]] = {
    "add": torch.add,
    "mul": torch.mul,
    "matmul": torch.matmul,
    "cat": torch.cat,
    "hardswish": F.hardswish,
    "sigmoid": torch.sigmoid,
    "softmax": torch.softmax,
    "leaky": F.leaky_relu,
    "layer_norm": F.layer_norm,
    "group_norm": F.group_norm,
    **{
        f"batch_norm{rank}d": lambda x, weight, bias, mean, var, eps: F.batch_norm(x, mean, var, weight, bias, eps=eps)
        for rank in (1, 2, 3)
    },
}


def is_quantized(module: torch.nn.Module) -> bool:
    """By torch's own layers, or by calls of its fake quantizers in the model's code."""
    kinds = {kind for part in module.modules() for kind in type(part).__mro__}
    codes = [each.__code__ for kind in kinds for each in vars(kind).values() if inspect.isfunction(each)]
    calls_them = any("fake_quantize" in name for code in codes for name in code.co_names)
    return calls_them or any(kind.__module__.startswith("torch.ao.") for kind in kinds)


class Quantizers(TorchFunctionMode):
    """Quantized tensors are float here. `nudge` is given values that are about to be rounded, and may move them.

    It `has_wide_products` once a layer has been given more than seven bits.
    """

    def __init__(self, nudge: Callable[[Tensor], Tensor] = lambda values: values) -> None:
        super().__init__()
        self.is_used = self.has_wide_products = False
        self._nudge, self._grids = nudge, WeakIdKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        is_kernel = getattr(func, "_qualified_op_name", "").startswith("quantized::")
        result = self._kernel(name, *args, **kwargs) if is_kernel else self._function(name, func, args, kwargs)
        if result is not NotImplemented:
            self.is_used = True
            return result
        grid = self._grids.get(args[0]) if args and isinstance(args[0], Tensor) else None
        if grid and any(word in name for word in _AVERAGING):  # Of whole numbers, so that a tie is exactly one.
            mean = func((args[0] * (1 / grid.scale)).round(), *args[1:], **kwargs)
            result = self._rounded(mean, dataclasses.replace(grid, scale=1.0)) * grid.scale
            self._grids[result] = grid
            return result
        result = func(*args, **kwargs)
        if grid is None or not isinstance(result, Tensor) or not result.is_floating_point():
            return result
        if name in (*_FIXED_GRIDS, "hardtanh", "relu6", "clamp"):
            return self._quantized(result, _FIXED_GRIDS.get(name, grid))
        self._grids[result] = grid
        return result

    def levels(self, values: Tensor, grid: IntegerGrid) -> Tensor:
        scaled = self._nudge(values * (1 / grid.scale))
        levels: Tensor = (scaled.round() + grid.zero).clamp(grid.low, grid.high)
        return levels

    def _rounded(self, values: Tensor, grid: IntegerGrid) -> Tensor:
        rounded: Tensor = (self.levels(values, grid) - grid.zero) * grid.scale
        return rounded

    def _quantized(self, values: Tensor, grid: IntegerGrid) -> Tensor:
        self._grids[rounded := self._rounded(values, grid)] = grid
        return rounded

    def _function(self, name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if name == "quantize_per_tensor" and not kwargs:
            limits = torch.iinfo(args[3])
            return self._quantized(args[0], IntegerGrid(concrete(args[1]), concrete(args[2]), limits.min, limits.max))
        if name == "dequantize" and args[0] in self._grids:
            return args[0].clone()
        if name == "fused_moving_avg_obs_fake_quant":
            values, _, is_on, _, _, scale, zero, _, low, high, axis, is_by_row = args[:12]
            with untraced():
                func(values.detach(), *args[1:], **kwargs)  # It works out the scale anew.
            return (
                self._fake(values, scale, zero, axis if is_by_row else None, low, high) if concrete(is_on) else values
            )
        if name.endswith(("fake_quantize_per_tensor_affine", "fake_quantize_learnable_per_tensor_affine")):
            return self._fake(*args[:3], None, *args[3:5])  # type: ignore[call-arg]
        if name.endswith(("fake_quantize_per_channel_affine", "fake_quantize_learnable_per_channel_affine")):
            return self._fake(*args[:6])
        if name in ("quantized_lstm", "quantized_gru"):
            return quantized_cells.run_layers(self.dynamic_linear, name == "quantized_lstm", *args)
        return NotImplemented

    def _fake(self, values: Tensor, scale: Any, zero: Any, axis: int | None, low: int, high: int) -> Tensor:
        shape = [] if axis is None else [-1, *[1] * (values.ndim - 1 - axis % values.ndim)]
        with untraced():
            scale, zero = (torch.as_tensor(each).detach().float().reshape(shape) for each in (scale, zero))
            zero = zero.round()
        return self._rounded(values, IntegerGrid(scale, zero, low, high))

    def _kernel(self, name: str, *args: Any, **kwargs: Any) -> Any:
        stem = name.replace("_relu", "")
        if stem == "linear_dynamic":
            result = self.dynamic_linear(*args, **kwargs)
        elif stem == "linear_dynamic_fp16":
            result = F.linear(args[0], *_unpacked(args[1]))
        elif stem in ("quantized_lstm_cell_dynamic", "quantized_gru_cell_dynamic"):
            return quantized_cells.run_cell(self.dynamic_linear, *args[:4])
        elif stem == "embedding_byte":
            with untraced():
                weight = torch.ops.quantized.embedding_bag_unpack(args[0]).dequantize()
            return F.embedding(args[1], weight)
        else:
            return self._static(stem, stem != name and stem != "leaky", *args, *kwargs.values(), named=list(kwargs))
        return result.relu() if stem != name else result

    def _static(self, stem: str, has_relu: bool, *args: Any, named: list[str]) -> Any:
        if named == ["scale", "zero_point", "dim"]:
            args = (args[0], args[3], *args[1:3])
        *operands, scale, zero = args
        if not is_tracing() and stem.startswith(("linear", "conv")) and (given := self._grids.get(operands[0])):
            self.has_wide_products |= bool((self.levels(operands[0], given) > _SEVEN_BITS).any())
        if stem == "linear":
            result = F.linear(operands[0], *_unpacked(operands[1]))
        elif stem in ("conv1d", "conv2d", "conv3d"):
            packed, rank = operands[1], int(stem[4])
            with untraced():
                window = [each[-rank:] for each in (packed.stride(), packed.padding(), packed.dilation())]
                weight, bias = _unpacked(packed)
                weight, groups = weight.reshape(*weight.shape[:2], *weight.shape[-rank:]), packed.groups()
            result = getattr(F, stem)(operands[0], weight, bias, *window, groups)
        elif stem in _IN_FLOAT:
            result = _IN_FLOAT[stem](*operands)
        else:
            raise NotImplementedError(f"the quantized operator {stem} is not supported")
        return self._quantized(result.relu() if has_relu else result, IntegerGrid(concrete(scale), concrete(zero)))

    def dynamic_linear(self, values: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
        """The range of the whole input sets its scale."""
        with untraced():
            integers, scales, bias = _as_integers(packed)
        steps = _SEVEN_BITS if reduce_range and torch.backends.quantized.engine != "qnnpack" else 255
        low, high = values.min().clamp(max=0).double().reshape(1), values.max().clamp(min=0).double().reshape(1)
        scale = (high - low) / steps
        zero = (-low / scale).masked_fill(scale == 0, 0).round().float()
        scale = scale.clamp(min=_LEAST_SCALE).float()
        levels = self.levels(values, IntegerGrid(scale, zero))
        if (
            is_tracing() and integers.dtype == torch.int8 and steps == _SEVEN_BITS
        ):  # Without VNNI, wider products would saturate.
            with untraced():
                example = ((levels - zero).double() @ integers.double()).int()
            (sums,) = node("MatMulInteger", [levels.byte(), integers, zero.byte().reshape(())], [example], fixed=(-1,))
        else:
            sums = (levels - zero) @ integers.float()
        result = sums.float() * (scale * scales)
        return result if bias is None else result + bias


@functools.lru_cache(maxsize=1024)
def _as_integers(packed: Any) -> tuple[Tensor, Tensor, Tensor | None]:
    """A linear layer's weights about zero and turned, their scales, and its bias. Unpacking is slow."""
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    is_by_row = weight.qscheme() not in (torch.per_tensor_affine, torch.per_tensor_symmetric)
    scales = weight.q_per_channel_scales().float() if is_by_row else torch.tensor(weight.q_scale()).float()
    integers = (weight.dequantize() / scales.reshape(-1, 1)).round().t().contiguous()
    fits = integers.min() >= -128 and integers.max() <= 127
    return integers.to(torch.int8) if fits else integers, scales, bias if bias is None else bias.detach()


def _unpacked(packed: Any) -> tuple[Tensor, Tensor | None]:
    with untraced():
        weight, bias = packed.unpack() if hasattr(packed, "unpack") else torch.ops.quantized.linear_unpack(packed)
        return weight.dequantize().detach(), bias if bias is None else bias.detach()
