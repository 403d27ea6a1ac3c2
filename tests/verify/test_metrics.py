import numpy as np
import pytest

from modelport.core.gate import Gate
from modelport.core.tensors import Case
from modelport.tasks.encode import Encoder
from modelport.verify import metrics


class Letters(Encoder):
    labels = ("no", "yes")

    def transcribe(self, ids):
        return " ".join("abcd"[index] for index in ids)


def measured(source, artifact, labels, name="logits"):
    task = metrics.choose_scorer({name: source[0]}, labels, Gate(), Letters(), None)
    calls = [(Case({}, {name: s}), {name: a}, label) for s, a, label in zip(source, artifact, labels, strict=True)]
    return metrics.measure(task, calls)


def one_hot(*classes):
    return np.eye(4, dtype=np.float32)[list(classes)]


def test_accuracy_takes_class_numbers_and_names_and_has_an_interval():
    metric = measured([one_hot(1)] * 100, [one_hot(1)] * 80 + [one_hot(0)] * 20, ["1", "Yes"] * 50)
    assert (metric.name, metric.value, metric.source, metric.samples) == ("accuracy", 0.8, 1.0, 100)
    assert (metric.low, metric.high) == pytest.approx((0.72, 0.88), abs=0.015)
    assert metrics.relative_drop(metric) == pytest.approx(0.2)


def test_word_error_rate_counts_substitutions_insertions_and_deletions():
    heard = [one_hot(0, 3, 2, 3)[None], one_hot(0, 1)[None], one_hot(1, 1)[None]]
    metric = measured(heard, heard, ["A b, c", "a b c d", "b b"])
    assert (metric.name, metric.value, metric.higher_is_better) == ("word error rate", pytest.approx(4 / 9), False)


def test_embeddings_are_compared_by_cosine():
    source = np.eye(16, dtype=np.float32)[:1]
    metric = measured([source], [source + np.roll(source, 1)], [None], name="embedding")
    assert (metric.name, metric.value) == ("embedding cosine", pytest.approx(0.5**0.5))
