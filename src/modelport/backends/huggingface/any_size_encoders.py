"""The image encoders that take a whole image of any size, as Qwen2-VL's and Pixtral's do."""

import contextlib
from typing import Any

import torch

from modelport.backends.huggingface.traced_sizes import tracing_sizes
from modelport.backends.torch.repairs.nodes import is_tracing
from modelport.runtime.generation.rules import IMAGE_EMBEDS, IMAGE_GRID, IMAGE_SIZES, PIXELS


class AnySizeEncoder(torch.nn.Module):
    """The size that the model is told follows from the shape of its pixels, so that any two agree.

    DeepStack's features, which are added to the first layers' outputs, follow each token's own.
    """

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        inputs = self.processor_outputs(pixel_values.reshape(1, *pixel_values.shape[1:]))  # It takes one image.
        with tracing_sizes(self.model) if is_tracing() else contextlib.nullcontext():
            output = self.model.get_image_features(**inputs, return_dict=True)
        levels = [output.pooler_output, *(output.get("deepstack_features") or ())]
        features = torch.cat([each if isinstance(each, torch.Tensor) else each[0] for each in levels], -1)
        return {IMAGE_EMBEDS: features.reshape(1, -1, int(features.shape[-1]))}

    def processor_outputs(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {PIXELS: image, IMAGE_SIZES: _row(*image.shape[2:])}


class PatchEncoder(AnySizeEncoder):
    """It takes `[1, rows, columns, values]`: a place for each token, with `merge` patches along each side of that."""

    def __init__(self, model: Any, merge: int, patch: tuple[int, ...]) -> None:
        super().__init__(model)
        self._merge, self._patch = merge, patch

    def processor_outputs(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        _, rows, columns, _ = image.shape
        return {PIXELS: image.reshape(-1, *self._patch), IMAGE_GRID: _row(1, rows * self._merge, columns * self._merge)}


def _row(*sizes: Any) -> torch.Tensor:
    """While tracing, a size is a tensor already, and making one of it would freeze it."""
    return torch.stack([size if isinstance(size, torch.Tensor) else torch.tensor(size) for size in sizes])[None]
