"""A torch.export program to a .pte file, with all that XNNPACK takes handed to it."""

from __future__ import annotations

import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError, first_line
from modelport.runtime.core.progress import tell
from modelport.runtime.core.size_ranges import cut_to
from modelport.runtime.core.tensors import read_case
from modelport.runtime.engines.torch.call import to_tensor


def run(job: Job) -> Built:
    return Built(save_lowered(bounded(load_parent(job), job), job))


def load_parent(job: Job) -> torch.nn.Module:
    assert job.parent is not None
    return torch.export.load(job.parent).module(check_guards=False)


def bounded(module: torch.nn.Module, job: Job) -> torch.export.ExportedProgram:
    """Exported again, with the largest sizes of `options["profile"]`."""
    most = {axis: sizes[2] for axis, sizes in job.options["profile"][job.entry].items()}
    inputs, specs = cut_to(read_case(job.examples[0]).inputs, job.signature, most), job.signature.inputs
    shapes = tuple(
        {i: torch.export.Dim.AUTO(max=most[a]) for i, a in enumerate(spec.shape) if isinstance(a, str) and most[a] > 1}
        for spec in specs
    )
    with torch.no_grad():
        return torch.export.export(module, tuple(to_tensor(inputs[spec.name]) for spec in specs), dynamic_shapes=shapes)


def save_lowered(program: torch.export.ExportedProgram, job: Job) -> str:
    """Gives a note on what is left to ExecuTorch's own, slow operators."""
    tell("lowering it to XNNPACK")
    try:
        edge = to_edge_transform_and_lower(
            program, partitioner=[XnnpackPartitioner()], compile_config=EdgeCompileConfig(_check_ir_validity=False)
        )
        calls = [node.target for node in edge.exported_program().graph.nodes if node.op == "call_function"]
        with job.target.open("wb") as file:
            edge.to_executorch().write_to_file(file)
    except Exception as error:
        cause = error.__cause__ or error
        raise StepError(f"ExecuTorch cannot lower the program: {first_line(cause, 200)}\n  Use --to onnx.") from error
    parts = sum(call is torch.ops.higher_order.executorch_call_delegate for call in calls)
    others = sum(hasattr(call, "_schema") for call in calls)
    return f"ExecuTorch, with {parts} part(s) on XNNPACK and {others} operator(s) outside it"
