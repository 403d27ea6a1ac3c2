"""Tell TensorFlow's kinds of model apart, without importing it."""

from pathlib import Path
from typing import Any

from modelport.backends.tensorflow.backend import SAVED_MODEL_FILES
from modelport.build.sources.frameworks import packages_of


def is_keras(part: Any) -> bool:
    """Whether it is a layer or a model, of Keras 2 or 3."""
    return bool({"keras", "tf_keras"} & packages_of(part)) and hasattr(part, "_flatten_layers")


def is_estimator(part: Any) -> bool:
    return "tensorflow_estimator" in packages_of(part)


def is_saved_model(path: Path) -> bool:
    return any((path / name).is_file() for name in SAVED_MODEL_FILES)
