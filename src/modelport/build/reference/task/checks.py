"""Hold a task's record to the tensors that its model takes and gives. Each check raises InputError."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from modelport.runtime.core.admission import check_inputs
from modelport.runtime.core.errors import InputError, first_line
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Tensors, is_float
from modelport.runtime.tasks.record import ImagePreprocessing, TaskRecord
from modelport.runtime.tasks.rows import Batches, Row

_MEDIA = {"rerank": "text", "entities": "text", "answer": "text", "detect": "image", "segment": "image"}
_CLASS_AXES = {"classify": 1, "rerank": 1, "entities": 2, "detect": 2, "segment": 1, "transcribe": 2}
_OTHER_SCALE = 20  # Samples so many times larger than preprocessing can make were scaled otherwise, as 255 is to 1.
_FAR = 100.0  # An input so many times larger takes a logit out of 0 to 1, and leaves a probability within it.


def check_medium(record: TaskRecord) -> None:
    wanted = (_MEDIA | {"transcribe": "audio"}).get(record.name, record.medium)
    if wanted != record.medium:
        raise InputError(f"it takes {wanted}, and the model's preprocessing is for {record.medium}. Name another task")


def model_inputs(record: TaskRecord, signature: Signature, row: Row) -> Tensors:
    """The batch that `predict` makes of this row, if the model takes that."""
    for spec in signature.inputs:
        if (array := row.inputs.get(spec.name)) is None:
            continue
        takes_floats = np.dtype(spec.dtype).kind == "f"
        if record.medium == "text" and spec.name == record.feeds and takes_floats:
            raise InputError(f"a tokenizer gives token ids, and the model takes {spec}. Describe its own preprocessing")
        if not takes_floats and not np.array_equal(array.astype(spec.dtype), array):
            way_out = 'Give "scale": 1, and no mean or std' if record.picture else "Convert them inside the model"
            raise InputError(f"its preprocessing gives values that {spec} cannot hold. {way_out}")
    try:
        inputs = Batches(record, signature, dict).stacked([row])
        check_inputs(inputs, signature)
    except InputError as error:
        keys = {"image": "size, crop, channels and channels_last", "audio": "the rate", "text": "the tokenizer"}
        raise InputError(
            f"the model does not take what its preprocessing gives: {str(error).split('. ')[0].rstrip('.')}. "
            f"Check {keys[record.medium]}"
        ) from None
    return inputs


def check_sample_range(config: ImagePreprocessing, samples: Sequence[Array]) -> None:
    """`samples` are the tensors that the user gave for the input that preprocessing makes."""
    ends = (np.array([[0.0], [255.0]]) * config.scale - config.mean) / config.std
    largest = max((float(np.abs(each.astype(np.float64)).max(initial=0)) for each in samples), default=0.0)
    if largest > _OTHER_SCALE * np.abs(ends).max():
        raise InputError(
            f"its preprocessing gives values from {ends.min():.3g} to {ends.max():.3g}, and the samples reach "
            f'{largest:.3g}. Set "scale", "mean" and "std" as they were for the samples'
        )


def check_token_ids(tokenizer: Any, feeds: str, inputs: Tensors, call: Callable[[Tensors], Tensors]) -> None:
    """A model need not say how large its table is, so it is given the last id."""
    last = max(tokenizer.get_vocab().values())
    ids = inputs[feeds].copy()
    ids[:, ids.shape[1] // 2] = last  # The others stay, since a model may look for its special tokens.
    try:
        call(inputs | {feeds: ids})
    except Exception as error:
        raise InputError(
            f"the tokenizer has ids up to {last:,}, which the model refuses ({first_line(error, 100)}). "
            "Give the tokenizer that it was trained with"
        ) from None


def check_outputs(record: TaskRecord, inputs: Tensors, outputs: Tensors) -> None:
    fed = inputs[record.feeds]
    for name in record.outputs:
        array = outputs[name]
        shown = f'"{name}" is {array.dtype}{list(array.shape)} for an input of {list(fed.shape)}'
        if not is_float(array):
            raise InputError(f"it reads floats, and {shown}. Return the scores themselves, or name them in outputs")
        if len(array) != len(fed):
            raise InputError(f"it needs the batch on the first axis, and {shown}. Transpose it in the model")
        is_by_token = record.name in ("entities", "answer") or (record.name == "embed" and array.ndim == 3)
        if record.medium == "text" and is_by_token and array.shape[1] != fed.shape[1]:
            raise InputError(f"it needs the tokens on the second axis, and {shown}. Transpose it in the model")
        if record.name == "segment" and _has_classes_last(record, fed, array):
            raise InputError(f"it needs [batch, classes, height, width], and {shown}. Transpose it in the model")
    if record.name in _CLASS_AXES and record.squash == "softmax" and count_classes(record, outputs) == 1:
        raise InputError(
            f'"{record.outputs[0]}" has one score, and a softmax of one score is always 1. '
            'Give "scores": "sigmoid" for a logit, or "none" for a value that is final'
        )


def count_classes(record: TaskRecord, outputs: Tensors) -> int:
    scores = outputs[record.outputs[0]]
    return 1 if scores.ndim == 1 else int(scores.shape[_CLASS_AXES[record.name]])


def check_labels(record: TaskRecord, outputs: Tensors) -> None:
    if record.name not in _CLASS_AXES or record.name == "rerank":
        return
    count, given = count_classes(record, outputs), len(record.labels)
    # Under a softmax, a detector's last class is "nothing", which needs no name.
    fitting = (count, count - 1) if (record.name, record.squash) == ("detect", "softmax") else (count,)
    if given not in fitting and (given or record.name == "transcribe"):
        raise InputError(
            f'it has {given} labels, and "{record.outputs[0]}" has scores for {count}. Give one label for each class'
        )
    if record.name == "transcribe" and "" not in record.labels:
        raise InputError('none of its labels is the blank, so every pause would be spelt out. Write the blank as ""')


def check_scores(record: TaskRecord, inputs: Tensors, outputs: Tensors, call: Callable[[Tensors], Tensors]) -> None:
    """Probabilities must not be squashed again, and a mask's threshold must lie on their scale."""
    if record.name not in _CLASS_AXES or record.name == "transcribe":
        return
    name, fed = record.outputs[0], inputs[record.feeds]
    scores = outputs[name]
    if record.threshold is not None and record.squash == "none" and not _are_shares(scores):
        raise InputError(f'"{name}" lies outside 0 to 1, so it is no probability. Give "scores": "sigmoid" for logits')
    if record.squash == "none" or not _are_shares(scores):
        return
    found = [scores]
    for factor in (_FAR, -_FAR) if is_float(fed) else ():
        with contextlib.suppress(Exception):  # The model may refuse such an input.
            found.append(call(inputs | {record.feeds: fed * fed.dtype.type(factor)})[name])
    has_classes = count_classes(record, outputs) > 1
    add_up = has_classes and all(np.allclose(each.sum(_CLASS_AXES[record.name]), 1, atol=1e-4) for each in found)
    fill_range = all(map(_are_shares, found)) and max(map(np.max, found)) - min(map(np.min, found)) > 0.5
    if add_up or (len(found) > 1 and fill_range):
        raise InputError(
            f'"{name}" holds probabilities already, and a {record.squash} would distort them. Give "scores": "none"'
        )


def _are_shares(scores: Array) -> bool:
    return bool(((scores >= 0) & (scores <= 1)).all())


def _has_classes_last(record: TaskRecord, fed: Array, scores: Array) -> bool:
    size = fed.shape[1:3] if record.picture and record.picture.channels_last else fed.shape[2:]
    return bool(scores.shape[1:3] == size != scores.shape[2:])
