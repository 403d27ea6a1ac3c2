"""Static int8 in QuantizeLinear and DequantizeLinear (QDQ) pairs, for convolutional networks."""

import functools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnxruntime import quantization
from onnxruntime.quantization import calibrate, quant_utils
from onnxruntime.quantization.qdq_quantizer import QDQQuantizer

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.graph.nodes import (
    Writer,
    clean,
    discard,
    is_constant,
    is_op,
    only_consumer,
    operand,
    producer,
    replace,
)
from modelport.backends.onnx.quantize.equalize import equalize_channels
from modelport.backends.onnx.quantize.int8_convolutions import (
    IntegerKernel,
    find_convolutions,
    install_kernel,
    observe_patches,
    round_kernel,
)
from modelport.backends.onnx.quantize.ranges import METHODS, Spread, observe_spreads, widen_spreads
from modelport.backends.onnx.quantize.switchboard import Switchboard
from modelport.backends.onnx.rewrites.tidy import settle
from modelport.backends.onnx.sessions import open_call
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Call, Quota, scratch
from modelport.build.quantize.mix import Choice, TriedMix, attempt, improve, int8_or_float, starting_point
from modelport.runtime.core.errors import InputError
from modelport.runtime.core.tensors import Array

# These lie between convolutions, and in float would cost a conversion each way.
CONNECTING = ("Add", "Relu", "Clip", "MaxPool", "AveragePool", "Concat", "Mul", "Sigmoid", "LeakyRelu")
_AMPLE_DB = 6.0


def run(job: Job, methods: Sequence[str] = METHODS) -> Built:
    """The `methods` of finding each activation's range are tried in turn, as far as is needed."""
    assert job.parent is not None
    if unknown := set(methods) - set(METHODS):
        raise InputError(f'The calibration "{min(unknown)}" is unknown. Use one of {", ".join(METHODS)}.')
    if not job.calibration:
        return Built(declined="calibrated int8 needs samples")
    quota, model = Quota(job.calls), load_model(job.parent)
    if model.opset_imports.get("", 0) < 13:
        return Built(declined="a scale for each channel needs opset 13 or later")
    settle(model)
    if not find_convolutions(model.graph):
        return Built(declined="the graph has no convolution")
    with scratch(job) as folder:
        kernels = _equalize_and_round(model, job, folder, quota.share(0.35))
        spreads = observe_spreads(model.clone(), job, folder, quota.share(0.25))
        every_way = int8_or_float(len(kernels))
        options, first = starting_point(every_way, [choices[0] for choices in every_way], job)
        if job.draft:
            _Mixer(job, model, kernels, spreads, methods[0]).write(first, job.target)
            return Built(note=f"a draft with {len(kernels)} layers in int8")

        def try_ranges(method: str, widened: bool) -> tuple[TriedMix[bool], _Mixer, str, bool]:
            known = widen_spreads(spreads, model.clone(), job, folder, quota.share(0.2)) if widened else spreads
            mixer = _Mixer(job, model, kernels, known, method)
            return attempt(mixer, first, job, folder, quota), mixer, method, widened

        methods = [method for method in methods if method == job.options.get("ranges")] or methods
        is_widened = job.lack_classes or bool(job.options.get("widened"))
        tried = [try_ranges(methods[0], is_widened)]
        if tried[0][0].forecast.is_clipped and not tried[0][0].forecast.passes and not is_widened:
            tried.append(try_ranges(methods[0], widened=True))
        elif not is_widened:  # The other methods clip rare values, which a missing class may need.
            for method in methods[1:]:
                if not _is_worth_other_ranges(tried[-1][0], job, quota):
                    break
                tried.append(try_ranges(method, widened=False))
        tried_mix, mixer, method, is_widened = max(tried, key=lambda entry: entry[0].forecast.spare_db)
        kept = improve(mixer, options, tried_mix, job, quota).keep(job.target)
        note, choices = (
            f"{kept.note}, {'widened ' * is_widened}{method} ranges",
            {"ranges": method, "widened": is_widened},
        )
        return Built(note, has_fixed_ranges=True, layers=kept.layers, choices=choices)


def _is_worth_other_ranges(tried: TriedMix[bool], job: Job, quota: Quota) -> bool:
    """They move the noise by a dB or two, which is lost in the luck of flipped labels."""
    is_noisy = not tried.forecast.passes and tried.forecast.snr_db <= job.gate.min_snr + _AMPLE_DB
    return is_noisy and not job.options.get("all_layers") and quota.left >= 8 * tried.calls


def _equalize_and_round(model: ir.Model, job: Job, folder: Path, quota: Quota) -> list[IntegerKernel]:
    convolutions, saturates = find_convolutions(model.graph), job.saturates_int8
    patches = dict(zip(convolutions, observe_patches(model.clone(), job, folder, quota.share(0.5)), strict=True))
    equalize_channels(patches)
    clean(model)

    def rounded(conv: ir.Node) -> IntegerKernel:
        return round_kernel(conv, patches.pop(conv), saturates, compensate=not job.draft)

    with ThreadPoolExecutor(job.threads) as pool:
        return list(pool.map(rounded, convolutions))


