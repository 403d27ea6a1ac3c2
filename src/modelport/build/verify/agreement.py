"""How many of the source's spans, entities or boxes an artifact keeps."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from modelport.build.core.fidelity import real_positions
from modelport.runtime.core.tensors import Array, Case, Tensors
from modelport.runtime.tasks.kinds.answer import best_spans
from modelport.runtime.tasks.kinds.detect import THRESHOLD, guesses
from modelport.runtime.tasks.kinds.entities import runs_of
from modelport.runtime.tasks.record import TaskRecord

# One row's outputs from the source and from the artifact, without padding, to how many are kept of how many.
Count: TypeAlias = Callable[[TaskRecord, list[Array], list[Array]], tuple[int, int]]

_SAME_BOX = 0.75  # Their overlap over their union.


def _spans(record: TaskRecord, source: list[Array], artifact: list[Array]) -> tuple[int, int]:
    is_text = np.arange(len(source[0])) > 0
    wanted, got = ([span[:2] for span in best_spans(starts, ends, is_text, 1)] for starts, ends in (source, artifact))
    return int(wanted == got), 1


def _entities(record: TaskRecord, source: list[Array], artifact: list[Array]) -> tuple[int, int]:
    logits, wanted, got = source[0], source[0].argmax(1), artifact[0].argmax(1)
    labels = record.labels or [f"LABEL_{number}" for number in range(logits.shape[1])]
    theirs, ours = (set(runs_of([labels[number] for number in tags])) for tags in (wanted, got))
    return len(theirs & ours), max(len(theirs), len(ours))


def _boxes(record: TaskRecord, source: list[Array], artifact: list[Array]) -> tuple[int, int]:
    scores, classes, boxes = guesses(source[0], source[1], record.squash)
    own_scores, own_classes, own_boxes = guesses(artifact[0], artifact[1], record.squash)
    shared = np.minimum(boxes[:, None, 2:], own_boxes[:, 2:]) - np.maximum(boxes[:, None, :2], own_boxes[:, :2])
    overlap = shared.clip(0).prod(-1)
    areas, own_areas = ((each[:, 2:] - each[:, :2]).prod(-1) for each in (boxes, own_boxes))
    is_same = (overlap >= _SAME_BOX * (areas[:, None] + own_areas - overlap)) & (classes[:, None] == own_classes)
    found = (is_same & (own_scores > THRESHOLD)).any(1)[scores > THRESHOLD]
    invented = ~(is_same.T & (scores > THRESHOLD)).any(1)[own_scores > THRESHOLD]
    return int(found.sum()), len(found) + max(0, int(invented.sum()) - int((~found).sum()))


COUNTS: dict[str, tuple[str, Count]] = {
    "answer": ("spans kept", _spans),
    "entities": ("entities kept", _entities),
    "detect": ("boxes kept", _boxes),
}


def count_kept(record: TaskRecord, case: Case, outputs: Tensors) -> tuple[float, float]:
    real = real_positions(case.inputs, case.outputs[record.outputs[0]].shape[:2])
    counts = [
        COUNTS[record.name][1](
            record, *([side[name][row][kept] for name in record.outputs] for side in (case.outputs, outputs))
        )
        for row, kept in enumerate(real)
    ]
    return float(sum(kept for kept, _ in counts)), float(sum(total for _, total in counts))
