"""PyTorch to a torch.export program."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from modelport.backends.torch.export.blame import Attempt, attempt
from modelport.backends.torch.export.flat import example_tensors, flat_module
from modelport.backends.torch.export.gradients import with_gradients_spelt_out
from modelport.backends.torch.repairs.operators import Replacements
from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Built, Job
from modelport.runtime.engines.torch.clamping import all_nodes
from modelport.runtime.engines.torch.program import moved
from modelport.runtime.engines.torch.recurrent import OPAQUE

_OPAQUE_BY_FUNCTION = {getattr(torch, own.overloadpacket.__name__): opaque for own, opaque in OPAQUE.items()}


def run(job: Job, entry: TorchEntry) -> Built:
    with attempt(job, entry) as found:
        program, note = capture(job, entry, found, unrolls=False)
        program.example_inputs = None  # They come from the user's samples, which may be private.
        own = {opaque: operator for operator, opaque in OPAQUE.items()}
        for node in all_nodes(program.graph_module):
            node.target = own.get(node.target, node.target)
        save_program(moved(program, "cpu"), job.target)
    return found.built(f"torch.export{note}")


def save_program(program: torch.export.ExportedProgram, target: Path) -> None:
    for node in all_nodes(program.graph_module):
        node.meta.pop("stack_trace", None)  # It holds paths of this machine.
        node.meta.pop("from_node", None)
    torch.export.save(program, target)


class _WholeRecurrentLayers(TorchFunctionMode):
    """A packed sequence goes to another overload, which has a tensor of batch sizes and then the state."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        opaque = _OPAQUE_BY_FUNCTION.get(func)
        is_padded = opaque and len(args) == 9 and isinstance(args[3], bool)
        return opaque(*args) if opaque and is_padded else func(*args, **(kwargs or {}))


def capture(
    job: Job, entry: TorchEntry, found: Attempt, as_tuple: bool = False, unrolls: bool = True
) -> tuple[torch.export.ExportedProgram, str]:
    """`options["repair"]` is None, "operators", "gradients" or "strict", which can follow NumPy.

    Unless it `unrolls` them, which freezes their length, recurrent layers become modelport's own operators.
    """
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
    example = example_tensors(job.examples[0], job.signature, entry.place)
    if repair == "gradients":
        flat = with_gradients_spelt_out(flat, example)
    with contextlib.nullcontext() if unrolls or repair == "strict" else _WholeRecurrentLayers():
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
