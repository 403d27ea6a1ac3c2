"""Keep an image's size in the trace of an encoder that transformers wrote for a list of images of any sizes."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

# With "flash" in this name, a model passes on where each sequence starts, and neither splits them nor builds a mask.
_ATTENTION = "modelport_flash"
_WINDOW_INDEX = "get_vision_window_index"


@contextlib.contextmanager
def tracing_sizes(model: torch.nn.Module) -> Iterator[None]:
    """For one image. The trace is later held to the model's own code, which runs without any of this."""
    attention = _WindowAttention()
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    files = {sys.modules[type(each).__module__] for each in model.modules()}
    with contextlib.ExitStack() as changes:
        changes.enter_context(mock.patch.dict(ALL_ATTENTION_FUNCTIONS._local_mapping, {_ATTENTION: attention}))
        for config in configs.values():
            changes.enter_context(mock.patch.object(config, "_attn_implementation_internal", _ATTENTION))
        for file in (file for file in files if _WINDOW_INDEX in vars(file)):
            changes.enter_context(mock.patch.object(file, _WINDOW_INDEX, attention.window_index))
        with _SizesAsTensors():
            yield


class _SizesAsTensors(TorchFunctionMode):
    """Whole numbers that the model reads out of a tensor stay tensors, which a trace follows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("tolist", "item") and not args[0].is_floating_point():
            return _nested(args[0]) if name == "tolist" else args[0].reshape(())
        if name == "split" and isinstance(args[1], list) and len(args[1]) == 1:
            return (args[0],)
        return func(*args, **(kwargs or {}))


def _nested(tensor: torch.Tensor) -> Any:
    return [_nested(each) for each in tensor.unbind()] if tensor.ndim else tensor


class _WindowAttention:
    """Attention over the whole image, or within each of the windows that `window_index` has laid out."""

    def __init__(self) -> None:
        self._bounds: torch.Tensor | None = None

    def window_index(
        self, grid_thw: torch.Tensor, spatial_merge_size: int, window_size: int, patch_size: int, kwargs: Any = None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The tokens window by window, and the patch at which each window starts. Those at the edges are smaller."""
        side, patches = window_size // spatial_merge_size // patch_size, spatial_merge_size**2
        rows, columns = _nested(grid_thw[0, 1:] // spatial_merge_size)
        down, across = (
            torch.arange((length + side - 1) // side * side).reshape(-1, side) for length in (rows, columns)
        )
        down, across = down[:, None, :, None], across[None, :, None, :]
        is_token = ((down < rows) & (across < columns)).reshape(-1, side * side)
        order = (down * columns + across).flatten().index_select(0, is_token.flatten().nonzero()[:, 0])
        self._bounds = torch.nn.functional.pad((is_token.long().sum(1) * patches).cumsum(0), (1, 0))

        places = self._bounds[:-1, None] + torch.arange(side * side * patches)
        self._is_patch = places < self._bounds[1:, None]
        self._padded, self._unpadded = places * self._is_patch, self._is_patch.flatten().nonzero()[:, 0]
        return order, self._bounds

    def __call__(self, module: Any, *states: Any, scaling: float | None = None, **settings: Any) -> Any:
        """`states` start with the queries, keys and values, each of `[1, heads, patches, size]`."""
        query, key, value = states[:3]
        if self._bounds is None or settings.get("cu_seq_lens_q") is not self._bounds:
            return sdpa_attention_forward(module, query, key, value, None, scaling=scaling, is_causal=False)
        query, key, value = (each[0].transpose(0, 1)[self._padded].transpose(1, 2) for each in (query, key, value))
        mask = self._is_patch[:, None, None]
        windows, _ = sdpa_attention_forward(module, query, key, value, mask, scaling=scaling, is_causal=False)
        return windows.flatten(0, 1).index_select(0, self._unpadded)[None], None
