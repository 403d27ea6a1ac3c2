"""ONNX Runtime's own recipe for dynamic int8, so that the search never ends below what a user would get from it."""

import logging
from pathlib import Path

import onnx
import onnx_ir as ir
from onnxruntime.quantization import QuantizationMode, QuantType, quant_utils
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

from modelport.backends.onnx.graph.files import load_model, save_model, weight_bytes
from modelport.backends.onnx.graph.nodes import is_op
from modelport.backends.onnx.quantize.layers import find_layers
from modelport.build.core.job import Built, Job

_MOST_BYTES = 750_000_000  # It holds three copies of the weights. With more, a run would miss its memory target.


def run(job: Job) -> Built:
    """This is `quantize_dynamic` for matrix products and LSTMs, with fewer round trips through the disk."""
    assert job.parent is not None
    if reason := _why_not(load_model(job.parent)):
        return Built(declined=reason)
    seven_bits = job.saturates_int8
    logging.disable(logging.WARNING)
    try:
        quantized = _quantizer(job.parent, seven_bits).quantize_model()
    finally:
        logging.disable(logging.NOTSET)
    result = ir.serde.deserialize_model(quantized)
    result.graph.sort()
    save_model(result, job.target)
    return Built(f"ONNX Runtime's dynamic int8, with {7 if seven_bits else 8}-bit weights")


def _why_not(model: ir.Model) -> str | None:
    has_lstm = any(is_op(node, "LSTM") for node in model.graph.all_nodes())
    if model.opset_imports.get("", 0) < 11 or not (has_lstm or find_layers(model.graph)):
        return "no matrix product is large enough to gain from int8"
    if weight_bytes(model) > _MOST_BYTES:
        return f"ONNX Runtime's quantizer needs too much memory for weights over {_MOST_BYTES / 1e6:g} MB"
    return None


def _quantizer(path: Path, seven_bits: bool) -> ONNXQuantizer:
    proto = onnx.load(path)
    quant_utils.add_infer_metadata(proto)
    return ONNXQuantizer(
        proto,
        per_channel=True,
        reduce_range=seven_bits,
        mode=QuantizationMode.IntegerOps,
        static=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range=None,
        nodes_to_quantize=[],
        nodes_to_exclude=[],
        op_types_to_quantize=["MatMul", "LSTM"],
        extra_options={"MatMulConstBOnly": True},
    )
