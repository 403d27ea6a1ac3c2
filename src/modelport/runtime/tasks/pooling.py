"""From the states of a text's tokens to its embedding, as sentence-transformers' modules do it."""

from collections.abc import Mapping

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array
from modelport.runtime.tasks.record import EmbeddingSettings, Pooling


def embedding_of(states: Array, skipped: int, settings: EmbeddingSettings, weights: Mapping[str, Array]) -> Array:
    """`states` are [tokens, width], without padding. The first `skipped` are left out."""
    if skipped >= len(states):
        raise InputError("A text has no tokens after its prompt, so it has no embedding. Leave empty texts out.")
    vector = np.concatenate([_pooled(states, skipped, mode) for mode in settings.pooling])
    for number, layer in enumerate(settings.layers):
        if layer == "linear":
            vector = weights[f"{number}.weight"] @ vector + weights[f"{number}.bias"]
        elif layer == "tanh":
            vector = np.tanh(vector)
        elif layer == "relu":
            vector = np.maximum(vector, 0)
        else:
            vector = normalized(vector)
    return vector


def normalized(vector: Array) -> Array:
    return np.asarray(vector / max(float(np.linalg.norm(vector)), 1e-12))


def _pooled(states: Array, skipped: int, mode: Pooling) -> Array:
    kept = states[skipped:]
    if mode in ("cls", "lasttoken"):
        return np.asarray(kept[0 if mode == "cls" else -1])
    if mode == "max":
        return np.asarray(kept.max(0))
    if mode == "weightedmean":
        return np.asarray(np.average(kept, 0, np.arange(skipped, len(states)) + 1))
    return np.asarray(kept.sum(0) / (len(kept) if mode == "mean" else np.sqrt(len(kept))))
