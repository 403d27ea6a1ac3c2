"""The user's waveform classifier, from its class and a folder of weights."""

from __future__ import annotations

import contextlib
import importlib
import pkgutil
import sys
from pathlib import Path
from typing import Any

import torch

from modelport.recipes.model_files.loading import explaining
from modelport.runtime.core.errors import InputError

_LENGTHS = (16000, 8000, 24000, 20001)
_MODELS: list[Any] = []


def get_model(model_class: str, model_dir: str, num_labels: int, folder: str) -> Any:
    module, _, name = model_class.rpartition(":")
    sys.path.insert(0, folder)
    if module.endswith(".py"):
        sys.path.insert(0, str(Path(folder, module).parent))
        module = Path(module).stem
    with explaining(f"import {model_class}", "Give --model-class as module:Class, importable from this folder."):
        importlib.invalidate_caches()
        kind = pkgutil.resolve_name(f"{module}:{name}")
    with explaining(f"load {name} from {model_dir}", "Check --model_dir, and that the vocabulary is the model's."):
        model = kind.from_pretrained(pretrained_model_name_or_path=model_dir, num_labels=num_labels)
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"{name}.from_pretrained gave a {type(model).__name__}. It must return a torch.nn.Module.")
    for layer in model.modules():
        if isinstance(layer, torch.nn.RNNBase):
            vars(layer)["qconfig"] = None  # The quantized files have only their Linear layers in int8.
    _MODELS[:] = [model.eval()]
    return model


def get_samples() -> list[torch.Tensor]:
    """One second of quiet 16-bit noise; and other lengths, since a file has to take all that the model takes."""
    first, *others = (torch.randint(-200, 200, (1, length)) / 2**15 for length in _LENGTHS)
    samples = [first]
    for other in others:
        with contextlib.suppress(Exception), torch.no_grad():
            _MODELS[0](other.clone())
            samples.append(other)
    return samples
