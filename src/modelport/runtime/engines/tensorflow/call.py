"""What calling TensorFlow takes, for a source model and for an artifact alike."""

from typing import Any

import numpy as np

from modelport.runtime.core.tensors import Array, as_array

ON_CPU = "/CPU:0"  # A GPU would round its products to tf32 unasked.


def to_array(tensor: Any) -> Array:
    """NumPy has no bfloat16 of its own."""
    array = as_array(tensor.numpy())
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
