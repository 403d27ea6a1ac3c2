"""PyTorch to TorchScript, by tracing or by scripting."""

from __future__ import annotations

import contextlib
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from modelport.core.job import Built, Job
from modelport.routes.blame import attempt
from modelport.routes.flat import HALF_TYPES, example_tensors, flat_module
from modelport.routes.repairs.hooks import KeepPython
from modelport.routes.repairs.scripting import script_parts, script_whole
from modelport.sources.torch_entry import TorchEntry


def trace(job: Job, entry: TorchEntry) -> Built:
    """`options["repair"]` is None, "python", "script-parts", or "script", which traces a call to the scripted model."""
    repair = job.options.get("repair")
    with attempt(job, entry) as found:
        module = _prepared(job, entry)
        note, kept = "traced", ("*",) if isinstance(module, torch.jit.ScriptModule) else tuple[str, ...]()
        python = KeepPython(job.options["files"], job.options["settled"]) if repair == "python" else None
        if python:
            note = "traced, Python arithmetic kept in the graph"
        elif repair == "script":
            module, note, kept = script_whole(module, entry.method), "traced around the scripted model", ("*",)
        elif repair == "script-parts":
            names, kept = script_parts(module, job.options["unsettled"])
            if not names:
                return Built(declined="no submodule needs scripting")
            note = f"traced, scripted {', '.join(names[:3])}"

        def around(call: Callable[[], Any]) -> Any:
            with python.active() if python else contextlib.nullcontext():
                return call()

        note += _save(_traced(job, entry, module, around), job)
    return found.built(note, kept)


def script(job: Job, entry: TorchEntry) -> Built:
    with attempt(job, entry) as found:
        module = script_whole(_prepared(job, entry), entry.method)
        names = job.signature.input_names
        direct = entry.method == "forward" and entry.parameters()[: len(names)] == names and not entry.layout.settings()
        if not direct or job.options.get("precision") in HALF_TYPES:
            module = _traced(job, entry, module, None)  # Only the adapter is traced; control flow stays.
        note = _save(module, job)
    return found.built(f"scripted{note}", ("*",))


def _prepared(job: Job, entry: TorchEntry) -> torch.nn.Module:
    module, precision = entry.fresh(), job.options.get("precision", "fp32")
    if precision == "int8":
        if isinstance(module, torch.jit.ScriptModule):
            raise ValueError("int8 TorchScript needs the model's Python source. Use --to onnx for int8.")
        quantization = torch.ao.quantization
        layers: dict[type, Any] = {torch.nn.Linear: quantization.per_channel_dynamic_qconfig}
        layers |= dict.fromkeys((torch.nn.LSTM, torch.nn.GRU), quantization.default_dynamic_qconfig)
        quantization.quantize_dynamic(module, layers, inplace=True)
        if not any(".quantized." in type(part).__module__ for part in module.modules()):
            raise ValueError("the model has no Linear, LSTM or GRU layer to quantise. Use --to onnx for int8.")
    return module.to(HALF_TYPES[precision]) if precision in HALF_TYPES else module


def _traced(job: Job, entry: TorchEntry, module: torch.nn.Module, around: Any) -> Any:
    flat = flat_module(entry, module, job.signature, job.options.get("precision", "fp32"), around)
    return torch.jit.trace(flat, example_tensors(job.examples[0], job.signature), strict=False, check_trace=False)


def _save(module: Any, job: Job) -> str:
    note = ""
    with contextlib.suppress(RuntimeError, AttributeError):  # It may be frozen already, or hold what cannot be.
        module, note = torch.jit.freeze(module.eval()), ", frozen"
    whole = job.target.with_suffix(".whole")
    torch.jit.save(module, whole)
    _without_debug_records(whole, job.target)
    whole.unlink()
    return note


def _without_debug_records(source: Path, target: Path) -> None:
    """Those records hold the paths and the source of the machine that exported; loading does not need them."""
    reader, writer = torch._C.PyTorchFileReader(str(source)), torch._C.PyTorchFileWriter(str(target))
    with zipfile.ZipFile(source) as archive:
        names = [name.partition("/")[2] for name in archive.namelist()]
    for name in names:
        if not name.endswith(".debug_pkl") and name not in ("byteorder", ".data/serialization_id"):
            data = reader.get_record(name)
            writer.write_record(name, data, len(data))
    writer.write_end_of_file()
