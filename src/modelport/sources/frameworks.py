"""Tell a model's framework from its classes, so that none is imported to ask."""

from __future__ import annotations

from typing import Any

from modelport.core.model import Model

# PyTorch is first, since Keras on that backend is a torch.nn.Module.
_PACKAGES = {"torch": {"torch"}, "tensorflow": {"tensorflow", "keras", "tf_keras"}, "paddle": {"paddle"}}
TITLES = {
    "torch": "PyTorch",
    "tensorflow": "TensorFlow",
    "onnx-file": "ONNX Runtime",
    "paddle": "Paddle",
    "paddle-layer": "Paddle",
    "paddle-file": "Paddle Inference",
}


def parts_of(model: Any) -> list[Any]:
    return list(model.entries.values()) if isinstance(model, Model) else [model]


def framework_of(part: Any) -> str | None:
    """A method belongs to its owner's framework."""
    return next((name for name, own in _PACKAGES.items() if own & _packages(getattr(part, "__self__", part))), None)


def is_keras(part: Any) -> bool:
    """Whether it is a layer or a model, of Keras 2 or 3."""
    return bool({"keras", "tf_keras"} & _packages(part)) and hasattr(part, "_flatten_layers")


def is_estimator(part: Any) -> bool:
    return "tensorflow_estimator" in _packages(part)


def _packages(value: Any) -> set[str]:
    return {base.__module__.partition(".")[0] for base in type(value).__mro__}
