import numpy as np
import pytest

from modelport.build.encoders.encoder import Encoder
from modelport.build.reference.outputs.meanings import find_meanings
from modelport.build.verify import metrics
from modelport.build.verify.gates import Comparison
from modelport.build.verify.lossy import lossy_verdict
from modelport.build.verify.tally import Shortfall
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import Case
from modelport.runtime.tasks.record import TaskRecord


class Letters(Encoder):
    labels = ("no", "yes")

    def transcribe(self, ids):
        return " ".join("abcd"[index] for index in ids)


def measured(source, artifact, labels, name="logits", hook=None):
    cases = [Case({"x": np.zeros(1)}, {name: each}) for each in source]
    task = next(iter(metrics.choose_scorers(cases[0].outputs, labels, find_meanings(cases, {}), Letters(), hook)), None)
    return task and metrics.measure(task, zip(cases, ({name: each} for each in artifact), labels, strict=True))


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


def test_transcripts_and_classes_say_nothing_of_hidden_states():
    states = list(np.random.default_rng(0).standard_normal((10, 1, 5, 32), np.float32))
    assert measured(states, states, ["a b"] * 10, name="last_hidden_state").name == "embedding cosine"
    vectors = [each[:, 0] for each in states]
    assert measured(vectors, vectors, [0, 1] * 5, name="output_0") is None


def test_the_users_metric_describes_the_outputs_that_it_reads():
    (scorer,) = metrics.choose_scorers({}, [], {}, Letters(), lambda outputs, label: outputs["b"].sum())
    outputs = {"a": np.zeros(1), "b": np.ones(1)}
    assert metrics.measure(scorer, [(Case({}, outputs), outputs, None)]).outputs == ("b",)


@pytest.mark.parametrize(
    ("count", "lost", "status"),
    [(100, 0, "unjudged"), (400, 0, "verified"), (400, 3, "unjudged"), (400, 5, "rejected")],
)
def test_max_drop_passes_only_where_the_samples_show_it(count, lost, status):
    metric = measured([one_hot(1)] * count, [one_hot(0)] * lost + [one_hot(1)] * (count - lost), [1] * count)
    assert lossy_verdict(Comparison(), [metric], Gate(max_drop=0.01), None).status == status


@pytest.mark.parametrize(
    ("shortfall", "status"),
    [
        (Shortfall("logits", "noisy"), "verified"),
        (Shortfall("boxes", "noisy"), "rejected"),
        (Shortfall("logits", "loses a class", overrides_metric=True), "rejected"),
    ],
)
def test_max_drop_excuses_only_the_outputs_that_its_metric_describes(shortfall, status):
    metric = measured([one_hot(1)] * 100, [one_hot(1)] * 100, [1] * 100)
    assert lossy_verdict(Comparison(shortfalls=(shortfall,)), [metric], Gate(max_drop=0.1), None).status == status


def test_the_users_metric_is_held_and_takes_no_others_place():
    task = TaskRecord("entities", "text", outputs=("logits",))
    own, kept = metrics.choose_scorers({}, [], {}, Letters(), lambda outputs, label: outputs["logits"].max(), task)
    case, gate = Case({"x": np.zeros(1)}, {"logits": one_hot(1, 2, 0)[None]}), Gate()

    def verdict(got):
        found = [metrics.measure(each, [(case, {"logits": got}, None)]) for each in (own, kept)]
        return lossy_verdict(Comparison(), found, gate, None)

    assert verdict(case.outputs["logits"]).status == "verified"
    assert "entities kept" in verdict(one_hot(1, 1, 0)[None]).reason
    assert "drops by 5.0%" in verdict(0.95 * case.outputs["logits"]).reason
