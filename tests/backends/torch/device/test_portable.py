"""No device is frozen into a program or a trace. Fake CUDA tensors have no values, and refuse to meet the CPU's."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_leaves

from modelport.backends.torch.export import torchscript
from modelport.build.sources.source import Source
from modelport.runtime.engines.torch.clamping import all_nodes
from modelport.runtime.engines.torch.program import as_function, moved
from modelport.runtime.engines.torch.pt2_file import load_program
from modelport.runtime.engines.torch.recurrent import keep_layers_whole
from tests.backends.torch.device.models import (
    Listener,
    Making,
    Tagger,
    assert_answers,
    noise,
    program,
    signature_of,
    tokens,
)
from tests.backends.torch.device.test_half import lowered

MODELS = {
    "tables": (Tagger, tokens(2, 7)),
    "recurrent": (Listener, noise(2, 4, 7)),
    "own tensors": (Making, noise(2, 4)),
}
AXES = {2: "batch", 7: "length"}
each_model = pytest.mark.parametrize(("kind", "inputs"), MODELS.values(), ids=MODELS)


@contextlib.contextmanager
def fake_cuda(exported=None):
    """Gives a function that makes a tensor's fake twin on the GPU. A program's weights become fakes too."""
    mode = next(iter(exported.graph.nodes)).meta["val"].fake_mode if exported else FakeTensorMode()
    mode.allow_non_fake_inputs = True
    for table in (exported.state_dict, exported.constants) if exported else ():
        table.update({name: mode.from_tensor(each, static_shapes=True) for name, each in table.items()})
    with mode, torch.no_grad():
        yield lambda like: torch.empty(like.shape, dtype=torch.as_tensor(like).dtype, device="cuda")


@each_model
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_program_from_the_cpu_runs_wholly_on_cuda(kind, inputs, precision, tmp_path):
    job = program(kind(), inputs, AXES, tmp_path)
    loaded = load_program((job if precision == "fp32" else lowered(job, precision)[0]).target)
    with fake_cuda(loaded) as twin:
        module = as_function(moved(loaded, "cuda:0"))
        keep_layers_whole(module)  # cuDNN's have no fake kernels.
        outputs = module(*map(twin, inputs.values()))
    assert {each.device.type for each in outputs} == {"cuda"}


@each_model
def test_a_program_from_cuda_runs_on_the_cpu(kind, inputs, tmp_path):
    job = program(model := kind(), inputs, AXES, tmp_path)
    loaded = load_program(job.target)
    weights = dict(loaded.state_dict), dict(loaded.constants)
    with fake_cuda(loaded):
        loaded = moved(loaded, "cuda:0")
        assert devices_in(loaded) == {"cuda"}
        loaded = moved(loaded, "cpu")
    loaded._state_dict, loaded._constants = weights
    outputs = as_function(loaded)(*map(torch.tensor, inputs.values()))[:-1]
    assert devices_in(loaded) == {"cpu"}
    assert_answers([each.detach().numpy() for each in outputs], model, inputs)


def devices_in(exported):
    named = [leaf for node in all_nodes(exported.graph_module) for leaf in tree_leaves((node.args, node.kwargs))]
    values = [leaf for node in all_nodes(exported.graph_module) for leaf in tree_leaves(node.meta.get("val"))]
    found = {each.device.type for each in values if isinstance(each, torch.Tensor)}
    return found | {str(each).partition(":")[0] for each in named if str(each).startswith(("cpu", "cuda"))}


def traced(model, inputs, folder):
    job = program(model, inputs, AXES, folder)
    entry, _ = signature_of(model, inputs, AXES)
    job = dataclasses.replace(job, target=folder / "forward.pt", options={"keep_parameters": True})
    torchscript.trace([job], Source("model", {"forward": entry}))
    return job.target


@each_model
def test_a_trace_follows_its_inputs_to_cuda(kind, inputs, tmp_path):
    path = traced(model := kind(), inputs, tmp_path)
    loaded = torch.jit.load(path)
    with torch.no_grad():
        outputs = tree_leaves(loaded(*map(torch.tensor, inputs.values())))
    assert_answers([each.numpy() for each in outputs], model, inputs)
    loaded = torch.jit.load(path)
    assert "Device = prim::Constant" not in str(loaded.inlined_graph)
    if kind is Listener:
        return  # cuDNN's layers have no fake kernels.
    with fake_cuda() as twin, torch.jit.optimized_execution(False):
        for part in loaded.modules():
            for name, weight in [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]:
                part._c.setattr(name, twin(weight))
        outputs = tree_leaves(loaded(*map(twin, inputs.values())))
    assert {each.device.type for each in outputs} == {"cuda"}


class Packing(nn.Module):
    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return packed.data.sum(0) + torch.ones(4, device=x.device)


def test_a_trace_leaves_on_the_host_what_torch_needs_there(tmp_path):
    graph = torch.jit.load(
        traced(Packing(), noise(2, 7, 4) | {"lengths": torch.tensor([7, 3]).numpy()}, tmp_path)
    ).graph
    (packing,), (ones,) = graph.findAllNodes("aten::_pack_padded_sequence"), graph.findAllNodes("aten::ones")

    def device_of(node):
        given = [each for each in node.inputs() if each.type().kind() == "DeviceObjType"]
        return given[0].node().kind() if given else device_of(next(node.inputs()).node())

    assert device_of(list(packing.inputs())[1].node()) == "prim::Constant" and device_of(ones) == "prim::device"
