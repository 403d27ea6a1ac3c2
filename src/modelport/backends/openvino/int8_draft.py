"""A graph that runs about as fast as NNCF's int8 will, made in a second. Its ranges are made up."""

from typing import Any

import numpy as np
import openvino
from openvino import opset13 as opset
from openvino._offline_transformations import compress_quantize_weights_transformation

from modelport.build.core.job import Built, Job

LAYERS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
_JOINS = ("Add", "Multiply")
_MOVING = ("MaxPool", "Concat", "Split", "VariadicSplit", "Pad", "Reshape", "Transpose", "Squeeze", "Unsqueeze")
_UNCHANGED = ("Result", "ShapeOf")
_NEAR = 4  # Operators between a convolution and a sum that keeps its result in int8.
# The lowest value, the highest, and the number of levels.
_UNSIGNED = 0.0, 16.0, 256
_SIGNED = -8.0, 8.0, 255


def build(job: Job, model: Any) -> Built:
    """As in NNCF's graphs, a tensor is quantized once for all its readers, and stays so between convolutions."""
    nodes = [node for node in model.get_ordered_ops() if node.outputs() and _is_float(node.output(0))]
    layers = [node for node in nodes if node.get_type_name() in LAYERS]
    inputs = [node.input_value(0) for node in layers]
    for node in layers:
        node.input(1).replace_source_output(_quantized(node.input_value(1), *_SIGNED))
    for node in nodes if any(node.get_type_name() != "MatMul" for node in layers) else ():
        operands = node.input_values()
        if node.get_type_name() in _JOINS and all(_follows_convolution(each) for each in operands):
            inputs += operands
    for tensor in {origin for each in inputs for origin in _origins(each)}:
        readers = [port for port in tensor.get_target_inputs() if port.get_node().get_type_name() not in _UNCHANGED]
        quantized = _quantized(tensor, *_UNSIGNED)
        for port in readers:
            port.replace_source_output(quantized)
    model.validate_nodes_and_infer_types()
    compress_quantize_weights_transformation(model)
    openvino.save_model(model, job.target, compress_to_fp16=False)
    return Built(note=f"a draft with {len(layers)} layers in int8")


def _is_float(tensor: Any) -> bool:
    return bool(tensor.get_element_type() == openvino.Type.f32)


def _follows_convolution(tensor: Any, depth: int = _NEAR) -> bool:
    node = tensor.get_node()
    if node.get_type_name() in LAYERS:
        return bool(node.get_type_name() != "MatMul")
    return depth > 0 and any(_follows_convolution(each, depth - 1) for each in node.input_values() if _is_float(each))


def _origins(tensor: Any) -> list[Any]:
    """The tensors to quantize in its place, before the operators that only move values."""
    node = tensor.get_node()
    if node.get_type_name() not in _MOVING:
        return [tensor]
    sources = node.input_values() if node.get_type_name() == "Concat" else [node.input_value(0)]
    return [origin for each in sources for origin in _origins(each)]


def _quantized(tensor: Any, lowest: float, highest: float, levels: int) -> Any:
    low, high = np.array(lowest, np.float32), np.array(highest, np.float32)
    return opset.fake_quantize(tensor, low, high, low, high, levels).output(0)
