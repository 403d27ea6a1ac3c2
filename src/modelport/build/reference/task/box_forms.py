"""Find the form of a detector's outputs, by what was stated of them and by their shapes and values."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array, Case
from modelport.runtime.tasks.kinds.boxes import as_corners, as_rows, column_width, split_columns
from modelport.runtime.tasks.record import BoxColumn, BoxDecoding, BoxFormat, Squash, TaskRecord

Columns: TypeAlias = tuple[BoxColumn, ...]

FORMS = (
    "A detector gives [batch, N, 4 + classes] or [batch, N, 5 + classes] with objectness, either way round; "
    "[batch, N, 6] with a score and a class; or its boxes beside its scores, and perhaps classes, in several outputs"
)
_DETR = ("logits", "pred_boxes")
_MOST_QUERIES = 1000  # A model that gives more boxes than this guesses at every place, and they need suppression.
_MANY_BOXES = 20  # So many centres and sizes do not all pass for corners by chance.
_MOST_OUTPUTS = 6
_NORMALIZED = (-1, 2)  # A box may reach past the image, but not by its whole size.
# Shares of the boxes. Where there is no object, a model that does not bound its sizes may give any.
_FEW_INVERTED, _MOST_INVERTED = 0.05, 0.4
_BACKGROUND = ("background", "__background__", "no object")
# What one output may hold, the most usual first.
_CONTENTS: tuple[Columns, ...] = (
    ("box", "score", "class"), ("class", "score", "box"), ("box", "class", "score"), ("skip", "box", "class", "score"),
    ("skip", "class", "score", "box"), ("box", "scores"), ("box", "objectness", "scores"), ("box", "score"),
    ("box",), ("score",), ("class",), ("scores",), ("objectness",),
)  # fmt: skip


class _Misfit(Exception):
    """Its `nearness` says how many checks the form had passed."""

    def __init__(self, nearness: int, reason: str) -> None:
        super().__init__(reason)
        self.nearness = nearness


@dataclass(frozen=True)
class _Table:
    """The `outputs` side by side, with the rows of all images. `widths` are the columns that each has."""

    outputs: tuple[str, ...]
    transposed: tuple[str, ...]
    has_batch_axis: bool
    widths: tuple[int, ...]
    rows: Array


def with_box_form(record: TaskRecord, stated: Mapping[str, Any], cases: Sequence[Case]) -> tuple[TaskRecord, list[str]]:
    """The record with its outputs and their decoding, and a warning of what was guessed. Each case has one image."""
    outputs = cases[0].outputs
    shapes = "; ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in outputs.items())
    if not set(record.outputs) <= outputs.keys():
        raise InputError(f"it names the outputs {', '.join(record.outputs)}, and the model gives {shapes}")
    if detr := _detr_outputs(record, stated, cases):
        return dataclasses.replace(record, outputs=detr), []
    if "columns" in stated and not _is_complete(stated["columns"]):
        raise InputError('its columns need "box" once, with "scores" or "score". Only "score" goes with "class"')
    misfits = [_Misfit(0, "have no usual form")]
    for table in _tables(record, cases):
        fitting = []
        for columns in [stated["columns"]] if "columns" in stated else _possible_columns(table.widths):
            try:
                fitting.append(_fitted(record, stated, table, columns, cases))
            except _Misfit as misfit:
                misfits.append(misfit)
        if fitting:  # Probabilities pass for normalized boxes, but nothing else passes for pixels.
            return min(fitting, key=lambda found: bool(found[0].boxes and found[0].boxes.normalized))
    nearest = max(misfits, key=lambda misfit: misfit.nearness)
    raise InputError(f"its outputs ({shapes[:300]}) {nearest}. {FORMS}")


def _detr_outputs(record: TaskRecord, stated: Mapping[str, Any], cases: Sequence[Case]) -> tuple[str, ...] | None:
    """Scores and then normalized boxes, for a few queries, are read as DETR's pipeline does unless more is stated."""
    outputs = cases[0].outputs
    names = record.outputs or (_DETR if outputs.keys() >= set(_DETR) else tuple(outputs)[:2])
    if len(names) != 2 or stated.keys() - {"squash"} or (record.picture and record.picture.letterbox):
        return None
    scores, boxes = (outputs[name] for name in names)
    if scores.ndim != 3 or boxes.shape != (*scores.shape[:2], 4):
        return None
    are_corners = boxes.shape[1] >= _MANY_BOXES and bool((boxes[..., 2:] >= boxes[..., :2]).all())
    is_alike = scores.shape[1] <= _MOST_QUERIES and _are_normalized(boxes) and not are_corners
    return names if names == _DETR or is_alike else None


