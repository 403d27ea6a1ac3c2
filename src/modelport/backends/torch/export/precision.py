"""Lower the precision of a PyTorch module's layers, in place, leaving its methods' arguments as they are."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from modelport.runtime.core.errors import StepError


def quantize(module: nn.Module) -> nn.Module:
    """Dynamic int8. A layer whose `qconfig` is None stays in float, as everywhere in torch."""
    quantization = torch.ao.quantization
    layers: dict[type, Any] = {nn.Linear: quantization.per_channel_dynamic_qconfig}
    layers |= dict.fromkeys((nn.LSTM, nn.GRU), quantization.default_dynamic_qconfig)
    quantization.quantize_dynamic(module, layers, inplace=True)
    return module


def can_quantize(module: nn.Module) -> bool:
    return any(type(part) in (nn.Linear, nn.LSTM, nn.GRU) for part in list(module.modules())[1:])


class _InHalf(nn.Module):
    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.half_type = layer.to(dtype), dtype
        self.training = False

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        result: torch.Tensor = self.layer(input.to(self.half_type))
        return result.to(input.dtype)


def mix_half(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Linear and convolution layers compute in `dtype`; all that passes between layers stays float32."""
    if isinstance(module, torch.jit.ScriptModule):
        raise StepError("16-bit TorchScript of several methods needs the model's Python source.")
    for owner in list(module.modules()):
        for name, layer in owner.named_children():
            if type(layer) in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d) and not layer._forward_pre_hooks:
                # Its weight may be tied to an embedding's, which stays in float32.
                layer.weight = nn.Parameter(layer.get_parameter("weight").detach())
                setattr(owner, name, _InHalf(layer, dtype))
    return module
