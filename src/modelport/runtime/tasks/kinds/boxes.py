"""From a detector's outputs to its boxes, with non-maximum suppression."""

from collections.abc import Collection, Iterator, Sequence

import numpy as np

from modelport.runtime.core.interruption import check_wanted
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import squashed
from modelport.runtime.tasks.record import BoxColumn, BoxDecoding, BoxFormat, Squash, TaskRecord

_MOST_CANDIDATES = 30_000


def by_image(outputs: Tensors, record: TaskRecord) -> Iterator[Tensors]:
    """The outputs that the record reads, for each image of a batch."""
    assert record.boxes is not None
    arrays = [outputs[name] if record.boxes.has_batch_axis else outputs[name][None] for name in record.outputs]
    return (dict(zip(record.outputs, own, strict=True)) for own in zip(*arrays, strict=True))


def as_rows(array: Array, is_transposed: bool) -> Array:
    """One image's output as [boxes, columns]."""
    if array.ndim == 1:
        return array[:, None]
    rows = array.reshape(array.shape[-2:])
    return rows.T if is_transposed else rows


def as_table(outputs: Tensors, transposed: Collection[str]) -> Array:
    parts = [as_rows(array, name in transposed).astype(np.float32, copy=False) for name, array in outputs.items()]
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


def column_width(column: BoxColumn, classes: int) -> int:
    return {"box": 4, "scores": classes, "rest": 0}.get(column, 1)


def split_columns(table: Array, columns: Sequence[BoxColumn], classes: int) -> dict[str, Array]:
    ends = np.cumsum([column_width(column, classes) for column in columns])
    return dict(zip(columns, np.split(table, ends, 1), strict=False))


def as_corners(boxes: Array, format: BoxFormat) -> Array:
    first, second = boxes[:, :2], boxes[:, 2:]
    if format == "cxcywh":
        return np.concatenate([first - second / 2, first + second / 2], 1)
    if format == "xywh":
        return np.concatenate([first, first + second], 1)
    return boxes[:, [1, 0, 3, 2]] if format == "yxyx" else boxes


def find_boxes(outputs: Tensors, decoding: BoxDecoding, squash: Squash) -> tuple[Array, Array, Array]:
    """One image's scores, classes and corners, the best first. The corners are still in the model's units."""
    parts = split_columns(as_table(outputs, decoding.transposed), decoding.columns, decoding.classes)
    scores, classes = _best_classes(parts, decoding, squash)
    is_sound = np.isfinite(parts["box"]).all(1) & (classes >= 0)  # Some models pad their rows with the class -1.
    found = np.flatnonzero((scores > decoding.threshold) & is_sound)
    found = found[np.argsort(-scores[found], kind="stable")[:_MOST_CANDIDATES]]
    scores, classes, corners = scores[found], classes[found], as_corners(parts["box"][found], decoding.format)
    if decoding.iou is None:
        kept = np.arange(min(len(found), decoding.max_detections))
    else:
        kept = _suppress(corners, 0 * classes if decoding.agnostic else classes, decoding.iou, decoding.max_detections)
    return scores[kept], classes[kept], corners[kept]


def _best_classes(parts: dict[str, Array], decoding: BoxDecoding, squash: Squash) -> tuple[Array, Array]:
    if "scores" not in parts:
        scores = squashed(parts["score"], squash)[:, 0]
        return scores, parts["class"][:, 0].astype(int) if "class" in parts else np.zeros(len(scores), int)
    probabilities = squashed(parts["scores"], squash)
    if "objectness" in parts:
        probabilities = probabilities * squashed(parts["objectness"], "none" if squash == "none" else "sigmoid")
    if decoding.background is not None:
        is_background = np.arange(decoding.classes) == decoding.background % decoding.classes
        probabilities = np.where(is_background, 0, probabilities)
    scores = probabilities.max(1)
    classes = np.zeros(len(scores), int)
    likely = scores > decoding.threshold  # Most rows are not, and finding their classes would take the most time.
    classes[likely] = probabilities[likely].argmax(1)
    return scores, classes


def overlaps(boxes: Array, others: Array) -> Array:
    """The IoU of each of `boxes` with each of the `others`."""
    shared = np.minimum(boxes[:, None, 2:], others[:, 2:]) - np.maximum(boxes[:, None, :2], others[:, :2])
    overlap = shared.clip(0).prod(-1)
    areas, other_areas = ((each[:, 2:] - each[:, :2]).prod(-1) for each in (boxes, others))
    return np.asarray(overlap / np.maximum(areas[:, None] + other_areas - overlap, np.finfo(np.float32).tiny))


def _suppress(corners: Array, groups: Array, iou: float, most: int) -> Array:
    """Greedy non-maximum suppression within each group, of boxes that are sorted by score."""
    is_left, kept = np.ones(len(corners), bool), list[int]()
    while len(kept) < most and is_left.any():
        check_wanted()
        best = int(is_left.argmax())
        kept.append(best)
        rivals = np.flatnonzero(is_left & (groups == groups[best]))
        is_left[rivals[overlaps(corners[best : best + 1], corners[rivals])[0] > iou]] = False
        is_left[best] = False
    return np.array(kept, int)
