"""Calibrated int8 as TensorRT takes it: signed, with no zero point, on the inputs of convolutions and products."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    NodeInput,
    Writer,
    attribute,
    clean,
    constant,
    discard,
    is_constant,
    is_op,
    operand,
    rank,
    replace,
)
from modelport.backends.onnx.quantize.ranges import METHODS, Spread, observe_spreads
from modelport.backends.onnx.quantize.switchboard import Switchboard
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.backends.onnx.sessions import open_call
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Call, Quota, scratch
from modelport.build.quantize.mix import Choice, attempt, improve, int8_or_float, starting_point
from modelport.runtime.core.tensors import Array

_LARGEST = 127


def run(job: Job) -> Built:
    assert job.parent is not None
    if not job.calibration:
        return Built(declined="calibrated int8 needs samples")
    quota, model = Quota(job.calls), load_model(job.parent)
    if model.opset_imports.get("", 0) < 13:
        return Built(declined="a scale for each channel needs opset 13 or later")
    settle(model)
    with scratch(job) as folder:
        spreads = observe_spreads(model.clone(), job, folder, quota.share(0.3))
        tried = []
        for method in [each for each in METHODS if each == job.options.get("ranges")] or METHODS:
            mixer = _Mixer(job, model, spreads, method)
            if not (every_way := int8_or_float(len(mixer.names))):
                return Built(declined="the graph has no convolution or matrix product with constant weights")
            options, first = starting_point(every_way, [choices[0] for choices in every_way], job)
            tried_mix = attempt(mixer, first, job, folder, quota)
            tried.append((tried_mix, mixer, method))
            if tried_mix.forecast.passes or quota.left < 8 * tried_mix.calls:
                break
        tried_mix, mixer, method = max(tried, key=lambda each: (each[0].forecast.passes, each[0].forecast.snr_db))
        kept = improve(mixer, options, tried_mix, job, quota).keep(job.target)
        note = f"{kept.note}, symmetric {method} ranges"
        return Built(note, has_fixed_ranges=True, layers=kept.layers, choices={"ranges": method})


def find_layers(graph: ir.Graph, input_scales: Mapping[str, float]) -> list[ir.Node]:
    """Those with constant float weights, and an input whose scale is known."""
    return [
        node
        for node in graph
        if (is_op(node, "Conv") or (is_op(node, "MatMul", "Gemm") and rank(node.inputs[1]) == 2))
        and is_constant(node.inputs[1])
        and operand(node, 1).dtype == FLOAT
        and operand(node, 0).name in input_scales
    ]


def quantize_layers(layers: Sequence[ir.Node], input_scales: Mapping[str, float]) -> None:
    """The weights stay in float behind their pair, and TensorRT folds them when it builds."""
    shared: dict[ir.Value, ir.Value] = {}
    for node in layers:
        write, source = Writer(node), operand(node, 0)
        if source not in shared:
            shared[source] = _pair(write, source, np.array(input_scales[str(source.name)], np.float32))
        axis, scales = _weight_scales(node)
        node.replace_input_with(0, shared[source])
        node.replace_input_with(1, _pair(write, operand(node, 1), scales.ravel(), axis=axis))


def _pair(write: Writer, value: ir.Value, scales: Array, **attributes: int) -> ir.Value:
    scale, zero = write.constant(scales), write.constant(np.zeros(scales.shape, np.int8))
    quantized = write("QuantizeLinear", value, scale, zero, **attributes)
    return write("DequantizeLinear", quantized, scale, zero, **attributes)


def _weight_scales(node: ir.Node) -> tuple[int, Array]:
    """The axis of the output channels, and each one's scale, shaped to broadcast against the weights."""
    weight = constant(node.inputs[1])
    assert weight is not None
    axis = 0 if node.op_type == "Conv" or attribute(node, "transB") else 1
    reach = np.abs(weight).max(tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    scales = reach / np.float32(_LARGEST)
    return axis, np.where(scales >= np.finfo(np.float32).tiny, scales, np.float32(1))


class _Mixer:
    def __init__(self, job: Job, model: ir.Model, spreads: Mapping[str, Spread], method: str) -> None:
        self._job, self._model = job, model
        reaches = {name: max(map(abs, spread.limits(method))) for name, spread in spreads.items()}
        self.input_scales = {name: reach / _LARGEST for name, reach in reaches.items() if reach > 1e-30}
        self.names = [str(node.name) for node in find_layers(model.graph, self.input_scales)]

    def write(self, mix: Sequence[Choice[bool]], path: Path) -> None:
        model = self._model.clone()
        layers = zip(find_layers(model.graph, self.input_scales), mix, strict=True)
        quantize_layers([node for node, choice in layers if choice.how], self.input_scales)
        clean(model)
        save_model(model, path)

    def open(self, path: Path) -> Call:
        # Fused into this CPU's integer kernels, the pairs could saturate, which they do not on a GPU.
        return open_call(path, self._job.threads, graph_optimization_level=ort.GraphOptimizationLevel.ORT_DISABLE_ALL)

    def harm(self, mix: Sequence[Choice[bool]], cases: Sequence[Path], quota: Quota) -> Array:
        model = self._model.clone()
        board = Switchboard(model, len(mix))
        for number, node in reversed(list(enumerate(find_layers(model.graph, self.input_scales)))):
            branches = (functools.partial(self._simulate, node=node, rounded=rounded) for rounded in (True, False))
            replace(node.outputs[0], board.switch(number, node, *branches)[0])
            discard(node)
        return board.measure(self._job, cases, quota)

    def _simulate(self, write: Writer, node: ir.Node, rounded: bool) -> list[ir.Value]:
        inputs: list[NodeInput] = list(node.inputs)
        if rounded:
            input_scale, scales = np.float32(self.input_scales[str(operand(node, 0).name)]), _weight_scales(node)[1]
            levels = write("Round", write("Div", inputs[0], input_scale))
            clipped = write("Clip", levels, np.float32(-_LARGEST - 1), np.float32(_LARGEST))
            inputs[0] = write("Mul", clipped, input_scale)
            inputs[1] = np.round(np.asarray(constant(node.inputs[1])) / scales) * scales
        return [write(node.op_type, *inputs, **node.attributes)]