def _activated(conv: ir.Node) -> ir.Value:
    """The tensor whose range the convolution's output gets: a ReLU is absorbed into it."""
    activation = only_consumer(conv.outputs[0], "Relu", "Clip")
    return (activation or conv).outputs[0]


class _Mixer:
    def __init__(
        self, job: Job, model: ir.Model, kernels: list[IntegerKernel], spreads: dict[str, Spread], method: str
    ) -> None:
        self._job, self._model, self._kernels = job, model, kernels
        self.names = [str(conv.name) for conv in find_convolutions(model.graph)]
        self._limits = {name: spread.limits(method) for name, spread in spreads.items()}

    def open(self, path: Path) -> Call:
        return open_call(path, self._job.threads)

    def write(self, mix: Sequence[Choice[bool]], path: Path) -> None:
        model, names = self._model.clone(), []
        integer: set[ir.Value | None] = set()
        layers = zip(find_convolutions(model.graph), self._kernels, mix, strict=True)
        in_int8 = {conv.name: kernel for conv, kernel, choice in layers if choice.how}
        for node in list(model.graph):
            variables = [value for value in node.inputs if value is not None and not is_constant(value)]
            is_known = all(value.name in self._limits for value in (*variables, *node.outputs))
            if is_known and (node.name in in_int8 or (is_op(node, *CONNECTING) and integer.issuperset(variables))):
                integer.update((*variables, *node.outputs))
                names.append(node.name)
            elif is_op(node, "Conv"):
                _shield(node)
        clean(model)
        if names:
            model = self._quantized(model, names)
        for node in list(model.graph):
            if node.name in in_int8 and node.name in names:
                install_kernel(node, in_int8[node.name])
            elif (
                is_op(node, "QuantizeLinear")
                and (pool := producer(node.inputs[0], "MaxPool"))
                and pool.name not in names
            ):
                _shield(node)
        clean(model)
        save_model(model, path)

    def _quantized(self, model: ir.Model, names: list[str | None]) -> ir.Model:
        """With its activations quantized. The weights that ONNX Runtime rounds here are replaced afterwards."""
        proto = ir.to_proto(ir.external_data.load_to_model(model))
        quant_utils.add_infer_metadata(proto)
        limits = {name: tuple(np.array(limit, np.float32) for limit in pair) for name, pair in self._limits.items()}
        quantizer = QDQQuantizer(
            proto,
            per_channel=False,
            reduce_range=False,
            weight_qType=quantization.QuantType.QInt8,
            activation_qType=quantization.QuantType.QUInt8,
            tensors_range=calibrate.TensorsData(calibrate.CalibrationMethod.MinMax, limits),
            nodes_to_quantize=names,
            nodes_to_exclude=[],
            op_types_to_quantize=["Conv", *CONNECTING],
            extra_options={"QuantizeBias": False},
        )
        result = ir.serde.deserialize_model(quantizer.quantize_model())
        result.graph.sort()
        return result

    def harm(self, mix: Sequence[Choice[bool]], cases: Sequence[Path], quota: Quota) -> Array:
        model = self._model.clone()
        board = Switchboard(model, len(mix))
        for number, conv in reversed(list(enumerate(find_convolutions(model.graph)))):
            kernels = (self._kernels[number], None)
            branches = (functools.partial(self._simulate, conv=conv, kernel=kernel) for kernel in kernels)
            replace(conv.outputs[0], board.switch(number, conv, *branches)[0])
            discard(conv)
        return board.measure(self._job, cases, quota)

    def _simulate(self, write: Writer, conv: ir.Node, kernel: IntegerKernel | None) -> list[ir.Value]:
        """The convolution in float; given a `kernel`, with its input and output rounded as in int8."""
        if kernel is None:
            return [write("Conv", *conv.inputs, **conv.attributes)]
        source = self._round(write, operand(conv, 0), operand(conv, 0))
        result = write("Conv", source, kernel.values * kernel.scales, kernel.bias, **conv.attributes)
        return [self._round(write, result, _activated(conv))]

    def _round(self, write: Writer, value: ir.Value, like: ir.Value) -> ir.Value:
        low, high = self._limits.get(str(like.name), (0, 0))
        if low == high:
            return value
        scale = np.float32((high - low) / 255)
        # In plain arithmetic, which the runtime will not take for a request to quantize.
        clipped = write("Clip", value, np.float32(low), np.float32(high))
        return write("Mul", write("Round", write("Div", clipped, scale)), scale)


def _shield(node: ir.Node) -> None:
    """Keep ONNX Runtime from spreading int8 across the node's input.

    It would quantize a float convolution between two quantized tensors, and a float pooling before one, where its
    integer kernel is thirty times slower.
    """
    node.replace_input_with(0, Writer(node)("Sum", node.inputs[0]))
