"""Int8 for OpenVINO, through NNCF."""

import dataclasses
import functools
import logging
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import openvino
from openvino import opset13 as opset
from openvino._offline_transformations import compress_quantize_weights_transformation

from modelport.backends.openvino.int8_draft import LAYERS
from modelport.build.core.job import Built, Job
from modelport.build.quantize.cases import Call, Quota, scratch
from modelport.build.quantize.mix import Choice, attempt, improve, int8_or_float, starting_point
from modelport.build.quantize.sensitivity import measure_harm
from modelport.runtime.core.progress import tell
from modelport.runtime.core.tensors import Array, read_case
from modelport.runtime.engines.openvino.runner import compile_model, feeds
from modelport.runtime.engines.runner import Settings

_LAYOUT = ("Reshape", "Transpose", "Squeeze", "Unsqueeze", "Convert")
# Collecting statistics takes several slow passes over the samples; this many plain calls are about as long.
_CALLS_PER_SAMPLE = 12


def build(job: Job, model: Any) -> Built:
    """`options["weights_only"]` compresses the weights alone. `options["compute"]` is what float layers will run in."""
    nncf.set_log_level(logging.ERROR)
    quota = Quota(job.calls)
    if job.options.get("weights_only"):
        compressed = nncf.compress_weights(model, mode=nncf.CompressWeightsMode.INT8_ASYM)
        openvino.save_model(compressed, job.target, compress_to_fp16=False)
        return Built(note="weights in int8")
    if not job.calibration:
        return Built(declined="calibrated int8 needs samples")
    mixer = _Mixer(job, model, _quantize(model.clone(), job, quota))
    if not mixer.names:
        return Built(declined="NNCF found nothing to quantize")
    every_way = int8_or_float(len(mixer.names))
    options, mix = starting_point(every_way, [choices[0] for choices in every_way], job)
    with scratch(job) as folder:
        kept = improve(mixer, options, attempt(mixer, mix, job, folder, quota), job, quota).keep(job.target)
    return dataclasses.replace(kept, has_fixed_ranges=True)


def _quantize(model: Any, job: Job, quota: Quota) -> Any:
    tell("calibrating")
    paths = job.calibration[: max(1, int(0.4 * quota.left / _CALLS_PER_SAMPLE))]
    quota.spend(_CALLS_PER_SAMPLE * len(paths))
    types = [node.get_type_name() for node in model.get_ops()]
    has_attention = "ScaledDotProductAttention" in types or any(map(_weighs_values, model.get_ops()))
    # After a ReLU most inputs are small, so a convolution saturates only on the image itself, and seven-bit weights
    # everywhere would cost it 4 dB. A transformer's inputs are large throughout.
    overflow_fix = nncf.OverflowFix.ENABLE if has_attention else nncf.OverflowFix.FIRST_LAYER
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=overflow_fix if job.saturates_int8 else nncf.OverflowFix.DISABLE,
        # The float weights stay until the end, so that a layer can go back to them.
        backend_params={"compress_weights": False},
    )
    quantize = functools.partial(
        nncf.quantize,
        model,
        nncf.Dataset(paths, lambda path: feeds(model, read_case(path).inputs)),
        preset=nncf.QuantizationPreset("mixed" if has_attention else "performance"),
        subset_size=len(paths),
        model_type=nncf.ModelType.TRANSFORMER if has_attention else None,
    )
    try:
        return quantize(advanced_parameters=advanced)
    except ValueError:  # Its bias correction can take a dynamic axis for the channels.
        return quantize(advanced_parameters=dataclasses.replace(advanced, disable_bias_correction=True))


def _weighs_values(node: Any) -> bool:
    """A softmax whose result goes into a product, at once or through a guard."""
    if node.get_type_name() != "Softmax":
        return False
    readers = _readers(node)
    return any(later.get_type_name() == "MatMul" for reader in readers for later in (reader, *_readers(reader)))


