"""Turn the maps that scikit-learn's converter gives into arrays."""

from __future__ import annotations

from typing import Any

import onnx
from onnx import helper


def maps_as_arrays(model: onnx.ModelProto) -> dict[str, list[Any]]:
    """Gives the key of each column, by output. They are sorted, as they are in the maps that ONNX Runtime gives."""
    graph, found = model.graph, dict[str, list[Any]]()
    for node in graph.node:
        if node.op_type == "Identity" and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
        if node.op_type != "ZipMap":
            continue
        stated = next(filter(None, map(helper.get_attribute_value, node.attribute)))
        keys = [key.decode() if isinstance(key, bytes) else key for key in stated]
        found[node.output[0]] = sorted(keys)
        order = helper.make_tensor(
            f"{node.output[0]}.order", onnx.TensorProto.INT64, [len(keys)], list(map(keys.index, sorted(keys)))
        )
        graph.initializer.append(order)
        node.CopyFrom(helper.make_node("Gather", [node.input[0], order.name], node.output, node.name, axis=-1))
        model.ir_version = max(model.ir_version, 4)
    if found and not any(each.domain in ("", "ai.onnx") for each in model.opset_import):
        model.opset_import.append(helper.make_opsetid("", 13))
    for value in (*graph.output, *graph.value_info):
        if value.name in found:
            value.type.CopyFrom(helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [None, len(found[value.name])]))
    return {value.name: found[value.name] for value in graph.output if value.name in found}
