"""A graph with the kernels that its int8 artifact would have. It needs no samples, and its answers mean nothing."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from modelport.backends.onnx.quantize.int8_static import CONNECTING

_CONTRIB = "com.microsoft"
_LEAST_WEIGHTS = 1024  # A smaller product gains nothing, and stays in float.


class _Rewriter:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.graph = model.graph
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer}
        for node in self.graph.node:  # Exporters share equal weights through Identity.
            if node.op_type == "Identity" and node.input[0] in self.weights:
                self.weights[node.output[0]] = self.weights[node.input[0]]
            elif node.op_type == "Constant" and node.attribute[0].name == "value":
                self.weights[node.output[0]] = node.attribute[0].t
        self.nodes: list[onnx.NodeProto] = []
        self._count = 0
        self.scale, self.zero = self.constant(np.float32(0.05)), self.constant(np.uint8(0))
        if all(each.domain != _CONTRIB for each in model.opset_import):
            model.opset_import.append(helper.make_opsetid(_CONTRIB, 1))

    def name(self) -> str:
        self._count += 1
        return f"int8.{self._count}"

    def constant(self, value: np.generic | np.ndarray) -> str:
        self.graph.initializer.append(numpy_helper.from_array(np.asarray(value), self.name()))
        return str(self.graph.initializer[-1].name)

    def write(self, op: str, *inputs: str, output: str = "", name: str = "", **attributes: Any) -> str:
        domain, _, op = op.rpartition(".")
        node = helper.make_node(op, inputs, [output or self.name()], name or self.name(), None, domain, **attributes)
        self.nodes.append(node)
        return str(node.output[0])

    def is_float_weight(self, name: str) -> bool:
        return name in self.weights and self.weights[name].data_type == onnx.TensorProto.FLOAT

    def integers(self, name: str, shape: list[int] | None = None) -> str:
        """The first quarter of the weight's bytes serves as its integers."""
        source = self.weights[name]
        count = math.prod(source.dims)
        tensor = self.graph.initializer.add(
            name=self.name(), data_type=onnx.TensorProto.INT8, dims=shape or source.dims
        )
        if source.data_location == onnx.TensorProto.EXTERNAL:
            tensor.data_location = source.data_location
            for key, value in (
                {each.key: each.value for each in source.external_data} | {"length": str(count)}
            ).items():
                tensor.external_data.add(key=key, value=value)
        else:
            tensor.raw_data = numpy_helper.to_array(source).tobytes()[:count]
        return str(tensor.name)

    def finish(self) -> None:
        del self.graph.node[:]
        self.graph.node.extend(self.nodes)


def is_quantized(model: onnx.ModelProto) -> bool:
    return any("Quantize" in node.op_type or node.op_type.startswith("QLinear") for node in model.graph.node)


def is_convolutional(model: onnx.ModelProto) -> bool:
    """By the rule that `export` follows: over 30% of the weights are in convolutions over two axes or more."""
    sizes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in ("Conv", "MatMul", "Gemm", "LSTM", "GRU")]
    weights = [sizes[node.input[1]] for node in layers if node.input[1] in sizes]
    return sum(math.prod(dims) for dims in weights if len(dims) > 3) > 0.3 * sum(map(math.prod, weights))


def as_static(model: onnx.ModelProto, also: Collection[str] = ()) -> None:
    """Convolutions, what lies between them, and the operators in `also`, in QuantizeLinear and DequantizeLinear."""
    out, integer, rounded = _Rewriter(model), set[str](), dict[str, str]()

    def round_trip(name: str, output: str = "") -> str:
        quantized = out.write("QuantizeLinear", name, out.scale, out.zero)
        return out.write("DequantizeLinear", quantized, out.scale, out.zero, output=output)

    for node in list(out.graph.node):
        variables = [name for name in node.input if name and name not in out.weights]
        is_layer = node.op_type in ("Conv", *also) and len(node.input) > 1 and out.is_float_weight(node.input[1])
        is_between = len(variables) == len(node.input) or node.op_type in ("Clip", "Reshape")
        follows = (
            node.op_type in (*CONNECTING, *also) and is_between and bool(variables) and integer.issuperset(variables)
        )
        if not is_layer and not follows:
            out.nodes.append(node)
            continue
        for index, name in enumerate(node.input):
            if name in variables and name not in integer:
                node.input[index] = rounded[name] = rounded.get(name) or round_trip(name)
        if is_layer:
            zero = out.constant(np.int8(0))
            node.input[1] = out.write("DequantizeLinear", out.integers(node.input[1]), out.scale, zero)
            if len(node.input) > 2 and node.input[2] in out.weights:
                bias = out.constant(np.zeros(tuple(out.weights[node.input[2]].dims), np.int32))
                node.input[2] = out.write("DequantizeLinear", bias, out.constant(np.float32(0.05) ** 2))
        result = node.output[0]
        integer.add(result)
        if node.op_type in ("Relu", "Clip"):  # The range of what comes before absorbs it.
            out.write("Identity", node.input[0], output=result)
            continue
        node.output[0] = out.name()
        out.nodes.append(node)
        round_trip(node.output[0], result)
    out.finish()


def as_dynamic(model: onnx.ModelProto, also: Collection[str] = ()) -> None:
    """Matrix products with weights, and `Conv` and `LSTM` if they are in `also`, quantized at each call."""
    out, quantized = _Rewriter(model), dict[str, list[str]]()

    def quantize(name: str) -> list[str]:
        if name not in quantized:
            quantized[name] = [out.name() for _ in range(3)]
            out.nodes.append(helper.make_node("DynamicQuantizeLinear", [name], quantized[name], out.name()))
        return quantized[name]

    for node in list(out.graph.node):
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute if each.type != each.GRAPH}
        is_layer = node.op_type in ("MatMul", "Gemm", *also) and out.is_float_weight(node.input[1])
        shape = list(out.weights[node.input[1]].dims) if is_layer else []
        is_product = len(shape) == 2 and not attributes.get("transA") and math.prod(shape) >= _LEAST_WEIGHTS
        if is_product:
            values, scale, zero = quantize(node.input[0])
            weight = out.integers(node.input[1], shape[::-1] if attributes.get("transB") else shape)
            product = out.write("MatMulInteger", values, weight, zero, out.constant(np.int8(0)), name=node.name)
            result = out.write("Mul", out.write("Cast", product, to=1), out.write("Mul", scale, out.scale))
            out.write("Add" if node.input[2:] else "Identity", result, *node.input[2:], output=node.output[0])
        elif is_layer and node.op_type == "Conv":
            values, scale, zero = quantize(node.input[0])
            weight = out.write("Cast", out.integers(node.input[1]), to=onnx.TensorProto.UINT8)
            product = out.write("ConvInteger", values, weight, zero, out.zero, **attributes)
            out.write("Mul", out.write("Cast", product, to=1), scale, output=node.output[0])
        elif is_layer and node.op_type == "LSTM":
            shapes = [list(out.weights[name].dims) for name in node.input[1:3]]
            weights = [out.integers(name, [a, c, b]) for name, (a, b, c) in zip(node.input[1:3], shapes, strict=True)]
            ranges = [out.constant(np.full(shape[0], value)) for value in (np.float32(0.001), np.int8(0))]
            inputs = [node.input[0], *weights, *[*node.input[3:], *[""] * 5][:5], *ranges, *ranges]
            out.write(f"{_CONTRIB}.DynamicQuantizeLSTM", *inputs, output=node.output[0], **attributes)
        else:
            out.nodes.append(node)
    out.finish()
