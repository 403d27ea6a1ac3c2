"""The objects in an image, from a score for each class and a box for each of the model's guesses."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Tensors
from modelport.runtime.tasks.kinds.context import Answer, TaskContext, answers_of, squashed
from modelport.runtime.tasks.record import Squash
from modelport.runtime.tasks.rows import Row

THRESHOLD = 0.5
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def guesses(logits: Array, boxes: Array, squash: Squash) -> tuple[Array, Array, Array]:
    """Scores, classes and corners. `boxes` are centres and sizes, as shares of the image.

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


def detect(context: TaskContext, items: Sequence[Any], threshold: float = THRESHOLD) -> list[Answer]:
    if not isinstance(threshold, int | float) or not 0 <= threshold <= 1:
        raise InputError(f"threshold is {threshold!r}. Give a number from 0 to 1.")
    logits, boxes = context.record.outputs

    def finish(row: Row, outputs: Tensors) -> list[dict[str, Any]]:
        scores, classes, corners = guesses(outputs[logits], outputs[boxes], context.record.squash)
        pixels = (corners * np.array(row.origin[::-1] * 2, np.float32)).astype(int).tolist()
        return [
            {
                "score": float(scores[n]),
                "label": context.label(classes[n]),
                "box": dict(zip(_CORNERS, pixels[n], strict=True)),
            }
            for n in np.flatnonzero(scores > threshold)
        ]

    rows = context.reader.read(items)
    return answers_of(rows, context.batches.run(rows, finish))
