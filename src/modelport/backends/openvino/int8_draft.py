"""A graph that runs about as fast as NNCF's int8 will, made in a second. Its ranges are made up."""

from typing import Any

import numpy as np
import openvino
from openvino import opset13 as opset
from openvino._offline_transformations import compress_quantize_weights_transformation

from modelport.build.core.job import Built, Job

LAYERS = ("Convolution", "GroupConvolution", "ConvolutionBackpropData", "MatMul")
# The lowest value, the highest, and the number of levels.
_UNSIGNED = 0.0, 16.0, 256
_SIGNED = -8.0, 8.0, 255


def build(job: Job, model: Any) -> Built:
    layers = [node for node in model.get_ordered_ops() if node.get_type_name() in LAYERS]
    in_float = [node for node in layers if node.get_output_element_type(0) == openvino.Type.f32]
    for node in in_float:
        _quantize_input(node.input(0), *_UNSIGNED)
        _quantize_input(node.input(1), *_SIGNED)
    model.validate_nodes_and_infer_types()
    compress_quantize_weights_transformation(model)
    openvino.save_model(model, job.target, compress_to_fp16=False)
    return Built(note=f"a draft with {len(in_float)} layers in int8")


def _quantize_input(port: Any, lowest: float, highest: float, levels: int) -> None:
    low, high = np.array(lowest, np.float32), np.array(highest, np.float32)
    port.replace_source_output(opset.fake_quantize(port.get_source_output(), low, high, low, high, levels).output(0))
