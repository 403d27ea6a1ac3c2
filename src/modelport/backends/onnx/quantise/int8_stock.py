"""ONNX Runtime's own recipe for dynamic int8, so that the search never ends below what a user would get from it."""

from __future__ import annotations

import logging

import onnx_ir as ir
from onnxruntime.quantization import QuantizationMode, QuantType, quant_utils
from onnxruntime.quantization.onnx_quantizer import ONNXQuantizer

from modelport.backends.onnx.graph.files import load_model, save_model
from modelport.backends.onnx.quantise.layers import find_layers
from modelport.core.cpu import this_cpu
from modelport.core.job import Built, Job


def run(job: Job) -> Built:
    """This is `quantize_dynamic` for matrix products, without its round trips through the disk."""
    assert job.parent is not None
    model, seven_bits = load_model(job.parent), this_cpu().saturates_int8
    if model.opset_imports.get("", 0) < 11 or not find_layers(model.graph):
        return Built(declined="no matrix product is large enough to gain from int8")
    proto = ir.to_proto(ir.external_data.load_to_model(model))
    quant_utils.add_infer_metadata(proto)
    logging.disable(logging.WARNING)
    try:
        quantised = ONNXQuantizer(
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
            op_types_to_quantize=["MatMul"],
            extra_options={"MatMulConstBOnly": True},
        ).quantize_model()
    finally:
        logging.disable(logging.NOTSET)
    result = ir.serde.deserialize_model(quantised)
    result.graph.sort()
    save_model(result, job.target)
    return Built(f"ONNX Runtime's dynamic int8, with {7 if seven_bits else 8}-bit weights")
