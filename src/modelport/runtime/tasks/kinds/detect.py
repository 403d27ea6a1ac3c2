"""The objects in an image, each with a score, a label and a box."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.boxes import find_boxes
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of, check_count, squashed
from modelport.runtime.tasks.record import Squash, TaskRecord
from modelport.runtime.tasks.resizing import placement
from modelport.runtime.tasks.rows import Row

THRESHOLD = 0.5
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def guesses(logits: Array, boxes: Array, squash: Squash) -> tuple[Array, Array, Array]:
    """Scores, classes and corners, from DETR's outputs. `boxes` are centres and sizes, as shares of the image.

    Under a softmax the last class is "nothing", and each box has one class. Otherwise the best pairs of both count.
    """
    probabilities = squashed(logits, squash)
    if squash == "softmax":
        which, classes = np.arange(len(boxes)), probabilities[:, :-1].argmax(1)
    else:
        best = np.argsort(-probabilities, None, kind="stable")[: len(boxes)]
        which, classes = np.unravel_index(best, probabilities.shape)
    centres, halves = boxes[which, :2], boxes[which, 2:] / 2
    return probabilities[which, classes], classes, np.concatenate([centres - halves, centres + halves], 1)


def detect(
    context: TaskContext,
    items: Sequence[Any],
    threshold: float | None = None,
    iou: float | None = None,
    max_detections: int | None = None,
) -> list[Answer]:
    record = context.record
    _check_share("threshold", threshold)
    _check_share("iou", iou)
    check_count("max_detections", max_detections)
    if record.boxes is None and (iou is not None or max_detections):
        raise InputError("This detector's boxes are not suppressed, so it takes no iou or max_detections. Drop that.")
    rows = context.reader.read(items)
    if record.boxes is None:
        return answers_of(rows, _as_pipeline(context, rows, THRESHOLD if threshold is None else threshold))
    asked: dict[str, Any] = {"threshold": threshold, "iou": iou, "max_detections": max_detections}
    decoding = dataclasses.replace(record.boxes, **{name: value for name, value in asked.items() if value is not None})

    def finish(row: Row, outputs: Tensors) -> list[dict[str, Any]]:
        scores, classes, corners = find_boxes(outputs, decoding, record.squash)
        pixels = _on_image(corners, decoding.normalized, row, record)
        return _described(context, scores, classes, pixels.round(2))

    def with_batch_axis(inputs: Tensors) -> Tensors:
        return {name: array[None] for name, array in context.batches._call(inputs).items()}

    return answers_of(rows, context.batches.run(rows, finish, None if decoding.has_batch_axis else with_batch_axis))


def _check_share(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, int | float | np.floating) and 0 <= value <= 1):
        raise InputError(f"{name} is {value!r}. Give a number from 0 to 1.")


def _as_pipeline(context: TaskContext, rows: Sequence[Row], threshold: float) -> list[list[dict[str, Any]]]:
    logits, boxes = context.record.outputs

    def finish(row: Row, outputs: Tensors) -> list[dict[str, Any]]:
        scores, classes, corners = guesses(outputs[logits], outputs[boxes], context.record.squash)
        pixels = (corners * np.array(row.origin[::-1] * 2, np.float32)).astype(int)
        kept = scores > threshold
        return _described(context, scores[kept], classes[kept], pixels[kept])

    return context.batches.run(rows, finish)


def _on_image(corners: Array, is_normalized: bool, row: Row, record: TaskRecord) -> Array:
    """From the model's input back to the image that it was made of, and within that."""
    config, fed = record.picture, row.inputs[record.feeds]
    size = np.array(fed.shape[:2] if config and config.channels_last else fed.shape[-2:])
    if config and config.letterbox:
        placed = placement(config, *row.origin)
        margins, gains = np.array(placed.margins), np.array(placed.gains)
    else:
        margins, gains = np.zeros(2), size / row.origin
    points = corners.reshape(-1, 2, 2)[..., ::-1] * (size if is_normalized else 1.0)  # As y and x, like the sizes.
    return np.asarray(((points - margins) / gains).clip(0, row.origin)[..., ::-1].reshape(-1, 4))


def _described(context: TaskContext, scores: Array, classes: Array, corners: Array) -> list[dict[str, Any]]:
    return [
        {"score": score, "label": context.label(number), "box": dict(zip(_CORNERS, box, strict=True))}
        for score, number, box in zip(scores.tolist(), classes.tolist(), corners.tolist(), strict=True)
    ]
