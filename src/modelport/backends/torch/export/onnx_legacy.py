"""PyTorch to ONNX through the TorchScript exporter."""

import contextlib
import dataclasses
import re
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from modelport.backends.onnx.finish import finish, output_names
from modelport.backends.onnx.graph.files import load_model
from modelport.backends.onnx.rewrites.empty import allow_empty_reshapes
from modelport.backends.torch.export.blame import Attempt, attempt
from modelport.backends.torch.export.flat import example_tensors, flat_module
from modelport.backends.torch.repairs.control_flow import OtherExampleNeeded
from modelport.backends.torch.repairs.hooks import KeepPython
from modelport.backends.torch.repairs.interpret import has_scripts, with_scripts_interpreted
from modelport.backends.torch.repairs.operators import Replacements
from modelport.backends.torch.repairs.quantized import Quantizers, is_quantized
from modelport.backends.torch.repairs.scripting import script_parts, script_whole
from modelport.backends.torch.repairs.sparse import hide_from_exporter
from modelport.backends.torch.repairs.subgraphs import build_subgraphs
from modelport.backends.torch.source.entry import TorchEntry
from modelport.build.core.job import Built, Job
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.onnx.complex_pairs import with_real_pairs

_NEWEST_OPSET = 20  # This exporter writes no later one.
_NEEDS_NEWER_OPSET = re.compile(r"was added in version|GridSample with 5D|try exporting with|Please try opset", re.I)


def run(job: Job, entry: TorchEntry) -> Built:
    """`options["repair"]` is None, "operators", "python" (which includes them), "script-parts", "script" or
    "interpreted", which is "operators" for TorchScript.

    "busiest" is "python" on the probe that ran the most code, for a model that skips work only to save time.
    """
    try:
        return _run(job, entry)
    except StepError as error:
        if job.options["opset"] >= _NEWEST_OPSET or not _NEEDS_NEWER_OPSET.search(str(error.__cause__)):
            raise
        if job.options.get("has_own_opset"):
            raise StepError(f"{error}\n  Opset {job.options['opset']} lacks it. Drop --opset.") from error
    built = _run(dataclasses.replace(job, options=job.options | {"opset": _NEWEST_OPSET}), entry)
    return dataclasses.replace(built, note=f"{built.note}, opset {_NEWEST_OPSET}")


def _run(job: Job, entry: TorchEntry) -> Built:
    *spares, last = job.examples if job.options.get("repair") == "python" else job.examples[:1]
    if job.options.get("repair") == "interpreted":
        *spares, last = *job.examples[:1], *job.calibration[:2]
    if is_busiest := job.options.get("repair") == "busiest":
        if not job.examples[1:]:
            return Built(declined="the model has no branch")
        job, last = dataclasses.replace(job, options=job.options | {"repair": "python"}), job.examples[1]
    with attempt(job, entry) as found:
        built = _on_some_example(job, entry, spares, last, found)
        # Code that reads the input's contents is rewritten like the model's own, in whatever package it lies.
        while job.options.get("repair") == "python" and (more := found.values.files - set(job.options["files"])):
            job = dataclasses.replace(job, options=job.options | {"files": [*job.options["files"], *sorted(more)]})
            built = _on_some_example(job, entry, spares, last, found)
    return dataclasses.replace(built, does_all_work=is_busiest)


def _on_some_example(job: Job, entry: TorchEntry, spares: Sequence[Path], last: Path, found: Attempt) -> Built:
    for example in spares:
        with contextlib.suppress(OtherExampleNeeded):
            return _export(job, entry, example, found)
    return _export(job, entry, last, found)


def _export(job: Job, entry: TorchEntry, example: Path, found: Attempt) -> Built:
    repair, module = job.options.get("repair"), entry.fresh()
    found.frozen.clear()
    found.values.places.clear()
    notes, kept = ["legacy exporter"], ("*",) if isinstance(module, torch.jit.ScriptModule) else tuple[str, ...]()
    lost: list[str] = []
    if repair == "interpreted" or (entry.draws and has_scripts(module)):
        if not has_scripts(module):
            return Built(declined="the model has no TorchScript")
        module = with_scripts_interpreted(module, lost)
        notes.append("TorchScript traced operator by operator")
    elif repair == "script":
        module, kept = script_whole(module, [entry.method]), ("*",)
        notes.append("scripted")
    elif repair == "script-parts":
        names, kept = script_parts(module, job.options["unsettled"])
        if not names:
            return Built(declined="no submodule needs scripting")
        notes.append(f"scripted {', '.join(names[:3])}")
    operators = (
        Replacements(onnx_nodes=True) if repair in ("operators", "python", "script-parts", "interpreted") else None
    )
    if operators:
        hide_from_exporter(module)
    python, quantizers = None, Quantizers() if operators and is_quantized(module) else None
    if repair == "python" and operators:
        python = KeepPython(job.options["files"], job.options["settled"], operators.views)

    def around(call: Callable[[], Any]) -> Any:
        nothing = contextlib.nullcontext()
        with python.active() if python else nothing, operators or nothing, quantizers or nothing:
            result = call()
        if operators and quantizers and quantizers.is_used:
            operators.used.add("quantized layers")
        return result

    tensors = example_tensors(example, job.signature)
    if (paired := with_real_pairs(job.signature)) != job.signature:
        if operators is None:
            return Built(declined="complex inputs and outputs need their operators replaced")
        operators.used.add("complex numbers")
        tensors = tuple(torch.view_as_real(each) if each.is_complex() else each for each in tensors)
    flat = flat_module(entry, module, job.signature, around=around, as_tuple=True, frozen=found.values, in_pairs=True)
    if has_scripts(flat):
        # The exporter's own tracing cannot call into a scripted module.
        flat = torch.jit.trace(flat, tensors, check_trace=False)
    specs = job.signature.inputs
    with tempfile.TemporaryDirectory(dir=job.target.parent) as folder:
        raw = Path(folder) / "raw.onnx"  # Over 2 GB, the exporter scatters a file for each weight beside it.
        torch.onnx.export(
            flat,
            tensors,
            str(raw),
            dynamo=False,
            opset_version=job.options["opset"],
            input_names=job.signature.input_names,
            output_names=output_names(job.signature),
            dynamic_axes={s.name: {n: a for n, a in enumerate(s.shape) if isinstance(a, str)} for s in specs},
            do_constant_folding=False,
            autograd_inlining=repair is None,
        )
        if lost:
            raise OtherExampleNeeded(f"one side of a branch cannot run on the other's inputs ({lost[0]})")
        if repair == "operators" and operators and not operators.used:
            return Built(declined="no operator needs replacing")
        model = load_model(raw)
        build_subgraphs(model)
        if operators:
            allow_empty_reshapes(model)
        found.warnings = finish(model, dataclasses.replace(job, signature=paired))
    if operators and operators.used:
        notes.append(f"replaced {', '.join(sorted(operators.used))}")
    if python:
        notes.append("Python control flow and arithmetic kept in the graph")
        kept = () if found.frozen else python.kept()
    return found.built(", ".join(notes), kept)
