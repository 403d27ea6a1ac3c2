"""A GEMM's epilogue: the activation and the clipping that end a layer."""

import math

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.kernels.functions.body import FunctionBody
from modelport.backends.onnx.kernels.operators import Activation


def activated(body: FunctionBody, x: ir.Value) -> ir.Value:
    kind = body.attribute("activation")
    slope, cubic = body.attribute("slope", "value_float"), body.attribute("cubic", "value_float")

    def gelu(write: FunctionBody) -> ir.Value:
        share = write("Add", write("Erf", write("Mul", x, np.float32(math.sqrt(0.5)))), np.float32(1))
        return write("Mul", write("Mul", x, share), np.float32(0.5))

    def swish(write: FunctionBody) -> ir.Value:
        square = write("Min", write("Mul", x, x), np.float32(1e30))
        return write("Mul", x, write("Sigmoid", write("Mul", x, write("Add", write("Mul", square, cubic), slope))))

    result = body.when(body("Equal", kind, np.int64(Activation.GELU)), gelu, x)
    return body.when(body("Equal", kind, np.int64(Activation.SWISH)), swish, result)


def clipped(body: FunctionBody, x: ir.Value) -> ir.Value:
    return body("Clip", x, body.attribute("low", "value_float"), body.attribute("high", "value_float"))
