"""Run a graph that a pass is considering: how close are its outputs, and how fast is it?"""

from __future__ import annotations

import itertools
import math
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from modelport.core.fidelity import MAX_SNR_DB, NEAR_TIE, Fidelity, decibels, real_positions, without_fill
from modelport.core.job import Job
from modelport.core.tensors import Array, Case, Tensors, is_float, read_case
from modelport.passes.onnx_file import save_model

Call: TypeAlias = Callable[[Tensors], Sequence[Array]]

MARGIN_DB = 0.7  # The final verdict is on other samples.
_ENOUGH_ROWS = 300


class Clock:
    """What is left of the time that a step may spend."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def share(self, fraction: float) -> Clock:
        return Clock(self.left * fraction)


@dataclass(frozen=True)
class Verdict:
    """`spare_db` is how far the noise may still rise; a shortfall is negative."""

    snr_db: float
    spare_db: float

    @property
    def passes(self) -> bool:
        return self.spare_db >= 0


@contextmanager
def scratch(job: Job) -> Iterator[Path]:
    """A folder beside the target: the system's own may be small, or held in memory."""
    with tempfile.TemporaryDirectory(dir=job.target.parent, prefix=".trial-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def open_session(path: Path, threads: int, **settings: Any) -> Call:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    # Threads that spin on after a call would slow whatever is timed or computed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    names = {value.name for value in session.get_inputs()}
    return lambda inputs: session.run(None, {name: array for name, array in inputs.items() if name in names})


def open_model(model: ir.Model, folder: Path, threads: int, **settings: Any) -> Call:
    path = Path(tempfile.mkdtemp(dir=folder)) / "model.onnx"
    save_model(model, path)
    return open_session(path, threads, **settings)


def cases_within(paths: Sequence[Path], clock: Clock) -> Iterator[Case]:
    """The cases in order, for as long as there is time, and at least one."""
    for path in paths:
        yield read_case(path)
        if clock.left <= 0:
            return


def judging_cases(job: Job) -> tuple[Path, ...]:
    return job.search or job.calibration


def judge(call: Call, job: Job, clock: Clock) -> Verdict:
    """Noise is judged on the search cases. Flipped labels are rare, so the calibration cases help to count them."""
    fidelity, judged = Fidelity(job.gate), judging_cases(job)
    headroom: dict[str, list[Array]] = defaultdict(list)
    for number, case in enumerate(cases_within((*job.search, *job.calibration), clock)):
        if number >= len(judged) and not 0 < sum(map(len, itertools.chain(*headroom.values()))) < _ENOUGH_ROWS:
            break
        outputs = dict(zip(case.outputs, call(case.inputs), strict=True))
        if any(outputs[name].shape != expected.shape for name, expected in case.outputs.items()):
            return Verdict(-MAX_SNR_DB, -MAX_SNR_DB)
        if number < len(judged):
            fidelity.add(case, outputs)
        for name, expected in case.outputs.items():
            if job.gate.is_score(name) and is_float(expected) and expected.ndim and expected.shape[-1] > 1:
                headroom[name].append(_headroom(expected, outputs[name], case.inputs))
    spare = fidelity.snr_db() - job.gate.min_snr
    for parts in headroom.values():
        # Half of the rows that could flip do, and half of what the gate allows is left for bad luck.
        rows = np.sort(np.concatenate(parts))
        if (allowed := int(len(rows) * (1 - job.gate.min_agreement))) < len(rows):
            spare = min(spare, decibels(float(rows[allowed]) ** 2, 1))
    spare -= float(job.options.get("margin_db", MARGIN_DB))
    # Integer outputs that differ say that the noise has to fall, but not by how much.
    wrong = any(
        o.snr_db is None and (o.agreement or 0) < job.gate.min_agreement
        for o in fidelity.outputs()
        if o.agreement is not None
    )
    return Verdict(fidelity.snr_db(), min(spare, -3.0) if wrong else spare)


def _headroom(expected: Array, got: Array, inputs: Tensors) -> Array:
    """For each row that the gate counts, the factor by which its error, of either sign, would change its arg-max."""
    data = expected[without_fill(expected)]
    if not data.size:
        return np.empty(0)
    winner = expected.argmax(-1)[..., None]
    with np.errstate(all="ignore"):
        lead, error = np.take_along_axis(expected, winner, -1) - expected, got - expected
        swing = np.abs(error - np.take_along_axis(error, winner, -1))
        factors = np.where(swing > 0, lead / swing, np.inf).min(-1)
    decided = np.partition(lead, 1, axis=-1)[..., 1] > NEAR_TIE * data.std()
    return np.extract(decided & real_positions(inputs, expected.shape[:-1]), factors)


def noise_shares(call: Call, cases: Sequence[Case]) -> Array:
    """For each output, the power of its error over its own. Those of independent causes add up."""
    totals = np.zeros((len(cases[0].outputs), 2))
    for case in cases:
        for total, want, got in zip(totals, case.outputs.values(), call(case.inputs), strict=True):
            if want.shape != got.shape:
                total += 1, 1
            elif is_float(want):
                data = without_fill(want)
                total += np.square(want[data], dtype=float).sum(), np.square(got[data] - want[data], dtype=float).sum()
            else:
                total += want.size, int(np.count_nonzero(want != got))
    return np.array([10 ** (-decibels(signal, noise) / 10) for signal, noise in totals])


def race(calls: Sequence[Call], inputs: Sequence[Tensors], clock: Clock, rounds: int = 15) -> list[float]:
    """Seconds for each call over all the inputs: interleaved, and the least of several rounds."""
    best = np.full((len(calls), len(inputs)), math.inf)
    for _ in range(rounds):
        started = time.perf_counter()
        for row, call in enumerate(calls):
            for column, tensors in enumerate(inputs):
                start = time.perf_counter()
                call(tensors)
                best[row, column] = min(best[row, column], time.perf_counter() - start)
        if clock.left < time.perf_counter() - started:
            break
    return [float(total) for total in best.sum(1)]
