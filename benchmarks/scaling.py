"""The search's time and peak memory on one model at two sizes, ten times apart. The larger is over 2 GB.

python benchmarks/scaling.py [--layers 3 30] [--precision fp32,int8]
"""

import argparse
import contextlib
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil

WIDTH = 1536


def get_model(layers: int):
    from torch import nn

    class Block(nn.Sequential):
        def forward(self, x):
            return x + super().forward(x)

    parts = lambda: (nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH))  # noqa: E731
    return nn.Sequential(*(Block(*parts()) for _ in range(layers))).eval()


def get_samples():
    import torch

    return [torch.randn(1, 12 + number % 3, WIDTH) for number in range(10)]


def tree_memory(process):
    """Proportional set size, so that a page that two processes map counts once."""
    total = 0
    with contextlib.suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def measure(layers, precision):
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        # A fixed list of candidates, under a budget that none of them reaches.
        command = [sys.executable, "-m", "modelport", "optimize", __file__, "--layers", str(layers), "--json"]
        command += ["--to", "onnx", "--precision", precision, "--budget", "1200", "-o", Path(folder) / "bundle"]
        started, peak = time.monotonic(), 0
        process = psutil.Popen(command, stdout=output, env=os.environ | {"MODELPORT_CACHE_DIR": folder})
        while process.poll() is None:
            peak = max(peak, tree_memory(process))
            time.sleep(0.5)
        if process.returncode:
            raise SystemExit(f"modelport exited with status {process.returncode}")
        output.seek(0)
        return json.load(output), time.monotonic() - started, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs=2, default=(3, 30))
    parser.add_argument("--precision", default="fp32,int8")
    arguments, runs = parser.parse_args(), []
    for layers in arguments.layers:
        report, seconds, peak = measure(layers, arguments.precision)
        weights = report["source"]["size_bytes"]
        runs.append((weights, seconds))
        print(f"{weights / 1e9:.2f} GB of weights: {seconds:.0f} s, peak {peak / 1e9:.2f} GB", end=" ")
        print(f"(target: under {(4 * weights + 1.5e9) / 1e9:.2f} GB); chose {report['chosen']}")
        print("  " + ", ".join(f"{each['name']} {each['status']}" for each in report["candidates"]), flush=True)
    print(f"{runs[1][0] / runs[0][0]:.1f}× the weights took {runs[1][1] / runs[0][1]:.1f}× the time")


if __name__ == "__main__":
    main()
