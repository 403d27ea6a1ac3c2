"""What modelport itself costs: `load()` beside the raw runtime's call, and `modelport --help`.

python benchmarks/overhead.py
"""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch

import modelport
from modelport.runtime.system.cpu import this_cpu


def raw_call(folder, format):
    if format == "onnx":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(str(folder / "onnx-fp32/forward.onnx"), options)
        return lambda **inputs: session.run(None, inputs)
    import openvino

    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(folder / "openvino-fp32/forward.xml", "CPU", settings).create_infer_request()
    return lambda **inputs: request.infer(inputs, share_inputs=True)


def microseconds(call, inputs, count=500):
    started = time.perf_counter()
    for _ in range(count):
        call(**inputs)
    return 1e6 * (time.perf_counter() - started) / count


def seconds_of(*command):
    started = time.perf_counter()
    subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - started


def main():
    print(this_cpu())
    inputs = {"input": np.ones((1, 16), np.float32)}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "bundle"
        modelport.export(torch.nn.Linear(16, 4).eval(), [inputs], folder, to=["onnx", "openvino"])
        for format in ("onnx", "openvino"):
            calls = raw_call(folder, format), modelport.load(folder, format, threads=1)
            rounds = [[microseconds(call, inputs) for call in calls] for _ in range(21)]
            raw, ours = map(statistics.median, zip(*rounds, strict=True))
            print(f"{format}: raw {raw:.1f} µs, load() {ours:.1f} µs, {ours - raw:+.1f} µs (target: under 20 µs or 5%)")
    command = Path(sys.executable).with_name("modelport")
    print(f"--help: {statistics.median(seconds_of(command, '--help') for _ in range(9)):.2f} s (target: under 0.5 s)")


if __name__ == "__main__":
    main()
