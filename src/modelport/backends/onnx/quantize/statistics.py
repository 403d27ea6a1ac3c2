"""What each layer's input looks like on the calibration samples, reduced inside the graph as it is computed."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.nodes import Writer, clean
from modelport.backends.onnx.sessions import open_model
from modelport.build.core.job import Job
from modelport.build.quantize.cases import Quota, cases_within
from modelport.runtime.core.tensors import Array

SAMPLE_BYTES = 200 << 20
_MAX_ROWS = 4096
_QUIETEST = 0.05


@dataclass(frozen=True)
class Activations:
    """`low` and `high` are each channel's extremes in each call; `sample` is some of the rows, evenly spaced."""

    low: Array
    high: Array
    sample: Array
    rows_per_call: float

    @functools.cached_property
    def importance(self) -> Array:
        """A weight for each row, summing to 1. What follows a layer normalizes it, so noise hurts quiet rows most."""
        energy = np.einsum("ij,ij->i", self.sample, self.sample, dtype=np.float64)
        inverse = 1 / (energy + _QUIETEST * np.median(energy) + 1e-30)
        return np.asarray(inverse / inverse.sum(), np.float32)

    def centred(self, smooth: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The mean of the smoothed rows, and their weighted differences from it."""
        sample = smooth(self.sample)
        mean = self.importance @ sample
        return mean, (sample - mean) * np.sqrt(self.importance)[:, None]


@dataclass(frozen=True)
class Watched:
    """A value whose rows have this many `inputs`, and a node that comes after it.

    For a window of so many `taps`, `patches` gives at most so many of its rows, and the count of them all.
    """

    source: ir.Value
    inputs: int
    anchor: ir.Node
    patches: Callable[[Writer, int], tuple[ir.Value, ir.Value]] | None = None
    taps: int = 1


def observe(
    model: ir.Model, layers: Sequence[Watched], job: Job, folder: Path, quota: Quota, sample_bytes: int = SAMPLE_BYTES
) -> list[Activations | None]:
    """One for each layer, or None where its input was empty or not finite. Consumes `model`."""
    rows = min(_MAX_ROWS, sample_bytes // (4 * sum(layer.inputs for layer in layers)))
    most = max(1, rows // len(job.calibration))
    outputs = []
    for layer in layers:
        write = Writer(layer.anchor)
        flat = write("Reshape", layer.source, [-1, layer.inputs // layer.taps])
        if layer.patches:
            some, count = layer.patches(write, most)
            some = write("Reshape", some, [-1, layer.inputs])
        else:
            count = write.size(flat, 0)
            some = write("Slice", flat, [0], count, [0], write("Div", write("Add", count, [most]), [most]))
        extremes = (write.along(op_type, flat, [0], keepdims=1) for op_type in ("ReduceMin", "ReduceMax"))
        outputs += [*(write("Tile", each, [1, layer.taps]) for each in extremes), some, count]
    model.graph.outputs[:] = outputs
    clean(model)
    # In the graph's own order, each activation is reduced and freed before the next is made.
    call = open_model(model, folder, job.threads, execution_order=ort.ExecutionOrder.PRIORITY_BASED)
    seen: list[list[list[Array]]] = [[] for _ in layers]
    for case in cases_within(job.calibration, quota):
        results = call(case.inputs)
        for number, calls in enumerate(seen):
            found = results[4 * number : 4 * number + 4]
            if found[3].item() and all(np.isfinite(array).all() for array in found):
                # Copies, since a result keeps the session's whole arena alive.
                calls.append([array.copy() for array in found])
    del call
    return [_pooled(seen.pop(0)) for _ in layers]


def _pooled(calls: list[list[Array]]) -> Activations | None:
    if not calls:
        return None
    low, high, sample, counts = (np.concatenate(parts) for parts in zip(*calls, strict=True))
    return Activations(low, high, sample, float(counts.mean()))