def _readers(node: Any) -> list[Any]:
    return [port.get_node() for port in node.output(0).get_target_inputs()]


def _compile(model: Any, threads: int, compute: str = "f32") -> Call:
    compiled = compile_model(model, Settings(threads, options={"compute": compute}))
    request = compiled.create_infer_request()
    return lambda inputs: list(request.infer(feeds(compiled, inputs)).to_tuple())


def _quantizer_of(port: Any) -> Any:
    """The FakeQuantize that feeds this input, at once or through changes of layout."""
    node = port.get_source_output().get_node()
    if node.get_type_name() in _LAYOUT:
        return _quantizer_of(node.input(0))
    return port if node.get_type_name() == "FakeQuantize" else None


def _bias_port(node: Any) -> Any:
    for reader in _readers(node) if node.get_type_name() in LAYERS else ():
        for port in reader.inputs() if reader.get_type_name() == "Add" else ():
            if port.get_source_output().get_node().get_type_name() == "Constant":
                return port
    return None


class _Mixer:
    """Takes a layer back to float by leading its inputs around their quantizers, which needs no new calibration."""

    def __init__(self, job: Job, original: Any, quantized: Any) -> None:
        self._job, self._original, self._model = job, original, quantized
        self._biases = {node.get_friendly_name(): _bias_port(node) for node in original.get_ops()}
        layers = [node for node in quantized.get_ordered_ops() if node.get_type_name() in LAYERS]
        self.names = [node.get_friendly_name() for node in layers if any(map(_quantizer_of, node.inputs()))]

    def write(self, mix: Sequence[Choice[bool]], path: Path) -> None:
        model = self._with_only([number for number, choice in enumerate(mix) if choice.how])
        compress_quantize_weights_transformation(model)
        openvino.save_model(model, path, compress_to_fp16=False)

    def open(self, path: Path) -> Call:
        return _compile(openvino.Core().read_model(path), self._job.threads, self._job.options.get("compute", "f32"))

    def harm(self, mix: Sequence[Choice[bool]], cases: Sequence[Path], quota: Quota) -> Array:
        def compile_with_only(chosen: Sequence[int]) -> Call:
            return _compile(self._with_only(chosen), self._job.threads)

        return np.asarray(measure_harm(compile_with_only, len(mix), self._job, cases, quota, self._job.calls_per_build))

    def _with_only(self, chosen: Sequence[int]) -> Any:
        model = self._model.clone()
        in_float = set(self.names) - {self.names[number] for number in chosen}
        for node in model.get_ordered_ops():
            if node.get_friendly_name() in in_float:
                for port in filter(None, map(_quantizer_of, node.inputs())):
                    quantizer = port.get_source_output().get_node()
                    port.replace_source_output(quantizer.input_value(0))
                # NNCF moved the bias to cancel an error that is now gone.
                if (bias := _bias_port(node)) and (before := self._biases.get(node.get_friendly_name())):
                    bias.replace_source_output(opset.constant(before.get_source_output().get_node().data).output(0))
        # A quantizer that now serves only a sum, or float layers behind a pooling, would add noise and save nothing.
        for node in model.get_ordered_ops() if in_float else ():
            if node.get_type_name() == "FakeQuantize" and not _serves_int8(node, in_float):
                for port in node.output(0).get_target_inputs():
                    port.replace_source_output(node.input_value(0))
        model.validate_nodes_and_infer_types()
        return model


def _serves_int8(node: Any, in_float: Container[str], depth: int = 3) -> bool:
    passing = (*_LAYOUT, "MaxPool", "Concat", "Pad", "Split", "VariadicSplit")
    return any(
        (reader.get_type_name() in LAYERS and reader.get_friendly_name() not in in_float)
        or (depth and reader.get_type_name() in passing and _serves_int8(reader, in_float, depth - 1))
        for reader in _readers(node)
    )
