"""Make a trace follow its inputs' device. The tracer stores `x.device` as a constant, which no loader moves."""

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
    for constant in _constants(graph, device):
        for use in constant.output().uses():
            if not _stays_on_the_host(use.user):
                use.user.replaceInput(use.offset, found.output())


def _constants(graph: Any, device: torch.device) -> list[Any]:
    outputs = (node.output() for node in graph.findAllNodes("prim::Constant"))
    devices = (each for each in outputs if each.type().kind() == "DeviceObjType")
    return [each.node() for each in devices if each.toIValue().type == device.type]


def _stays_on_the_host(node: Any) -> bool:
    """On a CPU, `lengths.cpu()` looks just like `lengths.to(x.device)`."""
    uses = [use for output in node.outputs() for use in output.uses()]
    is_needed_there = any(_ON_THE_HOST.get(use.user.kind()) == use.offset for use in uses)
    return is_needed_there or any(use.user.kind() == "aten::to" and _stays_on_the_host(use.user) for use in uses)
