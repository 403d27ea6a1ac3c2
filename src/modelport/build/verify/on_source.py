"""The gates' tasks for the worker that holds the source model."""

from collections.abc import Iterable
from pathlib import Path

from modelport.build.core.report import TaskMetric
from modelport.build.reference.probes import Probe
from modelport.build.reference.reference import SharedSamples
from modelport.build.samples.label_classes import as_classes
from modelport.build.verify import metrics
from modelport.build.verify.golden_noise import add_tolerances
from modelport.build.verify.stability import measure_noise
from modelport.build.workers.source_tasks import labels_of, source_of
from modelport.runtime.core.channels import read_scales
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.tensors import Array, Case, read_case, write_case
from modelport.runtime.engines.runner import Artifact, find_runtime
from modelport.runtime.tasks.record import TaskRecord


def noise(folder: Path, entry: str, scales: Path, probe: Probe, thorough: bool, target: Path) -> None:
    source, case = source_of(folder).entries[entry], read_case(probe.path)
    write_case(target, Case({}, measure_noise(source, case, read_scales(scales), probe.kind == "sample", thorough)))


def score(
    folder: Path, entry: str, shared: SharedSamples, outputs: Path | None, task: TaskRecord | None
) -> tuple[TaskMetric, ...]:
    """The task metrics of the hold-out's outputs that are kept in the folder `outputs`; or else the source's own."""
    if not shared.holdout:
        return ()
    source, paths, by_name = source_of(folder), [probe.path for probe in shared.holdout], labels_of(folder, entry)
    labels = [by_name[path.name] for path in paths]
    first = read_case(paths[0]).outputs
    scorers = metrics.choose_scorers(first, labels, shared.meanings, source.encoder, source.metric, task)
    answers = [outputs / path.name if outputs else path for path in paths]
    return tuple(metrics.measure_files(scorer, paths, answers, labels) for scorer in scorers)


def classes_of(folder: Path, entry: str, holdout: tuple[Probe, ...]) -> tuple[tuple[int, ...], ...]:
    """Each sample's label as class numbers, which are none where it has no such label."""
    labels, names = labels_of(folder, entry), source_of(folder).encoder.labels
    found = (None if (label := labels[probe.path.name]) is None else as_classes(label, names) for probe in holdout)
    return tuple(() if classes is None else tuple(classes.tolist()) for classes in found)


def golden_tolerance(folder: Path, entry: str, golden: Path, scales: Path, exact: bool) -> dict[str, float]:
    return add_tolerances(source_of(folder).entries[entry], golden, read_scales(scales), exact)


def locate(folder: Path, entry: str, artifact: Artifact, signature: Signature, case: Path, tolerance: float) -> str:
    """Where an artifact first departs from the source on this case; "" if that cannot be told."""
    inputs = read_case(case).inputs

    def computed() -> Iterable[Array]:
        return find_runtime(artifact.runtime).intermediates(artifact.files[entry], signature, inputs)

    return source_of(folder).entries[entry].locate(inputs, computed, tolerance)
