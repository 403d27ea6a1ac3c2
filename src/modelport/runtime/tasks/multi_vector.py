"""Late interaction: a vector for each token of a text, as sentence-transformers' MultiVectorEncoder gives them."""

import numpy as np

from modelport.runtime.core.tensors import Array
from modelport.runtime.generation.rules import MASK
from modelport.runtime.tasks.record import MultiVectorSettings, TextRole
from modelport.runtime.tasks.rows import Row


def expanded(row: Row, feeds: str, settings: MultiVectorSettings) -> Row:
    """A query, filled up with the expansion token."""
    missing = max(0, settings.expansion_length - len(row.inputs[feeds]))
    fills = {feeds: settings.expansion_token, MASK: int(settings.attends_to_expansion)}
    inputs = {
        name: np.pad(array, (0, missing), constant_values=fills.get(name, 0)) for name, array in row.inputs.items()
    }
    return Row(inputs, row.origin, row.note)


def kept_vectors(vectors: Array, ids: Array, role: TextRole | None, settings: MultiVectorSettings) -> Array:
    """Without those of the padding, and of tokens that do not count, such as punctuation."""
    is_kept = np.ones(len(ids), bool)
    if (role or "document") in settings.skips_in:
        is_kept &= ~np.isin(ids, settings.skipped_tokens)
    if role != "query" and settings.only_tokens:
        is_kept &= np.isin(ids, settings.only_tokens)
    return np.asarray(vectors[: len(ids)][is_kept])
