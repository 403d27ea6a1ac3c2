"""PyTorch to a torch.export program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from modelport.backends.torch.export.blame import Attempt, attempt
from modelport.backends.torch.export.flat import example_tensors, flat_module
from modelport.backends.torch.export.gradients import with_gradients_spelt_out
from modelport.backends.torch.repairs.operators import Replacements
from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Built, Job


def run(job: Job, entry: TorchEntry) -> Built:
    with attempt(job, entry) as found:
        program, note = capture(job, entry, found)
        program.example_inputs = None  # They come from the user's samples, which may be private.
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # It holds paths of this machine.
                node.meta.pop("from_node", None)
        torch.export.save(program, job.target)
    return found.built(f"torch.export{note}")


def capture(
    job: Job, entry: TorchEntry, found: Attempt, as_tuple: bool = False
) -> tuple[torch.export.ExportedProgram, str]:
    """`options["repair"]` is None, "operators", "gradients" or "strict", which can follow NumPy."""
    repair = job.options.get("repair")
    operators = Replacements(onnx_nodes=False) if repair == "operators" else None

    def around(call: Callable[[], Any]) -> Any:
        with operators or contextlib.nullcontext():
            return call()

    precision = job.options.get("precision", "fp32")
    flat = flat_module(entry, entry.fresh(), job.signature, precision, around if operators else None, as_tuple)
    # AUTO lets the exporter fix an axis rather than fail. Then the probes say at which size it goes wrong.
    shapes = [
        {index: torch.export.Dim.AUTO for index, axis in enumerate(spec.shape) if isinstance(axis, str)}
        for spec in job.signature.inputs
    ]
    example = example_tensors(job.examples[0], job.signature)
    if repair == "gradients":
        flat = with_gradients_spelt_out(flat, example)
    program = torch.export.export(flat, example, dynamic_shapes=tuple(shapes), strict=repair == "strict")
    for bounds in program.range_constraints.values():
        found.sizes |= {int(limit) for limit in (bounds.lower, bounds.upper) if limit.is_Integer}
    for node in program.graph.find_nodes(op="placeholder"):
        if isinstance(value := node.meta.get("val"), torch._subclasses.FakeTensor) and value.fake_mode.shape_env:
            guards = value.fake_mode.shape_env.guards
            found.sizes |= {abs(int(n)) for guard in guards for n in guard.expr.atoms() if n.is_Integer}
            break
    replaced = f", replaced {', '.join(sorted(operators.used))}" if operators and operators.used else ""
    return program, f", {repair}" if repair in ("strict", "gradients") else replaced
