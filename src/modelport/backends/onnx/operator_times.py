"""Where an ONNX graph's time and work go, as ONNX Runtime's profiler tells it."""

import dataclasses
import json
import math
import tempfile
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modelport.build.sources.work import Tally
from modelport.runtime.core.tensors import Tensors
from modelport.runtime.engines.onnx.runner import AS_WRITTEN, open_session
from modelport.runtime.engines.onnx.structures import as_feeds
from modelport.runtime.engines.runner import Settings

_RUNS = 5
_CONTROL_FLOW = ("If", "Loop", "Scan")  # The operators inside them are listed too.
_VIEWS = ("Shape", "Size", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Identity")


def time_operators(path: Path, inputs: Tensors, settings: Settings) -> dict[str, float]:
    """Milliseconds in each type of operator, after ONNX Runtime's own fusions."""
    runs = []
    for operators in _profile(path, inputs, settings, _RUNS):
        runs.append(times := defaultdict[str, float](float))
        for operator in operators:
            times[operator["op_name"]] += operator["microseconds"] / 1000
    return min(runs, key=lambda times: sum(times.values()))


def count_work(path: Path, inputs: Tensors, threads: int) -> float:
    """In nominal seconds. The graph runs as it is written, since fusions differ between CPUs."""
    tally = Tally()
    for operator in _as_written(path, inputs, threads):
        kind, written = operator["op_name"], int(operator["output_size"])
        read = int(operator["activation_size"]) + int(operator["parameter_size"])
        size = 0 if kind in _VIEWS else written if kind.startswith("Gather") else read + written
        tally.add(size, _products(operator))
    return tally.seconds


def count_products(path: Path, inputs: Tensors) -> int:
    """The multiply-adds of one call."""
    return sum(map(_products, _as_written(path, inputs, 1)))


def _as_written(path: Path, inputs: Tensors, threads: int) -> list[dict[str, Any]]:
    unpacked = {"session.disable_prepacking": "1"}  # A packed weight is not listed among its operator's inputs.
    return _profile(path, inputs, dataclasses.replace(AS_WRITTEN, threads=threads), 1, unpacked)[0]


def _shapes(described: list[dict[str, list[int]]]) -> list[list[int]]:
    return [shape for tensor in described for shape in tensor.values()]


def _products(operator: dict[str, Any]) -> int:
    kind, given, made = (
        operator["op_name"],
        _shapes(operator["input_type_shape"]),
        _shapes(operator["output_type_shape"]),
    )
    if not given or not made or not given[0]:
        return 0
    if "MatMul" in kind or kind == "Gemm":
        return math.prod(made[0]) * given[0][-1]
    if kind in ("Conv", "ConvInteger", "ConvTranspose") and given[1:]:
        return math.prod(given[0] if kind == "ConvTranspose" else made[0]) * math.prod(given[1][1:])
    if kind in ("LSTM", "GRU", "RNN"):
        return math.prod(given[0][:-1]) * sum(map(math.prod, given[1:3]))
    return 0


def _profile(
    path: Path, inputs: Tensors, settings: Settings, runs: int, entries: Mapping[str, str] = {}
) -> list[list[dict[str, Any]]]:
    """For each run, what the profiler says of every operator."""
    with tempfile.TemporaryDirectory() as folder:
        prefix = str(Path(folder) / "profile")
        session = open_session(path, settings, entries, enable_profiling=True, profile_file_prefix=prefix)
        feeds = as_feeds(session, inputs)
        for _ in range(runs):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    found: list[list[dict[str, Any]]] = [[]]
    for event in events:
        if event["name"] == "model_run":
            found.append([])
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONTROL_FLOW:
            found[-1].append(event["args"] | {"microseconds": event["dur"]})
    return found[:runs]
