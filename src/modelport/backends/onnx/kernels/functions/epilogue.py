"""A GEMM's epilogue: the activation and the clipping that end a layer."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import NodeInput, Writer
from modelport.backends.onnx.kernels.functions.body import FunctionBody
from modelport.backends.onnx.kernels.operators import Activation


def write_gelu(write: Writer, x: ir.Value) -> ir.Value:
    share = write("Add", write("Erf", write("Mul", x, np.float32(math.sqrt(0.5)))), np.float32(1))
    return write("Mul", write("Mul", x, share), np.float32(0.5))


def write_swish(write: Writer, x: ir.Value, slope: NodeInput, cubic: NodeInput) -> ir.Value:
    square = write("Min", write("Mul", x, x), np.float32(1e30))
    return write("Mul", x, write("Sigmoid", write("Mul", x, write("Add", write("Mul", square, cubic), slope))))


def activated(body: FunctionBody, x: ir.Value) -> ir.Value:
    kind = body.attribute("activation")
    slope, cubic = body.attribute("slope", "value_float"), body.attribute("cubic", "value_float")
    result = body.when(body("Equal", kind, np.int64(Activation.GELU)), lambda write: write_gelu(write, x), x)
    is_swish = body("Equal", kind, np.int64(Activation.SWISH))
    return body.when(is_swish, lambda write: write_swish(write, x, slope, cubic), result)


def clipped(body: FunctionBody, x: ir.Value) -> ir.Value:
    return body("Clip", x, body.attribute("low", "value_float"), body.attribute("high", "value_float"))
