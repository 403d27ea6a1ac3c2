"""Make a trace follow its inputs' device. The tracer stores `x.device` as a constant, which no loader moves."""

from collections.abc import Iterator
from typing import Any

import torch

_ON_THE_HOST = {"aten::_pack_padded_sequence": 1, "aten::tensor_split": 1}  # The argument that has to be there.


def unfreeze_device(traced: Any, device: torch.device) -> None:
    """`device` is the one that it was traced on. A constant that names another is the model's own choice."""
    if not _constants(traced.inlined_graph, device):
        return
    graph = traced.graph
    given = next(each for each in list(graph.inputs())[1:] if each.type().kind() == "TensorType")
    torch._C._jit_pass_inline(graph)
    found = graph.create("prim::device", [given], 1)
    found.output().setType(torch._C.DeviceObjType.get())
    graph.prependNode(found)
    kept = list(_moves_to_the_host(graph))
    for constant in _constants(graph, device):
        for use in constant.output().uses():
            if use.user not in kept:
                use.user.replaceInput(use.offset, found.output())


def _constants(graph: Any, device: torch.device) -> list[Any]:
    outputs = (node.output() for node in graph.findAllNodes("prim::Constant"))
    return [each.node() for each in filter(_is_device, outputs) if each.toIValue().type == device.type]


def _moves_to_the_host(graph: Any) -> Iterator[Any]:
    """The nodes that put there what torch needs there. On a CPU, `lengths.cpu()` looks just like `.to(x.device)`."""
    for kind, place in _ON_THE_HOST.items():
        for user in graph.findAllNodes(kind):
            node = list(user.inputs())[place].node()
            while (inputs := list(node.inputs())) and not any(map(_is_device, inputs)):
                node = inputs[0].node()
            yield node


def _is_device(value: Any) -> bool:
    return bool(value.type().kind() == "DeviceObjType")
