"""Hold one contender, and answer requests on stdin: `serve.py PATH|SUBJECT_JSON THREADS OPENVINO_PRECISION`.

A peer's file is called through its bare runtime, without its wrapper's overhead; a bundle, through modelport.load.
"""

import json
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from common import feed, read_inputs

replies = os.fdopen(os.dup(1), "w")
os.dup2(2, 1)
sys.path.insert(0, str(Path(__file__).parents[1]))
from rounds import settle  # noqa: E402

target, threads, hint = sys.argv[1], int(sys.argv[2]), sys.argv[3]


def open_contender():
    """Its call, and the names of its inputs if they may not be the source's."""
    if target.endswith(".onnx"):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        session = onnxruntime.InferenceSession(target, options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        return lambda inputs: dict(zip(names, session.run(names, inputs), strict=True)), [
            i.name for i in session.get_inputs()
        ]
    if target.endswith(".xml"):
        import openvino

        settings = {"INFERENCE_PRECISION_HINT": hint, "PERFORMANCE_HINT": "LATENCY", "INFERENCE_NUM_THREADS": threads}
        model = openvino.Core().compile_model(target, "CPU", settings)
        request = model.create_infer_request()

        def infer(inputs):
            return {
                name: array for port, array in request.infer(inputs, share_inputs=True).items() for name in port.names
            }

        return infer, [port.any_name for port in model.inputs]
    if target.endswith(".ct2"):
        from ctranslate_calls import open_converted

        return open_converted(Path(target), threads), None
    if not target.startswith("{"):
        import modelport

        bundle = modelport.load(target)
        return lambda inputs: bundle(**inputs), None
    import subjects
    import torch

    torch.set_num_threads(threads)
    eager = subjects.load_eager(subjects.Subject(**json.loads(target)))
    return torch.inference_mode()(
        lambda inputs: dict(eager(**{k: torch.from_numpy(v) for k, v in inputs.items()}))
    ), None


def one_round(calls, seconds):
    durations, deadline = [], time.perf_counter() + seconds
    while not durations or time.perf_counter() < deadline:
        started = time.perf_counter()
        for inputs in calls:
            call(inputs)
        durations.append((time.perf_counter() - started) / len(calls))
    settle()
    return statistics.median(durations)


call, input_names = open_contender()
for line in sys.stdin:
    request = json.loads(line)
    calls = (feed(inputs, input_names or inputs) for inputs in map(read_inputs, request["cases"]))
    if "save" in request:
        np.savez(
            request["save"], **{f"{n}/{k}": np.asarray(v) for n, i in enumerate(calls) for k, v in call(i).items()}
        )
    print(
        json.dumps(None if "save" in request else one_round(list(calls), request["seconds"])), file=replies, flush=True
    )
