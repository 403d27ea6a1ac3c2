"""Faster forms of one-dimensional convolutions, which ONNX Runtime runs through its slowest, general path."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    FLOAT,
    Writer,
    attribute,
    constant,
    is_op,
    only_consumer,
    operand,
    opset,
    optional,
    producer,
    rank,
    split_constant,
)
from modelport.runtime.core.tensors import Array

_SWAP = [0, 2, 1]
_MIN_BLOCK = 16  # Channels. Copying patches in smaller pieces costs more than the product gains.
_MAX_TAPS_FOR_COVARIANCE = 32
_UNARY = ("Relu", "LeakyRelu", "Elu", "Sigmoid", "Tanh", "Softplus", "HardSigmoid", "HardSwish", "Log", "Abs", "Gelu")


@dataclass(frozen=True)
class _Conv:
    source: ir.Value
    weight: Array
    bias: Array | None
    stride: int
    dilation: int
    pads: list[int]
    groups: int

    @property
    def matrix(self) -> Array:
        """[taps × input channels, output channels], to multiply patches with."""
        return self.weight.transpose(2, 1, 0).reshape(-1, len(self.weight))


def _read(node: ir.Node | None) -> _Conv | None:
    if node is None or not is_op(node, "Conv") or rank(node.inputs[1]) != 3 or opset(node) < 13:
        return None
    weight, bias = constant(node.inputs[1]), constant(optional(node, 2))
    if weight is None or weight.dtype != np.float32 or (bias is None and optional(node, 2) is not None):
        return None
    if attribute(node, "auto_pad", "NOTSET") != "NOTSET":
        return None
    stride, dilation = attribute(node, "strides", [1])[0], attribute(node, "dilations", [1])[0]
    pads, groups = attribute(node, "pads", [0, 0]), attribute(node, "group", 1)
    return _Conv(operand(node, 0), weight, bias, stride, dilation, pads, groups)


def lift_to_2d(node: ir.Node) -> ir.Value | None:
    """Only 2-D convolutions get the blocked kernels, which need no copy of the patches."""
    if (conv := _read(node)) is None:
        return None
    write = Writer(node)
    result = write(
        "Conv",
        write.along("Unsqueeze", conv.source, [2]),
        conv.weight[:, :, None],
        conv.bias,
        strides=[1, conv.stride],
        dilations=[1, conv.dilation],
        pads=[0, conv.pads[0], 0, conv.pads[1]],
        group=conv.groups,
    )
    return write.along("Squeeze", result, [2])


def lift_grouped_to_2d(node: ir.Node) -> ir.Value | None:
    return lift_to_2d(node) if attribute(node, "group", 1) > 1 else None


def conv_as_product(node: ir.Node) -> ir.Value | None:
    """With channels last, a patch is a run of whole rows; and a matrix product is what int8 speeds up."""
    conv = _read(node)
    if conv is None or conv.groups != 1 or conv.weight.shape[1] < _MIN_BLOCK:
        return None
    write = Writer(node)
    result = write("MatMul", _patches(write, conv), conv.matrix)
    return write("Transpose", result if conv.bias is None else write("Add", result, conv.bias), perm=_SWAP)


def normalized_conv_as_product(node: ir.Node) -> ir.Value | None:
    """Fold an instance normalization into the narrow convolution before it.

    Each channel's variance follows from the small covariance of the patches, so the large result is written
    once, already normalized, where it was written once and read four times.
    """
    if not is_op(node, "InstanceNormalization") or not only_consumer(operand(node, 0), node.op_type):
        return None
    conv, scale, shift = _read(operand(node, 0).producer()), constant(node.inputs[1]), constant(node.inputs[2])
    if conv is None or scale is None or shift is None or conv.groups != 1:
        return None
    if conv.weight[0].size > min(_MAX_TAPS_FOR_COVARIANCE, len(conv.weight) // 4):
        return None
    write, double = Writer(node), int(ir.DataType.DOUBLE)
    # A filter that rejects most of the signal has a variance that is a small difference of large terms.
    patches, matrix = write("Cast", _patches(write, conv), to=double), conv.matrix.astype(np.float64)
    centred = write("Sub", patches, write.along("ReduceMean", patches, [1], keepdims=1))
    scatter = write("MatMul", write("Transpose", centred, perm=_SWAP), centred)
    energy = write.along("ReduceSum", write("Mul", write("MatMul", scatter, matrix), matrix), [1], keepdims=1)
    variance = write("Div", energy, write("Cast", write.size(patches, 1), to=double))
    deviation = write("Sqrt", write("Add", variance, np.float64(attribute(node, "epsilon", 1e-5))))
    scaled = write("Cast", write("Div", matrix * scale, deviation), to=int(FLOAT))
    # The shift rides along as one more tap, whose input is 1.
    weights = write("Add", write("Pad", scaled, [0, 0, 0, 0, 1, 0]), np.pad(shift[None], ((len(matrix), 0), (0, 0))))
    rows = write("Pad", write("Cast", centred, to=int(FLOAT)), [0, 0, 0, 0, 0, 1], np.float32(1))
    return write("Transpose", write("MatMul", rows, weights), perm=_SWAP)


def sink_transpose(node: ir.Node) -> ir.Value | None:
    """Move a transposition past an element-wise operator, towards the next one, which cancels it."""
    if node.op_type in _UNARY and node.domain in ("", CONTRIB):
        source, term = operand(node, 0), None
    elif is_op(node, "Add", "Mul") and (split := split_constant(node)):
        source, term = split
    else:
        return None
    move = producer(source, "Transpose")
    if move is None or attribute(move, "perm") != _SWAP or len(source.uses()) > 1 or source.is_graph_output():
        return None
    if term is not None and term.ndim > 3:
        return None
    terms = [] if term is None else [term.reshape((1,) * (3 - term.ndim) + term.shape).transpose(_SWAP)]
    write = Writer(node)
    result = write(f"{node.domain}.{node.op_type}", move.inputs[0], *terms, **node.attributes)
    return write("Transpose", result, perm=_SWAP)


def _patches(write: Writer, conv: _Conv) -> ir.Value:
    """[batch, positions, taps × channels]."""
    _, channels, taps = conv.weight.shape
    rows = write("Transpose", conv.source, perm=_SWAP)
    if any(conv.pads):
        rows = write("Pad", rows, [0, conv.pads[0], 0, 0, conv.pads[1], 0])
    if taps == 1 and conv.stride == 1:
        return rows
    limit = write.along("Squeeze", write("Sub", write.size(rows, 1), [conv.dilation * (taps - 1)]), [0])
    starts = write.along("Unsqueeze", write("Range", np.int64(0), limit, np.int64(conv.stride)), [1])
    index = write("Add", starts, conv.dilation * np.arange(taps, dtype=np.int64))
    return write("Reshape", write("Gather", rows, index, axis=1), [0, 0, taps * channels])
