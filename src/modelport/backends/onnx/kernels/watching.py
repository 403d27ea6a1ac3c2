"""What each pending layer multiplies on the calibration samples."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, operand
from modelport.backends.onnx.kernels.chains import UNCHANGED, chain_attributes
from modelport.backends.onnx.kernels.functions.body import joined
from modelport.backends.onnx.kernels.functions.windows import as_image
from modelport.backends.onnx.kernels.fused import MORE, SOURCE, FusedLayer, pending_layers
from modelport.backends.onnx.kernels.operators import SlidingWindow
from modelport.backends.onnx.kernels.packing import PackedWeights, install
from modelport.backends.onnx.quantize.statistics import SAMPLE_BYTES, Activations, Watched, observe
from modelport.build.core.job import Job
from modelport.build.quantize.cases import Quota
from modelport.runtime.engines.onnx.kernels import DOMAIN

_TURNS = 16  # Of a loop, as a guess.


def observe_layers(
    model: ir.Model,
    packed_of: Callable[[int], PackedWeights],
    job: Job,
    folder: Path,
    quota: Quota,
    sample_bytes: int = SAMPLE_BYTES,
) -> list[Activations | None]:
    """None for a layer inside a loop or a branch, whose values cannot be brought out. Consumes `model`."""
    readers, pending = {}, pending_layers(model.graph)
    for number, (node, layer) in enumerate(pending):
        if node.graph is model.graph:
            model.graph.insert_after(node, after := ir.node("Identity", [node.outputs[0]]))
            readers[number] = Writer(after)("Identity", _input_of(Writer(after), node, layer)).producer()
        install(node, layer, packed_of(number))
    watched = {number: _watch(reader, pending[number][1]) for number, reader in readers.items() if reader}
    found = observe(model, list(watched.values()), job, folder, quota, sample_bytes) if watched else []
    return list(map(dict(zip(watched, found, strict=True)).get, range(len(pending))))


def assumed(layer: FusedLayer) -> Activations:
    """For a layer that could not be watched. It only ranks the layer's choices, whose harm is then measured."""
    sample = np.random.default_rng(0).standard_normal((64, layer.inputs), np.float32)
    return Activations(np.full((1, layer.inputs), -3.0), np.full((1, layer.inputs), 3.0), sample, _TURNS)


def _input_of(write: Writer, node: ir.Node, layer: FusedLayer) -> ir.Value:
    if layer.norm or layer.recurrence:
        return node.outputs[1 if layer.norm else 0]
    if layer.chains and layer.chains.before != UNCHANGED:
        attributes = chain_attributes("chain", layer.chains.before)
        return write(f"{DOMAIN}.Chain", node.inputs[SOURCE], *node.inputs[MORE:], **attributes)
    return operand(node, SOURCE)


def _watch(reader: ir.Node, layer: FusedLayer) -> Watched:
    source, window = operand(reader, 0), layer.window
    if window is None:
        return Watched(source, layer.inputs, reader)
    return Watched(
        source, layer.inputs, reader, lambda write, most: _some_patches(write, source, window, most), layer.taps
    )


def _some_patches(write: Writer, source: ir.Value, window: SlidingWindow, most: int) -> tuple[ir.Value, ir.Value]:
    """At most so many, spread over the positions, and the count of those. Making them all would take far longer."""
    image = write("Pad", as_image(write, source), [0, *window.pads[:2], 0, 0, *window.pads[2:], 0])
    reach = [0, *((taps - 1) * step for taps, step in zip(window.taps, window.dilations, strict=True))]
    strides = [1, *window.strides]
    sizes = write(
        "Sub", write("Shape", image, end=3), [far - stride + 1 for far, stride in zip(reach, strides, strict=True)]
    )
    counts = write("Div", sizes, strides)
    count = write("ReduceProd", counts)
    # By the golden ratio, since an even step might follow one edge of the image.
    spread = np.modf(0.3 + 0.6180339887 * np.arange(most))[0]
    numbers = write("Mul", write("Slice", spread, [0], count), write("Cast", count, to=int(ir.DataType.DOUBLE)))
    numbers = write("Unsqueeze", write("Cast", numbers, to=int(ir.DataType.INT64)), [1])
    columns, in_image = write("Gather", counts, [2]), write("ReduceProd", write("Gather", counts, [1, 2]))
    places = write("Mod", write("Div", numbers, joined(write, in_image, columns, [1])), write("Max", counts, [1]))
    taps = np.array([[0, y, x] for y, x in np.ndindex(*window.taps)]) * [0, *window.dilations]
    return write("GatherND", image, write("Add", write("Unsqueeze", write("Mul", places, strides), [1]), taps)), count
