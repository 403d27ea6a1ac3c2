"""An OpenVINO artifact's memory over many input shapes, and its speed on a few recurring ones, beside raw OpenVINO's.

python benchmarks/shapes.py
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from torch import nn

import modelport
from modelport.runtime.rpc.memory import give_back_memory
from modelport.runtime.system.cpu import this_cpu

CHANNELS = 32
RECURRING = range(5, 61)
BATCHES = range(1, 5)


def audio_model():
    layers = nn.Conv1d(CHANNELS, 32, 3, padding=1), nn.ReLU(), nn.Conv1d(32, 48, 3, padding=1), nn.ReLU()
    return nn.Sequential(*layers, nn.Conv1d(48, 16, 3, padding=1))


class TextModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.project, self.norm = nn.Linear(CHANNELS, 3 * CHANNELS), nn.LayerNorm(CHANNELS)
        self.feed = nn.Sequential(nn.Linear(CHANNELS, 4 * CHANNELS), nn.GELU(), nn.Linear(4 * CHANNELS, CHANNELS))

    def forward(self, input):
        tokens = input.transpose(1, 2)
        query, key, value = self.project(tokens).chunk(3, -1)
        tokens = self.norm(tokens + (query @ key.transpose(1, 2)).softmax(-1) @ value)
        return tokens + self.feed(tokens)


def inputs_of(batch, length):
    return {"input": np.ones((batch, CHANNELS, length), np.float32)}


def opened(model, folder):
    """`load()` and a raw request, for the same artifact."""
    import openvino

    samples = [{"input": torch.randn(shape)} for shape in ((1, CHANNELS, 9), (2, CHANNELS, 40))]
    modelport.export(model.eval(), samples, folder, to="openvino", budget=1)
    settings = {"INFERENCE_NUM_THREADS": 1, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.compile_model(folder / "openvino-fp32/forward.xml", "CPU", settings).create_infer_request()
    return modelport.load(folder, threads=1), lambda **inputs: request.infer(inputs, share_inputs=True)


def microseconds(call):
    started = time.perf_counter()
    for length in RECURRING:
        call(**inputs_of(1, length))
    return 1e6 * (time.perf_counter() - started) / len(RECURRING)


def growth(call, count):
    """Megabytes gained after each quarter of the shapes."""
    shapes = [(batch, 100 + step) for step in range(count) for batch in BATCHES][:count]
    give_back_memory()
    process, gained = psutil.Process(), []
    start = process.memory_info().rss
    for quarter in np.array_split(shapes, 4):
        for batch, length in quarter:
            call(**inputs_of(batch, length))
        gained.append(f"{(process.memory_info().rss - start) / 1e6:.0f}")
    return f"{', '.join(gained)} MB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", type=int, default=8000)
    count = parser.parse_args().shapes
    print(this_cpu())
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in (("text", TextModel()), ("audio", audio_model())):
            calls = opened(model, Path(scratch) / name)
            rounds = [[microseconds(call) for call in calls] for _ in range(21)]
            ours, raw = map(statistics.median, zip(*rounds, strict=True))
            print(f"{name}, {len(RECURRING)} lengths: raw {raw:.0f} µs, load() {ours:.0f} µs (target: within 20 µs)")
        ours, raw = (growth(call, count) for call in calls)
        print(f"audio, after each quarter of {count} shapes: raw {raw}; load() {ours} (target: under 250 MB)")


if __name__ == "__main__":
    main()
