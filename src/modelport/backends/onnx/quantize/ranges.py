"""The range in which to quantize each activation, from its values on the calibration samples."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.nodes import FLOAT, Writer, clean
from modelport.backends.onnx.sessions import open_model
from modelport.build.core.job import Job
from modelport.build.quantize.cases import Quota, cases_within
from modelport.runtime.core.tensors import Array

METHODS = ("minmax", "percentile", "entropy")

_SAMPLE_VALUES = 12_000_000  # For all tensors together.
_MAX_VALUES = 200_000
_TAIL = 1e-4
_LEVELS = 256
_BINS_PER_LEVEL = 8


@dataclass(frozen=True)
class Spread:
    """The extremes of a tensor, and an even sample of its values."""

    low: float
    high: float
    sample: Array

    def limits(self, method: str) -> tuple[float, float]:
        low, high = self.low, self.high
        if method == "percentile":
            low, high = map(float, np.quantile(self.sample, [_TAIL, 1 - _TAIL]))
        elif method == "entropy":
            reach = _least_divergent_reach(np.abs(self.sample), max(high, -low))
            low, high = max(low, -reach), min(high, reach)
        if low == high:
            low, high = self.low, self.high
        return min(low, 0.0), max(high, 0.0)


def observe_spreads(model: ir.Model, job: Job, folder: Path, quota: Quota) -> dict[str, Spread]:
    """For each float activation that is finite. They are reduced as they are computed. Consumes `model`."""
    candidates = [*model.graph.inputs, *(value for node in model.graph for value in node.outputs)]
    values = [value for value in candidates if value.dtype == FLOAT and not value.is_initializer()]
    names = [str(value.name) for value in values]
    most = max(16, min(_MAX_VALUES, _SAMPLE_VALUES // max(1, len(values))) // len(job.calibration))
    model.graph.append(ir.node("Identity", [model.graph.outputs[0]]))
    following = dict(zip([None, *model.graph], model.graph, strict=False))
    outputs = []
    for value in values:
        write = Writer(following[value.producer()])
        flat = write("Reshape", value, [-1])
        count = write.size(flat, 0)
        # An odd step, so as not to keep meeting the same column of an image.
        step = write("Add", write("Mul", write("Div", count, [2 * most]), [2]), [1])
        outputs += [write("ReduceMin", flat), write("ReduceMax", flat), write("Slice", flat, [0], count, [0], step)]
    model.graph.outputs[:] = outputs
    clean(model)
    call = open_model(model, folder, job.threads, execution_order=ort.ExecutionOrder.PRIORITY_BASED)
    results = [[array.copy() for array in call(case.inputs)] for case in cases_within(job.calibration, quota)]
    del call
    spreads = {}
    for number, name in enumerate(names):
        low, high, sample = (np.concatenate([found[3 * number + part] for found in results]) for part in range(3))
        if sample.size and np.isfinite([low.min(), high.max()]).all():
            spreads[name] = Spread(float(low.min()), float(high.max()), sample)
    return spreads


def widen_spreads(
    spreads: dict[str, Spread], model: ir.Model, job: Job, folder: Path, quota: Quota
) -> dict[str, Spread]:
    """With the extremes that louder inputs reach. Consumes `model`."""
    if not job.louder:
        return spreads
    louder = observe_spreads(model, dataclasses.replace(job, calibration=job.louder), folder, quota)
    return spreads | {
        name: Spread(min(spread.low, louder[name].low), max(spread.high, louder[name].high), spread.sample)
        for name, spread in spreads.items()
        if name in louder
    }


def _least_divergent_reach(magnitudes: Array, top: float) -> float:
    """The clipping point at which the quantized histogram is closest to the real one, in Kullback–Leibler's sense."""
    # Zero is exact at any range, and after a ReLU its spike would outweigh all else.
    magnitudes = magnitudes[magnitudes > 0]
    if len(magnitudes) < _LEVELS * _BINS_PER_LEVEL:
        return top
    levels = _LEVELS // 2
    counts = np.histogram(magnitudes, _LEVELS * _BINS_PER_LEVEL, (0, top))[0].astype(float)
    divergences = {}
    for kept in range(2 * levels, len(counts) + 1, levels):
        clipped = counts[:kept].copy()
        clipped[-1] += counts[kept:].sum()
        used = (clipped > 0).reshape(levels, -1)
        merged = counts[:kept].reshape(levels, -1).sum(1, keepdims=True) / np.maximum(used.sum(1, keepdims=True), 1)
        real, quantized = clipped[used.ravel()], np.maximum((merged * used)[used], 1e-3)
        divergences[kept] = float(real @ np.log(real / real.sum() / (quantized / quantized.sum())))
    return top * min(divergences, key=divergences.__getitem__) / len(counts)
