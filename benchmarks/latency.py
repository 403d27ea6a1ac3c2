"""Time a prediction for each ONNX file in a folder, and check predictions against plain ONNX Runtime sessions.

The check shares no timing code with modelport: each model gets a session of its own, as in a user's program.
"""

import argparse
import statistics
import time
from pathlib import Path

import numpy as np

import modelport


def median_ms(call, seconds):
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 5 or time.perf_counter() < deadline:
        started = time.perf_counter()
        call()
        times.append(1000 * (time.perf_counter() - started))
    return statistics.median(times)


def measure(path):
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    (port,) = session.get_inputs()
    value = np.random.randn(*port.shape).astype("f") if "float" in port.type else np.random.randint(5, 999, port.shape)
    return median_ms(lambda: session.run(None, {port.name: value}), 1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, metavar="DIR")
    parser.add_argument("profile", metavar="PROFILE")
    flags = parser.parse_args()
    predictor, costs, errors = modelport.LatencyPredictor(flags.profile), [], []
    for path in sorted(flags.folder.glob("*.onnx")):
        graph = predictor.load(path, precision="fp32")
        predictor.rescale()
        measured, found = measure(path), predictor.predict(graph)
        costs.append(median_ms(lambda graph=graph: predictor.predict(graph), 0))
        errors.append(abs(found.latency_ms / measured - 1))
        print(f"{path.stem:16} {measured:7.2f} ms, predicted {found.latency_ms:7.2f} in {costs[-1]:.1f} ms")
    print(f"A prediction takes {statistics.median(costs):.1f} ms, and at most {max(costs):.1f}; the target is 50.")
    print(f"With rescale, {np.mean(np.array(errors) <= 0.1):.0%} are within 10%; median error {np.median(errors):.1%}.")


if __name__ == "__main__":
    main()
