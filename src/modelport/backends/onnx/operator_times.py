"""Where an ONNX graph's time goes, as ONNX Runtime's profiler tells it."""

from __future__ import annotations

import json
import tempfile
from collections import defaultdict
from pathlib import Path

import onnxruntime as ort

from modelport.core.tensors import read_case

_RUNS = 5


def time_operators(path: Path, case: Path, threads: int) -> dict[str, float]:
    """Milliseconds in each type of operator, slowest first, after ONNX Runtime's own fusions."""
    inputs = read_case(case).inputs
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder) / "profile")
        session = ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        feeds = {value.name: inputs[value.name] for value in session.get_inputs()}
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_text())
    runs: list[dict[str, float]] = [defaultdict(float)]
    for event in events:
        if event["name"] == "model_run":
            runs.append(defaultdict(float))
        elif event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in ("If", "Loop", "Scan"):
            runs[-1][event["args"]["op_name"]] += event["dur"] / 1000
    fastest = min(runs[:_RUNS], key=lambda run: sum(run.values()))
    return dict(sorted(fastest.items(), key=lambda item: -item[1]))
