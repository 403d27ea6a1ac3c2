"""Shape inference that starts from the graph's inputs alone, and follows sizes through shape arithmetic.

An exporter's own annotations may hold the sizes of its example, so they are overwritten, never read.
"""

import itertools
import math
from collections import Counter
from collections.abc import Hashable

import numpy as np
import onnx
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    CONTRIB,
    Dim,
    attribute,
    constant,
    dims,
    integers,
    is_constant,
    is_op,
    operand,
    optional,
    subgraphs,
    with_dims,
)
from modelport.runtime.core.tensors import Array
from modelport.runtime.engines.onnx.kernels import DOMAIN

_MAX_SIZES = 16
_SIZE_TYPES = (ir.DataType.INT64, ir.DataType.INT32)  # TensorFlow counts in 32 bits.
_BROADCASTING = (
    "Add", "Sub", "Mul", "Div", "Pow", "Where", "And", "Or", "Max", "Min",
    "Equal", "Less", "Greater", "LessOrEqual", "GreaterOrEqual",
)  # fmt: skip
_CONTRIB_KEEPING_SHAPE = ("Gelu", "BiasGelu", "FastGelu", "MultiHeadAttention", "SkipLayerNormalization")


def sizes(value: ir.Value | None) -> Array | None:
    """The contents of a short integer tensor, as an array of numbers and axis names."""
    if value is None:
        return None
    tensor = value.const_value
    if tensor is not None and tensor.size <= _MAX_SIZES and tensor.dtype.is_integer():
        array = constant(value)
        return None if array is None else array.astype(object)
    known: Array | None = value.meta.get("sizes")
    return known


