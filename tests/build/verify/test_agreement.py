"""The gate compares spans, entities and boxes as such."""

import numpy as np
import pytest

from modelport.build.verify.agreement import count_kept
from modelport.runtime.core.tensors import Case
from modelport.runtime.tasks.record import BoxDecoding, TaskRecord


def kept(record, source, artifact, inputs=None):
    sides = [dict(zip(record.outputs, np.array(side, np.float32)[:, None], strict=True)) for side in (source, artifact)]
    return count_kept(record, Case(inputs or {}, sides[0]), sides[1])


@pytest.mark.parametrize(("ends", "count"), [([0, 0, 9, 0, 8.9], 1), ([0, 0, 8, 0, 9], 0), ([0, 0, 0, 9, 0], 0)])
def test_a_span_is_lost_if_another_takes_its_place_even_in_a_near_tie(ends, count):
    record, starts = TaskRecord("answer", "text", ("start", "end")), [0, 9, 0, 0, 0]
    assert kept(record, [starts, [0, 0, 9, 0, 8.9]], [starts, ends]) == (count, 1)


def test_one_wrong_tag_loses_a_whole_entity_and_padding_loses_none():
    record, tags = TaskRecord("entities", "text", ("logits",), labels=("O", "B-X", "I-X")), 5 * np.eye(3)
    source, inputs = [tags[[1, 2, 2, 0, 1, 0]]], {"attention_mask": np.array([[1, 1, 1, 1, 1, 0]])}
    assert kept(record, source, [tags[[1, 2, 2, 0, 1, 1]]], inputs) == (2, 2)
    assert kept(record, source, [tags[[1, 2, 0, 0, 1, 0]]], inputs) == (1, 2)


def test_boxes_are_counted_after_suppression():
    decoding = BoxDecoding(("box", "scores"), "xyxy", False, classes=2, iou=0.5)
    record = TaskRecord("detect", "image", ("rows",), squash="none", boxes=decoding)
    cat, twin, dog = [0, 0, 9, 9, 0.9, 0], [0, 0, 9, 10, 0.8, 0], [20, 0, 29, 9, 0, 0.6]
    assert kept(record, [[cat, twin, dog]], [[dog, twin, twin]]) == (2, 2)
    assert kept(record, [[cat, twin, dog]], [[cat, twin, [*dog[:5], 0.2]]]) == (1, 2)


def test_a_box_is_kept_in_any_order_and_lost_if_it_moves_or_changes_class():
    record = TaskRecord("detect", "image", ("logits", "boxes"))
    cat, dog, nothing = 9 * np.eye(4)[[0, 1, 3]]
    left, right, moved = [0.2, 0.5, 0.2, 0.2], [0.7, 0.5, 0.2, 0.2], [0.76, 0.5, 0.2, 0.2]
    source = [[cat, dog, nothing], [left, right, left]]
    assert kept(record, source, [[nothing, dog, cat], [left, right, left]]) == (2, 2)
    assert kept(record, source, [[cat, dog, nothing], [left, moved, left]]) == (1, 2)
    assert kept(record, source, [[dog, dog, nothing], [left, right, left]]) == (1, 2)
    assert kept(record, source, [[cat, dog, dog], [left, right, left]]) == (2, 3)
