"""Where an artifact's time goes, as its runtime's own profiler tells it."""

from __future__ import annotations

from collections import defaultdict
from pathlib import Path

from modelport.core.request import Artifact
from modelport.core.tensors import read_case

PROFILED_RUNTIMES = ("onnxruntime", "openvino")
RUNS = 5


def time_by_operator(artifact: Artifact, entry: str, case: Path, threads: int) -> dict[str, float]:
    """A task. Milliseconds in each type of operator for one call, slowest first, after the runtime's fusions."""
    if artifact.runtime == "onnxruntime":
        from modelport.backends.onnx.operator_times import time_operators

        return time_operators(artifact.files[entry], case, threads)
    import openvino

    properties = {
        "INFERENCE_PRECISION_HINT": artifact.options.get("compute", "f32"),
        "INFERENCE_NUM_THREADS": str(threads),
        "PERF_COUNT": "YES",
    }
    compiled = openvino.Core().compile_model(artifact.files[entry], "CPU", properties)
    request, inputs = compiled.create_infer_request(), read_case(case).inputs
    feeds = {name: array for name, array in inputs.items() if any(name in port.get_names() for port in compiled.inputs)}
    for _ in range(RUNS):
        request.infer(feeds)
    times: dict[str, float] = defaultdict(float)
    for node in request.profiling_info:
        times[node.node_type] += 1000 * node.real_time.total_seconds()
    return dict(sorted(((name, time) for name, time in times.items() if time), key=lambda item: -item[1]))
