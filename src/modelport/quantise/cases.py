"""Run a graph that a pass is considering: how close are its outputs, and how fast is it?"""

from __future__ import annotations

import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.files import save_model
from modelport.core.job import Job
from modelport.core.tensors import Array, Case, Tensors, read_case

Call: TypeAlias = Callable[[Tensors], Sequence[Array]]


class Clock:
    """What is left of the time that a step may spend."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._end - time.monotonic()

    def share(self, fraction: float) -> Clock:
        return Clock(self.left * fraction)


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
