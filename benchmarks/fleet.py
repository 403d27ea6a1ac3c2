"""Scaling: a job costs no more in a batch of 100 than of 10, and 10x the samples take under 1.5x the memory."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn


def run(folder, *arguments):
    """Seconds, and the peak of the whole process tree's memory, from a cold cache."""
    command, peak, started = [sys.executable, "-m", "modelport", *map(str, arguments)], 0, time.perf_counter()
    variables = os.environ | {"MODELPORT_CACHE_DIR": tempfile.mkdtemp(dir=folder)}
    with subprocess.Popen(
        command, cwd=folder, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                root = psutil.Process(process.pid)
                peak = max(peak, sum(each.memory_info().rss for each in (root, *root.children(recursive=True))))
            time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{' '.join(command)} exited with {process.returncode}")
    return time.perf_counter() - started, peak


def export(model, shape, path):
    axes = {"x": {0: "batch"}}
    torch.onnx.export(model.eval(), (torch.randn(shape),), path, input_names=["x"], dynamic_axes=axes, dynamo=False)


def jobs(folder, flags):
    costs = {}
    for count in (10, 100):
        for number in range(count):
            export(nn.Linear(16, 16), (1, 16), folder / f"{count}-{number}.onnx")
        listed = [
            {"source": f"{count}-{n}.onnx", "output": f"out/{count}-{n}", "to": "onnx", "budget": 1}
            for n in range(count)
        ]
        (folder / "jobs.yaml").write_text(json.dumps({"jobs": listed}))
        costs[count] = run(folder, "batch", "jobs.yaml", *flags)[0] / count
        print(f"{count} jobs: {costs[count]:.2f} s each; a rerun, {run(folder, 'batch', 'jobs.yaml')[0]:.1f} s in all")
    print(f"ratio {costs[100] / costs[10]:.2f}; the target is 1 or less")


def samples(folder):
    layers = [layer for inputs in (3, 32, 32) for layer in (nn.Conv2d(inputs, 32, 3, 2), nn.ReLU())]
    export(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), (1, 3, 224, 224), folder / "net.onnx")
    peaks, random = {}, np.random.default_rng(0)
    for count in (150, 1500):
        (folder / str(count)).mkdir()
        for number in range(count):
            np.save(folder / f"{count}/{number}.npy", random.random((1, 3, 224, 224), np.float32))
        peaks[count] = run(folder, "optimize", "net.onnx", "--samples", count, "-o", f"net-{count}", "--budget", 60)[1]
        print(f"{count} samples: {peaks[count] / 1e6:.0f} MB")
    print(f"ratio {peaks[1500] / peaks[150]:.2f}; the target is 1.5 or less")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ray", metavar="ADDRESS", help="run the batches there, and leave the samples out")
    address = parser.parse_args().ray
    with tempfile.TemporaryDirectory() as scratch:
        jobs(Path(scratch), ("--ray", address) if address else ())
        if not address:
            samples(Path(scratch))
