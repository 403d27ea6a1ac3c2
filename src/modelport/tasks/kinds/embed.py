"""A vector for each text, picture or sound."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.core.tensors import Tensors
from modelport.tasks.kinds.means import Answer, Means
from modelport.tasks.rows import Row


def embed(means: Means, items: Sequence[Any], normalize_embeddings: bool = False) -> list[Answer]:
    record = means.record

    def finish(row: Row, outputs: Tensors) -> Answer:
        output = outputs[record.outputs[0]]
        length = len(row.inputs[record.feeds]) if record.medium == "text" else 0
        if output.ndim == 2:
            vector = output[0] if record.pooled == "first" else output[: length or None].mean(0)
        else:
            vector = output.squeeze()
        if normalize_embeddings:
            vector = vector / max(np.linalg.norm(vector), 1e-12)
        return Answer(np.array(vector, np.float32), row.note, length)

    return means.batches.run(means.reader.read(items), finish)
