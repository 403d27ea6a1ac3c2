"""The tasks of workers that hold no source model: run a pass, or open one candidate and examine it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numpy as np

from modelport.build.core.job import Built, Compilation, Job
from modelport.build.core.table import Format, Step, records
from modelport.build.system import stopwatch
from modelport.build.targets.platforms import open_runner_on
from modelport.runtime.core.signature import Signature
from modelport.runtime.core.size_ranges import cut_to
from modelport.runtime.core.tensors import Case, Tensors, read_case, write_case
from modelport.runtime.engines.runner import Artifact, Runner, Settings, call_by_name, find_runtime, kv_cache_of
from modelport.runtime.engines.table import resolve
from modelport.runtime.rpc.memory import give_back_memory

_LARGE_INPUT = 1 << 18
_OPEN: dict[str, tuple[Runner, Signature]] = {}


def build(step: str, job: Job) -> Built:
    try:
        built: Built = records(Step)[step].load()(job)
    finally:
        give_back_memory()
    return built


def compile_entry(format: str, job: Compilation) -> None:
    try:
        resolve(records(Format)[format].compile)(job)
    finally:
        give_back_memory()


def convolution_share(format: str, path: Path) -> float:
    return float(resolve(records(Format)[format].convolution_share)(path))


def hash_graph(format: str, path: Path) -> str:
    return str(resolve(records(Format)[format].hash_graph)(path))


def time_operators(format: str, path: Path, case: Path, threads: int, options: dict[str, Any]) -> dict[str, float]:
    """Milliseconds in each type of operator for one call, slowest first."""
    settings = Settings(threads, options=options)
    times = resolve(records(Format)[format].operator_times)(path, read_case(case).inputs, settings)
    return dict(sorted(times.items(), key=lambda item: -item[1]))


def gpu_library(runtime: str) -> str:
    return str(cast(Any, find_runtime(runtime)).gpu_library())


def open_entry(artifact: Artifact, entry: str, signature: Signature, threads: int, platform: str | None = None) -> None:
    _OPEN.pop(entry, None)
    hold(entry, open_runner_on(platform, artifact, entry, signature, threads), signature)


def hold(entry: str, runner: Runner, signature: Signature) -> None:
    _OPEN[entry] = runner, signature


def opened(entry: str) -> tuple[Runner, Signature]:
    return _OPEN[entry]


def keeps_kv_cache(entry: str) -> bool:
    return kv_cache_of(_OPEN[entry][0]) is not None


def close_all(folder: Path) -> None:
    """Make the worker fit for another candidate."""
    _OPEN.clear()
    stopwatch.unload(folder)
    give_back_memory()


def call_of(entry: str) -> Callable[[Tensors], Tensors]:
    return functools.partial(call_by_name, *_OPEN[entry])


def load_for_timing(folder: Path, entry: str, cases: tuple[Path, ...], streams: int, calls: float) -> None:
    stopwatch.load(folder, entry, _OPEN[entry][0], cases, streams, calls)


def write_golden(entry: str, source: Path, target: Path, most: dict[str, int], is_thinned: bool = False) -> None:
    """The inputs are cut to the `most` that the artifact takes along each axis.

    If it `is_thinned`, large inputs end in zeros along their longest axis, which take no room in the file.
    """
    inputs = read_case(source).inputs
    for array in (each for each in inputs.values() if is_thinned and each.size > _LARGE_INPUT):
        np.moveaxis(array, int(np.argmax(array.shape)), 0)[max(array.shape) // 32 :] = 0
    if most:
        inputs = cut_to(inputs, _OPEN[entry][1], most)
    write_case(target, Case(inputs, call_by_name(*_OPEN[entry], inputs)), compress=True)
