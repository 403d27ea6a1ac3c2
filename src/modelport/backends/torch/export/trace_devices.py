"""Make a trace follow its inputs' device. The tracer stores `x.device` as a constant, which no loader moves."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

_ON_THE_HOST = {"aten::_pack_padded_sequence": 1, "aten::tensor_split": 1}  # The argument that has to be there.


def unfreeze_device(traced: Any, device: torch.device, example: Sequence[torch.Tensor]) -> None:
    """`device` is the one that it was traced on. A constant that names another is the model's own choice."""
    graph = traced.graph
    inputs = zip(list(graph.inputs())[1:], example, strict=True)
    given = next((value for value, tensor in inputs if tensor.device.type == device.type), None)
    if given is None or not _constants(traced.inlined_graph, device):
        return
    torch._C._jit_pass_inline(graph)
    found = graph.create("prim::device", [given], 1)
    found.output().setType(torch._C.DeviceObjType.get())
    graph.prependNode(found)
    kept = list(_moves_to_the_host(graph))
    for constant in _constants(graph, device):
        for use in constant.output().uses():
            # A scripted part may also compare devices, and that has to go on meaning what it says.
            makes_tensor = any(each.type().kind() == "TensorType" for each in use.user.outputs())
            if makes_tensor and use.user not in kept:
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
