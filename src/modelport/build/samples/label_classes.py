"""A sample's label as class numbers."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Array


def as_classes(label: Any, names: Sequence[str]) -> Array | None:
    """None if it is no class. `names` are the model's own for its classes."""
    if isinstance(label, str):
        folded = [name.casefold() for name in names]
        if label.strip().casefold() in folded and not label.strip().isdigit():
            return np.array([folded.index(label.strip().casefold())])
        return np.array([int(float(label))]) if re.fullmatch(r"\s*\d+(\.0*)?\s*", label) else None
    array = np.asarray(label)
    return array.ravel() if array.dtype.kind in "iu" and array.size else None


def count_hits(scores: Array, classes: Array | None) -> tuple[float, float]:
    """The rows whose highest score is their class, and all rows."""
    if classes is None or classes.size not in (1, len(scores)):
        return 0.0, 0.0
    return float((scores.argmax(-1) == classes).sum()), float(len(scores))