def _tables(record: TaskRecord, cases: Sequence[Case]) -> Iterator[_Table]:
    """Each way to set outputs side by side. The first output comes alone first, as it often sums up the others."""
    arrays = cases[0].outputs
    names = [name for name, array in arrays.items() if array.ndim and array.dtype.kind in "fiu"][:_MOST_OUTPUTS]
    several = [*itertools.combinations(names, 3), *itertools.combinations(names, 2)]
    alone = [(name,) for name in names]
    lacks_class = bool(names) and 5 in arrays[names[0]].shape[-1:]
    choices = [*several, *alone] if lacks_class else [*alone[:1], *several, *alone[1:]]
    for chosen in [record.outputs] if record.outputs else choices:
        has_batch_axis = max(arrays[name].ndim for name in chosen) > 2
        is_long_last = [arrays[name].ndim > 1 and arrays[name].shape[-1] > arrays[name].shape[-2] for name in chosen]
        for flips in itertools.product(*([is_long, not is_long] for is_long in is_long_last)):
            if table := _table(chosen, tuple(itertools.compress(chosen, flips)), has_batch_axis, cases):
                yield table


def _table(
    names: tuple[str, ...], transposed: tuple[str, ...], has_batch_axis: bool, cases: Sequence[Case]
) -> _Table | None:
    images = []
    for case in cases:
        arrays = [case.outputs[name] for name in names]
        if has_batch_axis:
            batch = len(next(iter(case.inputs.values())))
            if any(array.ndim < 2 or len(array) != batch for array in arrays):
                return None
            arrays = [array[0] for array in arrays]
        if any(np.prod(array.shape[:-2]) != 1 for array in arrays):
            return None
        parts = [as_rows(array, name in transposed) for name, array in zip(names, arrays, strict=True)]
        if len({len(part) for part in parts}) > 1:
            return None
        images.append(parts)
    widths = {tuple(part.shape[1] for part in parts) for parts in images}
    if len(widths) > 1:
        return None
    rows = np.concatenate([np.concatenate(parts, 1, dtype=np.float32) for parts in images])
    return _Table(names, transposed, has_batch_axis, widths.pop(), rows)


def _is_complete(columns: Columns) -> bool:
    read = sorted(column for column in columns if column not in ("skip", "rest"))
    complete = (["box", "class", "score"], ["box", "score"], ["box", "scores"], ["box", "objectness", "scores"])
    return read in complete and "rest" not in columns[:-1]


def _possible_columns(widths: Sequence[int]) -> Iterator[Columns]:
    def fits(content: Columns, width: int) -> bool:
        least = sum(column_width(column, 1) for column in content)
        is_packed = len(content) > 1 and content != ("box", "score")
        return (width >= least if "scores" in content else width == least) and not (is_packed and len(widths) > 1)

    for contents in itertools.product(*([each for each in _CONTENTS if fits(each, width)] for width in widths)):
        if _is_complete(columns := tuple(itertools.chain(*contents))):
            yield columns


def _fitted(
    record: TaskRecord, stated: Mapping[str, Any], table: _Table, columns: Columns, cases: Sequence[Case]
) -> tuple[TaskRecord, list[str]]:
    classes = _count_classes(record, stated, table, columns)
    rows = table.rows[np.isfinite(table.rows).all(1)]
    parts = split_columns(rows, columns, classes)
    if "class" in parts:
        _check_class_numbers(parts["class"], record.labels)
    squash, background = _read_scores(record, stated, parts)
    scores = parts["score"][:, 0] if "score" in parts and squash == "none" else np.ones(len(rows))
    boxes = parts["box"][(scores > 0) & parts["box"].any(1)]  # The other rows are padding.
    if len(boxes) > 1 and np.allclose(boxes.sum(1), 1, atol=1e-3):
        raise _Misfit(1, "have probabilities where the box should be")
    normalized = _read_units(stated, boxes)
    fed = cases[0].inputs[record.feeds]
    width = 1 if normalized else fed.shape[2 if record.picture and record.picture.channels_last else -1]
    is_dense = "scores" in parts or ("class" not in parts and len(rows) > _MOST_QUERIES * len(cases))
    format = _read_format(stated, boxes, width, is_dense, table.outputs)

    is_final = "class" in parts and len(rows) <= _MOST_QUERIES * len(cases)
    usual_iou = None if is_final else 0.45 if "objectness" in parts else 0.7
    settings = {key: stated[key] for key in ("threshold", "agnostic", "max_detections") if key in stated}
    iou = stated.get("iou", usual_iou)
    decoding = BoxDecoding(
        columns, format, normalized, classes, table.transposed, table.has_batch_axis, background, iou=iou, **settings
    )
    labels = ("", *record.labels) if background == 0 and len(record.labels) == classes - 1 else record.labels
    found = dataclasses.replace(record, outputs=table.outputs, labels=labels, squash=squash, boxes=decoding)
    if "format" in stated and ("normalized" in stated or len(boxes)):
        return found, []
    guess = f'"boxes": {{"columns": {list(columns)}, "format": "{format}", "normalized": {normalized}}}'.replace(
        "'", '"'
    )
    basis = "Going by their values" if len(boxes) else "With no box on the samples to go by"
    return found, [f"{basis}, the detector's outputs were taken for {guess}. Put that in the task, or correct it."]


