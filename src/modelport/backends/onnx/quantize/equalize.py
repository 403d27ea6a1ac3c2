"""Cross-layer equalization between two convolutions, since in calibrated int8 all channels share one scale."""

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import Writer, attribute, constant, is_op, operand, optional
from modelport.runtime.core.tensors import Array

# A positive factor for each channel passes through these unchanged.
_SCALE_FREE = ("Relu", "LeakyRelu", "MaxPool", "AveragePool")
_STRENGTH = 0.5  # What the activations gain the next weights lose; this splits it evenly.
_MAX_GAIN = 8.0


def equalize_channels(patches: dict[ir.Node, Array]) -> int:
    """Rescale weights, exactly, and `patches`, which samples each convolution's input. Returns how many tensors."""
    count = 0
    for conv in patches:
        readers = _convolutions_reading(conv.outputs[0])
        if not readers or not all(reader in patches for reader in readers):
            continue
        sample = np.abs(np.moveaxis(patches[readers[0]], 1, 0))
        sample = sample.reshape(len(sample), -1)
        reach = sample.max(1)
        if not (top := np.quantile(reach, 0.9)) > 0:
            continue
        # A channel that seldom fires has probably not shown its range yet, and would be clipped.
        limit = 1 + (_MAX_GAIN - 1) * np.minimum(2 * (sample > 0).mean(1), 1) ** 2
        gain = np.minimum((top / np.maximum(reach, 1e-6 * top)) ** _STRENGTH, limit).astype(np.float32)
        _scale(conv, 1, gain, axis=0)
        if optional(conv, 2) is not None:
            _scale(conv, 2, gain, axis=0)
        for reader in readers:
            _scale(reader, 1, 1 / gain, axis=1 if attribute(reader, "group", 1) == 1 else 0)
            patches[reader] *= gain.reshape(-1, *[1] * (patches[reader].ndim - 2))
        count += 1
    return count


def _convolutions_reading(value: ir.Value) -> list[ir.Node] | None:
    """None if anything else depends on the value's scale."""
    if value.is_graph_output():
        return None
    found: list[ir.Node] = []
    for reader, index in value.uses():
        if is_op(reader, "Conv") and index == 0 and _is_dense_or_depthwise(reader):
            found.append(reader)
        elif is_op(reader, *_SCALE_FREE) and (further := _convolutions_reading(reader.outputs[0])):
            found += further
        else:
            return None
    return found


def _is_dense_or_depthwise(conv: ir.Node) -> bool:
    groups, shape = attribute(conv, "group", 1), operand(conv, 1).shape
    return groups == 1 or (shape is not None and (shape[0], shape[1]) == (groups, 1))


def _scale(conv: ir.Node, index: int, gain: Array, axis: int) -> None:
    array = np.asarray(constant(conv.inputs[index]))
    conv.replace_input_with(index, Writer(conv).constant(array * gain.reshape(-1, *[1] * (array.ndim - axis - 1))))