class ShapeInference:
    """Annotates nodes one at a time, in order, so that folding can go hand in hand with it."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._serial = itertools.count()
        self._derived: dict[Hashable, str] = {}
        self._factors: dict[str, list[Dim]] = {}
        self._covers: dict[Dim, frozenset[Dim]] = {}  # The axes that an axis was broadcast from.
        self._clipped: dict[Dim, Dim] = {}  # For min(length, a table's size), that length.
        for value in model.graph.inputs:
            # Some exporters write -1 for a dynamic axis.
            if value.shape is not None and any(isinstance(dim, int) and dim < 0 for dim in value.shape):
                value.shape = ir.Shape([None if isinstance(dim, int) and dim < 0 else dim for dim in value.shape])
        self._input_axes = {dim for value in model.graph.inputs for dim in dims(value) or ()}
        for graph in model.graphs():
            for value in graph.initializers.values():
                if value.const_value is not None and not value.is_graph_input():
                    value.dtype, value.shape = value.const_value.dtype, ir.Shape(value.const_value.shape.numpy())
            if graph is not model.graph:
                # What a loop carries may change its size from one turn to the next.
                for value in graph.inputs:
                    value.shape = None if value.shape is None else ir.Shape([self._fresh() for _ in value.shape])

    def annotate(self, node: ir.Node) -> None:
        """Subgraphs of `node` must have been annotated already."""
        declared = [output.shape for output in node.outputs]
        for output in node.outputs:
            output.shape = None
            output.meta.pop("sizes", None)
        if not subgraphs(node):
            self._ask_onnx(node)
        first = node.outputs[0]
        if (shape := self._known_shape(node)) is not None:
            first.shape = ir.Shape(shape)
        for output, before in zip(node.outputs, declared, strict=True):
            if output.shape is not None:
                output.shape = ir.Shape([self._named(dim) for dim in output.shape])
            elif before is not None and output.is_graph_output() and output.graph is self._model.graph:
                output.shape = ir.Shape([self._fresh() for _ in before])
        if node.domain == "" and (contents := self._contents(node)) is not None:
            first.meta["sizes"] = contents

    def _fresh(self, origin: Hashable = None) -> str:
        """A new axis name; the same one for the same `origin`."""
        if origin in self._derived:
            return self._derived[origin]
        name = next(name for number in self._serial if (name := f"n{number}") not in self._input_axes)
        if origin is not None:
            self._derived[origin] = name
        return name

    def _named(self, dim: int | ir.SymbolicDim) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else self._fresh()
        return dim.value if dim.value and not dim.value.startswith(("?", "unk__")) else self._fresh()

    def _ask_onnx(self, node: ir.Node) -> None:
        inputs = [value for value in node.inputs if value is not None]
        if node.domain == CONTRIB and node.op_type in _CONTRIB_KEEPING_SHAPE:
            node.outputs[0].type, node.outputs[0].shape = inputs[0].type, inputs[0].shape
        if node.domain == DOMAIN and node.op_type.startswith("CacheWrite"):
            for output, cache in zip(node.outputs, inputs[4:6], strict=True):
                output.type, output.shape = cache.type, cache.shape
        if node.domain == DOMAIN and node.op_type.startswith("CacheAttention"):
            width = attribute(node, "heads") * (dims(inputs[4]) or [])[3]
            with_dims(node.outputs[0], [*(dims(inputs[0]) or ["?", "?"])[:2], width])
        if node.domain != "" or any(value.type is None for value in inputs):
            return
        types = {value.name or "": ir.serde.serialize_value(value).type for value in inputs}
        data = {
            value.name or "": onnx.numpy_helper.from_array(array)
            for value in inputs
            if value.const_value is not None and value.const_value.size <= 64 and (array := constant(value)) is not None
        }
        try:
            schema = onnx.defs.get_schema(node.op_type, self._model.opset_imports[""])
            found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
            return
        for output in node.outputs:
            if (proto := found.get(output.name or "")) is not None:
                output.type = ir.serde.deserialize_type_proto_for_type(proto) or output.type
                if isinstance(output.type, ir.TensorType):
                    output.shape = ir.serde.deserialize_type_proto_for_shape(proto)

    def _known_shape(self, node: ir.Node) -> list[Dim] | None:
        """The first output's shape, where more can be said than ONNX says."""
        if is_op(node, "If"):
            one, other = (dims(graph.outputs[0]) for graph in subgraphs(node))
            if one is None or other is None or len(one) != len(other):
                return None
            return [a if a == b else self._fresh() for a, b in zip(one, other, strict=True)]
        if is_op(node, "Reshape") and (target := sizes(node.inputs[1])) is not None:
            return self._reshaped(dims(node.inputs[0]), list(target.ravel()), attribute(node, "allowzero", 0))
        if is_op(node, "Expand") and (target := sizes(node.inputs[1])) is not None:
            return self._broadcast([dims(node.inputs[0]), list(target.ravel())])
        if is_op(node, "ConstantOfShape") and (target := sizes(node.inputs[0])) is not None:
            return list(target.ravel())
        if is_op(node, "Tile") and (times := sizes(node.inputs[1])) is not None and (shape := dims(node.inputs[0])):
            return [self._product([size, count]) for size, count in zip(shape, times.ravel(), strict=True)]
        if is_op(node, "Range") and (end := sizes(node.inputs[1])) is not None:
            from_zero = integers(node, 0) == [0] and integers(node, 2) == [1]
            return [end.item()] if from_zero else None
        if is_op(node, "Slice") and any(value is not None and not is_constant(value) for value in node.inputs[1:3]):
            return self._sliced(node)
        if is_op(node, "Conv") and attribute(node, "auto_pad", "NOTSET") == "NOTSET":
            return self._convolved(node)
        if is_op(node, "Concat") and (result := dims(node.outputs[0])) and all(parts := list(map(dims, node.inputs))):
            axis = attribute(node, "axis")
            result[axis] = self._sum([part[axis] for part in parts if part])
            return result
        if is_op(node, *_BROADCASTING) and "broadcast" not in node.attributes:
            return self._broadcast([dims(value) for value in node.inputs])
        return None

    def _convolved(self, node: ir.Node) -> list[Dim] | None:
        """Convolutions that change a size alike give it the same name, so a residual sum is known not to broadcast."""
        source, weight, result = dims(node.inputs[0]), dims(node.inputs[1]), dims(node.outputs[0])
        if not (source and weight and result and len(source) == len(weight) == len(result)):
            return None
        count = len(source) - 2
        strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
        pads = attribute(node, "pads", [0] * 2 * count)
        for axis, (size, taps) in enumerate(zip(source[2:], weight[2:], strict=True)):
            if isinstance(size, str) and isinstance(taps, int):
                change = (pads[axis] + pads[count + axis] - dilations[axis] * (taps - 1), strides[axis])
                result[2 + axis] = size if change == (0, 1) else self._fresh(("convolved", size, change))
        return [self._fresh() if str(size).startswith(("?", "unk__")) else size for size in result]

    def _sliced(self, node: ir.Node) -> list[Dim] | None:
        shape, axes, ends = dims(node.inputs[0]), integers(node, 3), sizes(node.inputs[2])
        if shape is None or axes is None:
            return None
        is_prefix = integers(node, 1) == [0] and (optional(node, 4) is None or integers(node, 4) == [1])
        for axis in axes:
            whole, end = shape[axis], ends.item() if is_prefix and ends is not None else None
            if not isinstance(end, str):
                shape[axis] = self._fresh()
            elif end != whole:
                shape[axis] = self._fresh(("prefix", whole, end))
                self._clipped[shape[axis]] = end
        return shape

    def _broadcast(self, shapes: list[list[Dim] | None]) -> list[Dim] | None:
        known = [shape[::-1] for shape in shapes if shape is not None]
        if len(known) < len(shapes):
            return None
        result: list[Dim] = []
        for column in itertools.zip_longest(*known, fillvalue=1):
            options = set(column) - {1} or {1}
            fixed = [dim for dim in options if isinstance(dim, int)]
            if fixed or len(options) == 1:
                result.append(fixed[0] if fixed else options.pop())
                continue
            # A clipped length broadcasts against the whole length only where nothing was cut off.
            roots = frozenset(root for dim in options for root in self._covers.get(dim, [dim]))
            roots = frozenset(root for root in roots if self._clipped.get(root) not in roots)
            result.append(next(iter(roots)) if len(roots) == 1 else self._fresh(roots))
            self._covers[result[-1]] = roots
        return result[::-1]

    def _reshaped(self, source: list[Dim] | None, target: list[Dim], allow_zero: int) -> list[Dim]:
        if not allow_zero:
            target = [(source[i] if source else self._fresh()) if dim == 0 else dim for i, dim in enumerate(target)]
        if -1 in target and source is not None:
            index = target.index(-1)
            have, have_axes = self._factorise(source)
            used, used_axes = self._factorise(target[:index] + target[index + 1 :])
            if used and have % used == 0 and used_axes <= have_axes:
                target[index] = self._product([have // used, *(have_axes - used_axes).elements()])
        return target

    def _factorise(self, shape: list[Dim]) -> tuple[int, Counter[str]]:
        factors = [
            factor for dim in shape for factor in (self._factors.get(dim, [dim]) if isinstance(dim, str) else [dim])
        ]
        return math.prod(f for f in factors if isinstance(f, int)), Counter(f for f in factors if isinstance(f, str))

    def _product(self, shape: list[Dim]) -> Dim:
        number, axes = self._factorise(shape)
        if not axes or number == 0:
            return number
        if number == 1 and axes.total() == 1:
            return next(iter(axes))
        if number < 0:
            raise ArithmeticError("an axis name never stands for a negative number")
        factors: list[Dim] = [number, *sorted(axes.elements())]
        name = self._fresh(tuple(factors))
        self._factors[name] = factors
        return name

    def _sum(self, terms: list[Dim]) -> Dim:
        """So a cache and its mask, which grow alike, have one name for their length."""
        number, axes = sum(t for t in terms if isinstance(t, int)), sorted(t for t in terms if isinstance(t, str))
        if not axes or (len(axes) == 1 and number == 0):
            return axes[0] if axes else number
        if number < 0:
            raise ArithmeticError("an axis name never stands for a negative number")
        return self._fresh(("sum", number, *axes))

    def _contents(self, node: ir.Node) -> Array | None:
        if node.op_type == "Shape":
            shape = dims(node.inputs[0])
            return None if shape is None else np.array(shape[attribute(node, "start") : attribute(node, "end")], object)
        if not node.inputs or ((first := sizes(node.inputs[0])) is None and node.op_type != "Where"):
            return None
        try:
            result = self._choose(node) if first is None else self._compute(node, first)
        except (ArithmeticError, IndexError, ValueError):
            return None
        return None if result is None else np.asarray(result, object)

    def _choose(self, node: ir.Node) -> Array | None:
        condition, one, other = constant(node.inputs[0]), sizes(node.inputs[1]), sizes(node.inputs[2])
        return None if condition is None or one is None or other is None else np.where(condition, one, other)

    def _compute(self, node: ir.Node, first: Array) -> Array | None:
        op_type, second = node.op_type, sizes(optional(node, 1))
        if op_type == "Identity" or (op_type == "Cast" and attribute(node, "to") in _SIZE_TYPES):
            return first
        if op_type in ("Reshape", "Squeeze", "Unsqueeze") and node.outputs[0].shape is not None:
            return first.reshape(node.outputs[0].shape.numpy())
        if op_type == "Concat":
            parts = [part for value in node.inputs if (part := sizes(value)) is not None]
            return np.concatenate(parts, attribute(node, "axis")) if len(parts) == len(node.inputs) else None
        if op_type == "Gather" and (index := constant(node.inputs[1])) is not None and first.ndim == 1:
            return np.asarray(first[index], object)
        if op_type == "Slice" and first.ndim == 1 and (optional(node, 4) is None or integers(node, 4) == [1]):
            start, end = integers(node, 1, "starts"), integers(node, 2, "ends")
            return first[start[0] : end[0]] if start and end else None
        if second is None or op_type not in ("Add", "Mul", "Equal") or operand(node, 0).dtype != ir.DataType.INT64:
            return None
        pairs = np.broadcast(first, second)
        combine = self._sum if op_type == "Add" else self._product
        results = [_are_equal(a, b) if op_type == "Equal" else combine([a, b]) for a, b in pairs]
        return np.array(results, object).reshape(pairs.shape)


def _are_equal(one: Dim, other: Dim) -> bool:
    numbers = [dim for dim in (one, other) if isinstance(dim, int)]
    if one == other or len(numbers) == 2 or (numbers and numbers[0] < 0):
        return one == other
    raise ArithmeticError("depends on the inputs")
