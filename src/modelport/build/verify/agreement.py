"""How many of the source's spans, entities or boxes an artifact keeps."""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from modelport.build.core.fidelity import real_positions
from modelport.runtime.core.tensors import Array, Case, Tensors
from modelport.runtime.tasks.kinds.answer import best_spans
from modelport.runtime.tasks.kinds.boxes import by_image, find_boxes, overlaps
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
    (classes, boxes), (own_classes, own_boxes) = _detections(record, source), _detections(record, artifact)
    is_equal = (boxes[:, None] == own_boxes).all(-1)  # A box of no area overlaps nothing.
    is_same = (is_equal | (overlaps(boxes, own_boxes) >= _SAME_BOX)) & (classes[:, None] == own_classes)
    found, invented = is_same.any(1), ~is_same.any(0)
    return int(found.sum()), len(found) + max(0, int(invented.sum()) - int((~found).sum()))


def _detections(record: TaskRecord, outputs: list[Array]) -> tuple[Array, Array]:
    """The classes and the boxes that `predict` gives by default."""
    if record.boxes:
        return find_boxes(dict(zip(record.outputs, outputs, strict=True)), record.boxes, record.squash)[1:]
    scores, classes, boxes = guesses(outputs[0], outputs[1], record.squash)
    return classes[scores > THRESHOLD], boxes[scores > THRESHOLD]


COUNTS: dict[str, tuple[str, Count]] = {
    "answer": ("spans kept", _spans),
    "entities": ("entities kept", _entities),
    "detect": ("boxes kept", _boxes),
}


def count_kept(record: TaskRecord, case: Case, outputs: Tensors) -> tuple[float, float]:
    sides = case.outputs, outputs
    if record.boxes:
        rows = [[list(image.values()) for image in by_image(side, record)] for side in sides]
    else:
        real = real_positions(case.inputs, case.outputs[record.outputs[0]].shape[:2])
        rows = [[[side[name][row][kept] for name in record.outputs] for row, kept in enumerate(real)] for side in sides]
    counts = [COUNTS[record.name][1](record, *pair) for pair in zip(*rows, strict=True)]
    return float(sum(kept for kept, _ in counts)), float(sum(total for _, total in counts))
