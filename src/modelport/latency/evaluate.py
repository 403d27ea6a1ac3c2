"""Predicted against measured latency, beside simpler predictors and the machine's own noise."""

import contextlib
import dataclasses
import json
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modelport.latency import bench
from modelport.latency.kernel import Kernel
from modelport.latency.predict import Estimator
from modelport.latency.profile import DeviceProfile
from modelport.latency.reference import Pace
from modelport.runtime.core.errors import InputError, StepError
from modelport.runtime.core.tensors import Array
from modelport.runtime.rpc.worker import Worker
from modelport.runtime.system.cpu import this_cpu

TOLERANCE = 0.1
_PASSES = 4  # The odd ones against the even ones are the repeat noise.
_RESCALE_SECONDS = 1.0
_LEAST_FOR_FIT = 3


@dataclass(frozen=True)
class Subject:
    """`path` is an ONNX file with fixed sizes, whose external data is in the folder `weights`."""

    name: str
    path: Path
    weights: Path
    kernels: Sequence[Kernel]


@dataclass(frozen=True)
class Outcome:
    """`raw_ms` is as the clock read. `measured_ms` is brought to the usual pace, by the references beside it."""

    name: str
    measured_ms: float
    raw_ms: float
    predicted_ms: float
    low_ms: float
    high_ms: float
    neighbours_ms: float
    flops: int
    unknown: tuple[str, ...]


@dataclass(frozen=True)
class Score:
    """`within` is the share of the models that are within 10%. Ranks need three models."""

    method: str
    within: float
    median_error: float
    worst_error: float
    rank_correlation: float | None


@dataclass(frozen=True)
class Evaluation:
    """`covered` is the share of the measurements that lie in their predictions' intervals."""

    device: str
    threads: int
    models: tuple[Outcome, ...]
    scores: tuple[Score, ...]
    covered: float

    def to_json(self) -> str:
        return json.dumps(dataclasses.asdict(self), indent=2, ensure_ascii=False)


def check_device(profile: DeviceProfile, purpose: str) -> None:
    if profile.pace is None or profile.cpu != this_cpu():
        made_on = profile.cpu if profile.pace else f"{profile.cpu.name} with {profile.runtime}"
        raise InputError(
            f"{purpose} times this machine, {this_cpu()}, but the profile is of {made_on}. Run it on that device."
        )


@contextlib.contextmanager
def _timing_worker(profile: DeviceProfile, folder: Path, purpose: str) -> Iterator[Worker]:
    check_device(profile, purpose)
    with Worker("timing", on_start=lambda new: new.call(bench.set_up, folder, profile.threads)) as worker:
        yield worker.limited(3600)


def present_pace(profile: DeviceProfile, folder: Path) -> Pace:
    with _timing_worker(profile, folder, "--rescale") as worker:
        return worker.call(bench.time_references, _RESCALE_SECONDS)


def evaluate(
    estimator: Estimator, subjects: Sequence[Subject], folder: Path, seconds: float, progress: Callable[[str], None]
) -> Evaluation:
    """Each model is timed for about `seconds`, in passes over them all, so that no slow spell falls on one alone."""
    profile, steady, raw = estimator.profile, np.zeros((len(subjects), _PASSES)), np.zeros((len(subjects), _PASSES))
    with _timing_worker(profile, folder, "evaluate") as worker:
        for turn in range(_PASSES):
            progress(f"Timing the models, pass {turn + 1} of {_PASSES}")
            for index, subject in enumerate(subjects):
                try:
                    rounds = worker.call(bench.time_file, subject.path, subject.weights, seconds / _PASSES)
                except StepError as error:
                    raise InputError(f"{subject.name} does not run on made-up inputs: {error}. Leave it out.") from None
                raw[index, turn] = statistics.median(ms for ms, _ in rounds)
                usual, *paced = (
                    estimator.times(subject.kernels, pace=pace)[0].sum() for pace in (None, *(p for _, p in rounds))
                )
                steady[index, turn] = np.median(np.array([ms for ms, _ in rounds]) * usual / paced)
    measured, models = np.median(steady, 1), []
    for subject, ms, clock in zip(subjects, measured.tolist(), np.median(raw, 1).tolist(), strict=True):
        ours = estimator.predict(subject.kernels, pace=profile.pace)
        nearest = estimator.predict(subject.kernels, "table")
        flops = 2 * sum(each.sizes["work"] for each in subject.kernels if "run" not in each.sizes)
        models.append(
            Outcome(
                subject.name,
                ms,
                clock,
                ours.latency_ms,
                ours.low_ms,
                ours.high_ms,
                nearest.latency_ms,
                flops,
                ours.unknown,
            )
        )
    scores = [
        _score("modelport", np.array([each.predicted_ms for each in models]), measured),
        _score("modelport, drift not cancelled", np.array([each.predicted_ms for each in models]), np.median(raw, 1)),
        _score("nearest neighbours alone", np.array([each.neighbours_ms for each in models]), measured),
    ]
    if len(models) >= _LEAST_FOR_FIT:
        scores.append(
            _score("FLOPs, fitted to these models", _fit_flops([each.flops for each in models], measured), measured)
        )
    for name, times in (("a repeat, drift cancelled", steady), ("a repeat, by the clock", raw)):
        scores.append(_score(name, times[:, ::2].mean(1), times[:, 1::2].mean(1)))
    covered = statistics.mean(each.low_ms <= each.measured_ms <= each.high_ms for each in models)
    return Evaluation(str(profile.cpu), profile.threads, tuple(models), tuple(scores), float(covered))


def _fit_flops(flops: Sequence[int], measured: Array) -> Array:
    """The straight line with the least relative error. It has seen the answers, which flatters it."""
    terms = np.stack([np.ones(len(flops)), np.array(flops) / max(*flops, 1)], 1)
    return np.asarray(terms @ np.linalg.lstsq(terms / measured[:, None], np.ones(len(flops)))[0])


def _score(method: str, predicted: Array, measured: Array) -> Score:
    errors = np.abs(predicted / measured - 1)
    ranks = [(each[:, None] > each).sum(1) + (each[:, None] == each).sum(1) / 2 for each in (predicted, measured)]
    can_rank = len(errors) >= _LEAST_FOR_FIT and all(np.ptp(each) for each in ranks)
    correlation = float(np.corrcoef(*ranks)[0, 1]) if can_rank else None
    return Score(
        method, float(np.mean(errors <= TOLERANCE)), float(np.median(errors)), float(errors.max()), correlation
    )
