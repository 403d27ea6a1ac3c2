"""What the user, the source and the labels say that each output is."""

from modelport.build.core.fidelity import Hint
from modelport.build.reference.reference import EntryReference
from modelport.build.samples.label_classes import as_classes, count_hits
from modelport.build.sources.source import Source
from modelport.runtime.core.gate import Gate
from modelport.runtime.core.tensors import is_float, read_case
from modelport.runtime.tasks.record import TaskRecord


def find_hints(
    source: Source, reference: EntryReference, gate: Gate, labels: dict[str, object], task: TaskRecord | None = None
) -> dict[str, Hint]:
    """`labels` are the samples', by the names of their files."""
    names = reference.signature.output_names
    hints: dict[str, Hint] = dict.fromkeys(_labelled_outputs(source, reference, labels), "classes")
    hints |= _read_by(task) if task else {}
    hints |= source.hints
    hints |= dict.fromkeys(gate.scores, "scores")
    state = [name for name in names if reference.streams and name in reference.streams.pairs]
    if len(state) < len(names):
        hints |= dict.fromkeys(state, "state")
    return {name: hints[name] for name in names if name in hints}


def _read_by(task: TaskRecord) -> dict[str, Hint]:
    if task.boxes:  # Its outputs mix scores with coordinates. The boxes that they give are compared as well.
        return {}
    if (task.name in ("classify", "detect") and task.squash != "softmax") or task.threshold is not None:
        return {task.outputs[0]: "labels"} if task.squash == "sigmoid" else {}
    usual: dict[str, Hint] = {"embed": "embedding", "rerank": "ranking", "answer": "scores"}
    return dict.fromkeys(task.outputs[: 2 if task.name == "answer" else 1], usual.get(task.name, "classes"))


def _labelled_outputs(source: Source, reference: EntryReference, labels: dict[str, object]) -> list[str]:
    """The outputs whose highest score is mostly the sample's label."""
    totals: dict[str, list[tuple[float, float]]] = {}
    for check in reference.checks:
        label = labels.get(check.path.name) if check.kind == "sample" else None
        if label is not None and (classes := as_classes(label, source.encoder.labels)) is not None:
            for name, scores in read_case(check.path).outputs.items():
                if is_float(scores) and scores.ndim == 2 and scores.shape[1] > 1:
                    totals.setdefault(name, []).append(count_hits(scores, classes))
    shares = {
        name: sum(hits for hits, _ in each) / max(sum(rows for _, rows in each), 1) for name, each in totals.items()
    }
    return [name for name, share in shares.items() if share > 0.5]
