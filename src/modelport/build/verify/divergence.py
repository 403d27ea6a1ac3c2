"""How far one model's probabilities for the next token are from another's."""

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.scores import log_softmax

_IMPOSSIBLE = np.float32(-1e4)  # Stands for minus infinity, which times a probability of zero would be NaN.


class Probabilities:
    """The reference's next-token probabilities, at each position of `[..., vocabulary]` scores."""

    def __init__(self, scores: Array) -> None:
        self._logs = log_softmax(np.maximum(scores.reshape(-1, scores.shape[-1]), _IMPOSSIBLE))
        self._probabilities = np.exp(self._logs)

    def divergences(self, scores: Array) -> Array:
        """The KL divergence at each position, in nats. It is infinite where the scores are NaN."""
        logs = log_softmax(np.maximum(scores.reshape(self._logs.shape), _IMPOSSIBLE))
        found = np.einsum("ij,ij->i", self._probabilities, np.subtract(self._logs, logs, out=logs))
        return np.where(np.isfinite(found), np.maximum(found, 0), np.inf)
