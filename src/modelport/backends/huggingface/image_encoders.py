"""The part of a vision-language model that turns one tile into the features which its language model is given."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from modelport.runtime.generation.rules import IMAGE_EMBEDS, MASK, PIXELS


class ImageEncoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, pixel_values: torch.Tensor) -> dict[str, torch.Tensor]:
        features = self.features(pixel_values.reshape(1, *pixel_values.shape[1:]))  # It takes one tile.
        return {IMAGE_EMBEDS: features.reshape(1, -1, features.shape[-1])}

    def features(self, tile: torch.Tensor) -> torch.Tensor:
        output = self.model.get_image_features(tile)
        features = getattr(output, "pooler_output", output)
        return features if isinstance(features, torch.Tensor) else torch.cat(list(features))


class _Call(NamedTuple):
    path: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def is_given(self, shape: torch.Size) -> bool:
        pixels = self.args[0] if self.args else self.kwargs.get(PIXELS)
        return isinstance(pixels, torch.Tensor) and pixels.shape == shape


class _Projected(Exception):
    """Ends a call, with the projector's output."""


class ListedImageEncoder(ImageEncoder):
    """For a model that takes a padded list of tiles, and looks at their values or sizes to tell which are real.

    Its code runs on a constant `example`. The tile takes that one's place at the tower, the first module to get it, and
    the call ends with the projector, the last beside that. So no graph has what the model does around these two. If it
    has a feature that ends each line of an image, that follows the tile's.
    """

    def __init__(self, model: Any, example: dict[str, Any]) -> None:
        super().__init__(model)
        self._example, shape = example, example[PIXELS].shape[1:]
        calls = _calls_in(model, lambda: model.get_image_features(**example))
        tower = next(call for call in calls if call.is_given(shape))
        self._tower, self._settings = tower.path, tower.kwargs
        self._projector = [call.path for call in calls if call.path.count(".") == tower.path.count(".")][-1]
        # transformers leaves out a mask that hides nothing, but not while it is being traced.
        self._unmasked = [call.path for call in calls if call.kwargs.get(MASK, False) is None][:1]

    def features(self, tile: torch.Tensor) -> torch.Tensor:
        def swap(_: Any, args: tuple[Any, ...], __: Any) -> Any:
            return ((tile, *args[1:]), self._settings) if args else (args, self._settings | {PIXELS: tile})

        def unmask(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {MASK: None}

        def stop(_: Any, __: Any, output: torch.Tensor) -> None:
            raise _Projected(output)

        part = self.model.get_submodule
        with contextlib.ExitStack() as hooks:
            for path, hook in ((self._tower, swap), *((path, unmask) for path in self._unmasked)):
                hooks.enter_context(part(path).register_forward_pre_hook(hook, with_kwargs=True))
            hooks.enter_context(part(self._projector).register_forward_hook(stop))
            try:
                self.model.get_image_features(**self._example)
            except _Projected as projected:
                features: torch.Tensor = projected.args[0][0]
        newline = getattr(self.model, "image_newline", None)
        return features if newline is None else torch.cat([features, newline[None]])


def _calls_in(model: Any, call: Callable[[], object]) -> list[_Call]:
    """Those of all its submodules, in their order."""
    calls = []

    def note(path: str, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        calls.append(_Call(path, args, dict(kwargs)))

    with contextlib.ExitStack() as hooks:
        for path, module in model.named_modules():
            hooks.enter_context(module.register_forward_pre_hook(functools.partial(note, path), with_kwargs=True))
        call()
    return calls