def _count_classes(record: TaskRecord, stated: Mapping[str, Any], table: _Table, columns: Columns) -> int:
    """How many columns the "scores" have."""
    spare, given = sum(table.widths) - sum(column_width(column, 0) for column in columns), len(record.labels)
    has_rest, has_scores = "rest" in columns, "scores" in columns
    if spare < has_scores or (spare and not has_scores and not has_rest):
        raise _Misfit(1, f"have {sum(table.widths)} numbers for each box, which does not fit {', '.join(columns)}")
    if not has_scores:
        if "class" not in columns and given > 1:
            raise _Misfit(2, f"have one score for each box, and there are {given} labels")
        return 0
    is_packed = len(table.widths) == 1
    if not given and (has_rest or (is_packed and spare > 1 and "columns" not in stated)):
        raise _Misfit(2, 'do not show which numbers are classes. Give "labels", or "columns" under "boxes"')
    may_have_background = "background" in stated or not is_packed
    if (
        given
        and given != spare
        and not (may_have_background and given == spare - 1)
        and not (has_rest and given < spare)
    ):
        raise _Misfit(2, f"have scores for {spare} classes, and there are {given} labels")
    return given if has_rest else spare


def _check_class_numbers(numbers: Array, labels: Sequence[str]) -> None:
    if (numbers != np.rint(numbers)).any() or (numbers < -1).any():
        raise _Misfit(1, "have no whole numbers where the class should be")
    if labels and numbers.max(initial=0) >= len(labels):
        fix = "Give a label for each number from 0"
        raise _Misfit(3, f"have the class {numbers.max():.0f}, and there are {len(labels)} labels. {fix}")


def _read_scores(record: TaskRecord, stated: Mapping[str, Any], parts: dict[str, Array]) -> tuple[Squash, int | None]:
    """What makes probabilities of the scores, and which class is the background."""
    values = np.concatenate([parts[name] for name in ("objectness", "scores", "score") if name in parts], 1)
    are_probabilities = bool(((values >= 0) & (values <= 1.001)).all())
    count = parts["scores"].shape[1] if "scores" in parts else 1
    has_unnamed = count == len(record.labels) + 1 > 1
    named = [at for at in (0, -1) if count == len(record.labels) > 1 and record.labels[at].lower() in _BACKGROUND]
    competes = has_unnamed or bool(named) or "background" in stated
    squash = stated.get("squash", "none" if are_probabilities else "softmax" if competes else "sigmoid")
    if squash == "none" and not are_probabilities:
        raise _Misfit(4, 'have scores outside 0 to 1. Give "scores": "sigmoid" or "softmax" for logits')
    if squash != "none" and are_probabilities and len(values) > 1:
        raise _Misfit(4, f'hold probabilities already, and a {squash} would distort them. Give "scores": "none"')
    if not are_probabilities and "squash" not in stated and ("score" in parts or (values >= 0).all()):
        raise _Misfit(3, 'have scores outside 0 to 1. Give "scores": "sigmoid" if they are logits')
    if squash == "softmax" and count == 1:
        raise _Misfit(4, 'have one score for each box, whose softmax is always 1. Give "scores": "sigmoid"')
    if "background" in stated or named:
        return squash, stated.get("background", *named[:1]) if count > 1 else None
    if has_unnamed:  # Most boxes hold nothing.
        return squash, 0 if parts["scores"][:, 0].sum() > parts["scores"][:, -1].sum() else -1
    return squash, None


def _are_normalized(boxes: Array) -> bool:
    return bool(((boxes >= _NORMALIZED[0]) & (boxes <= _NORMALIZED[1])).all())


def _read_units(stated: Mapping[str, Any], boxes: Array) -> bool:
    if not len(boxes):
        return bool(stated.get("normalized", False))
    normalized = bool(np.median(np.abs(boxes).max(1)) <= _NORMALIZED[1])
    if stated.get("normalized", normalized) != normalized:
        raise _Misfit(5, f'have boxes that reach {np.abs(boxes).max():.3g}. Give "normalized": {normalized}')
    return normalized


def _read_format(
    stated: Mapping[str, Any], boxes: Array, width: int, is_dense: bool, names: Sequence[str]
) -> BoxFormat:
    """A box ends after it begins. And a model that guesses at every place has its boxes around the image's middle."""

    def inverted(format: BoxFormat) -> float:
        corners = as_corners(boxes, format)
        return np.count_nonzero((corners[:, 2:] < corners[:, :2]).any(1)) / max(1, len(boxes))

    def off_centre(format: BoxFormat) -> float:
        return float(abs(as_corners(boxes, format)[:, ::2].mean() - width / 2)) if is_dense and len(boxes) else 0.0

    if "format" in stated and inverted(stated["format"]) > _MOST_INVERTED:
        raise _Misfit(6, f'have boxes that end before they begin, as "{stated["format"]}". Give another "format"')
    corners: BoxFormat = "yxyx" if "detection_boxes" in names else "xyxy"  # TensorFlow's name, and its order.
    usual: list[BoxFormat] = [stated["format"]] if "format" in stated else [corners, "cxcywh"]
    if (least := min(map(inverted, usual))) > _MOST_INVERTED:
        raise _Misfit(5, "have boxes of negative size, as offsets from anchors would be. Decode them in the model")
    return min((each for each in usual if inverted(each) <= least + _FEW_INVERTED), key=off_centre)
