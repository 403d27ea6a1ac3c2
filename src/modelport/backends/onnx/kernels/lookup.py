"""Read an embedding out of packed weights, so that a table which is also the last layer is stored once."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from modelport.backends.onnx.graph.nodes import (
    FLOAT,
    Writer,
    attribute,
    constant,
    dims,
    discard,
    is_op,
    operand,
    replace,
)
from modelport.backends.onnx.kernels.functions.layers import write_fields
from modelport.backends.onnx.kernels.fused import FusedLayer, pending_layers
from modelport.backends.onnx.kernels.operators import PANEL, Arithmetic
from modelport.backends.onnx.kernels.packing import PackedWeights, install
from modelport.build.quantize.groups import GROUP
from modelport.runtime.core.tensors import Array


def table_of(node: ir.Node) -> Array | None:
    """[tokens, width], if the node looks rows up in a table of floats."""
    table = constant(node.inputs[0]) if is_op(node, "Gather") and attribute(node, "axis", 0) == 0 else None
    return table if table is not None and table.ndim == 2 and table.dtype == np.float32 else None


def tied_lookups(graph: ir.Graph, layer: FusedLayer) -> list[ir.Node]:
    """The nodes whose table is this layer's weights."""
    weight, *others = layer.pieces
    if others or layer.window or layer.chains or layer.recurrence or np.ptp(layer.scale) != 0 or layer.scale[0] == 0:
        return []
    values = (value for value in graph.initializers.values() if dims(value) == [layer.columns, layer.inputs])
    lookups = ((node, table_of(node)) for value in values for node in value.consumers())
    return [node for node, table in lookups if table is not None and np.array_equal(table, weight.T)]


def install_with_lookups(graph: ir.Graph, packed_of: Callable[[FusedLayer], PackedWeights]) -> None:
    for node, layer in pending_layers(graph):
        packed, lookups = packed_of(layer), tied_lookups(graph, layer)
        for lookup in lookups:
            install_lookup(lookup, layer, packed)
        install(node, layer, packed)
        if lookups:
            _share_initializers(graph, packed)


def install_lookup(node: ir.Node, layer: FusedLayer, packed: PackedWeights) -> None:
    replace(node.outputs[0], write_lookup(Writer(node), operand(node, 1), layer, packed))
    discard(node)


def _share_initializers(graph: ir.Graph, packed: PackedWeights) -> None:
    for array in (each for each in (packed.weights, packed.multipliers) if each is not None):
        values = [value for value in graph.initializers.values() if getattr(value.const_value, "raw", ()) is array]
        for copy in values[1:]:
            copy.replace_all_uses_with(values[0])


def write_lookup(write: Writer, ids: ir.Value, layer: FusedLayer, packed: PackedWeights) -> ir.Value:
    """Each id's column of the layer, before its scale. The first lookup refuses an id that is out of range."""
    ids = write("Cast", write("Gather", np.arange(layer.columns, dtype=np.int32), ids), to=int(ir.DataType.INT64))
    places = write("Mod", write("Div", write("Reshape", ids, [-1, 1, 1]), [1, PANEL, 1, 1]), [1, 1 << 40, 1, PANEL])

    def column_of(panels: Array) -> ir.Value:
        lines = np.arange(panels.shape[2])[:, None] * np.array([0, 0, 1, 0])
        return write("GatherND", panels, write("Add", places, lines))

    values = column_of(packed.weights)
    if packed.multipliers is None:
        values = write("Cast", values, to=int(FLOAT))
    else:
        fields = write("Transpose", write_fields(write, values, packed.arithmetic), perm=[0, 1, 3, 2])
        values = write("Cast", write("Reshape", fields, [0, -1, GROUP]), to=int(FLOAT))
        values = write(
            "Mul", values, write("Unsqueeze", write("Cast", column_of(packed.multipliers), to=int(FLOAT)), [2])
        )
    values = write("Slice", write("Flatten", values), [0], [layer.inputs], [1])
    if packed.arithmetic is not Arithmetic.FP32 or layer.scale[0] != 1:
        scales = packed.columns[0, 0] / layer.scale[0]
        values = write("Mul", values, write("Gather", scales, write("Reshape", ids, [-1, 1])))
    return write("Reshape", values, write("Concat", write("Shape", ids), [layer.inputs], axis=0))
