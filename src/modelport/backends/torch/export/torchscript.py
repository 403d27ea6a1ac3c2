"""PyTorch to TorchScript, by tracing or by scripting. All of a model's entries go into one file."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from modelport.backends.torch.export import torchscript_file
from modelport.backends.torch.export.blame import attempt
from modelport.backends.torch.export.flat import HALF_TYPES, example_tensors, flat_module
from modelport.backends.torch.export.frozen import FrozenValues
from modelport.backends.torch.export.precision import can_quantize, mix_half, quantize
from modelport.backends.torch.export.torchscript_file import CompiledMethod
from modelport.backends.torch.export.trace_devices import unfreeze_device
from modelport.backends.torch.repairs.hooks import KeepPython
from modelport.backends.torch.repairs.scripting import exported_methods, script_parts, script_whole
from modelport.backends.torch.source.devices import CPU
from modelport.backends.torch.source.entry import TorchEntry, on_cpu
from modelport.build.core.job import Built, Job, method_names
from modelport.build.sources.source import Source
from modelport.runtime.core.errors import StepError
from modelport.runtime.engines.torch.device import allowing_tf32


def trace(jobs: Sequence[Job], source: Source) -> Built:
    """`options["repair"]` is None, "python", "script-parts", or "script", which traces a call to the scripted model."""
    options, entries = jobs[0].options, _entries(jobs, source)
    repair, precision = options.get("repair"), options.get("precision", "fp32")
    _check_precision(entries, precision)
    methods, results = list[CompiledMethod](), list[Built]()
    scripted: list[str] = []
    for job, entry in zip(jobs, entries, strict=True):
        with attempt(job, entry) as found:
            module = _prepared(entry, precision)
            kept = ("*",) if isinstance(module, torch.jit.ScriptModule) else tuple[str, ...]()
            if repair == "script":
                module, kept = script_whole(module, [entry.method]), ("*",)
            elif repair == "script-parts":
                names, kept = script_parts(module, options["unsettled"])
                scripted += names
            python = KeepPython(options["files"], options["settled"]) if repair == "python" else None

            def around(call: Callable[[], Any], python: KeepPython | None = python) -> Any:
                with python.active() if python else contextlib.nullcontext():
                    return call()

            if repair == "script-parts" and not scripted and job is jobs[-1]:
                return Built(declined="no submodule needs scripting")
            methods.append(CompiledMethod(_traced(job, entry, module, precision, around, found.values), "forward"))
        results.append(found.built("", kept))
    note = {
        None: "traced",
        "python": "traced, Python arithmetic kept in the graph",
        "script": "traced around the scripted model",
        "script-parts": f"traced, scripted {', '.join(scripted[:3])}",
    }[repair]
    with attempt(jobs[0], entries[0]):
        note += torchscript_file.write(jobs[0], _named(jobs, methods), source, {})
    # An entry's "*" must not vouch for the branches that another entry froze.
    everywhere = all("*" in each.kept_branches for each in results)
    return Built(
        note,
        kept_branches=tuple(place for each in results for place in each.kept_branches if everywhere or place != "*"),
        frozen=tuple(dict.fromkeys(line for each in results for line in each.frozen)),
        frozen_values=tuple(dict.fromkeys(line for each in results for line in each.frozen_values)),
        suspect_sizes=tuple(sorted({size for each in results for size in each.suspect_sizes})),
    )


def script(jobs: Sequence[Job], source: Source) -> Built:
    """An entry keeps its own parameters, numbers and defaults too, where those are its flat inputs."""
    precision, entries = jobs[0].options.get("precision", "fp32"), _entries(jobs, source)
    _check_precision(entries, precision)
    # Cast as a whole, the model would need an adapter before every method, and the extra ones have no example.
    mixed = precision in HALF_TYPES and (len(jobs) > 1 or bool(exported_methods(entries[0].module)))
    cast_whole = precision in HALF_TYPES and not mixed
    modules: dict[int, Any] = {}
    methods, extras = list[CompiledMethod](), dict[str, CompiledMethod]()
    for job, entry in zip(jobs, entries, strict=True):
        with attempt(job, entry):
            if id(entry.module) not in modules:
                prepared = mix_half(entry.fresh(), HALF_TYPES[precision]) if mixed else _prepared(entry, precision)
                wanted = [each.method for each in entries if each.module is entry.module]
                others = [name for name in exported_methods(entry.module) if name not in wanted]
                try:
                    modules[id(entry.module)] = script_whole(prepared, [*wanted, *others])
                except Exception:
                    modules[id(entry.module)], others = script_whole(prepared, wanted), []
                extras |= {name: CompiledMethod(modules[id(entry.module)], name, entry.module) for name in others}
            module, names = modules[id(entry.module)], job.signature.input_names
            is_adapted = entry.layout.settings() or entry.writes or cast_whole
            if entry.parameters()[: len(names)] == names and not is_adapted:
                methods.append(CompiledMethod(module, entry.method))
            else:  # Only the adapter is traced; control flow stays.
                methods.append(
                    CompiledMethod(_traced(job, entry, module, precision if cast_whole else "fp32"), "forward")
                )
    with attempt(jobs[0], entries[0]) as found:
        note = torchscript_file.write(jobs[0], _named(jobs, methods), source, extras)
    return found.built(f"scripted{note}" + f", {precision} in linear and convolution layers" * mixed, ("*",))


def _entries(jobs: Sequence[Job], source: Source) -> list[TorchEntry]:
    """torch's int8 layers run only on the CPU."""
    entries = [cast(TorchEntry, source.entries[job.entry]) for job in jobs]
    return on_cpu(entries) if jobs[0].options.get("precision") == "int8" else entries


def _named(jobs: Sequence[Job], methods: Sequence[CompiledMethod]) -> dict[str, CompiledMethod]:
    names = method_names([job.entry for job in jobs]) or {jobs[0].entry: "forward"}
    return dict(zip(names.values(), methods, strict=True))


def _check_precision(entries: Sequence[TorchEntry], precision: str) -> None:
    if precision == "int8" and any(isinstance(entry.module, torch.jit.ScriptModule) for entry in entries):
        raise StepError("int8 TorchScript needs the model's Python source. Use --to onnx for int8.")
    if precision == "int8" and not any(can_quantize(entry.module) for entry in entries):
        raise StepError("the model has no Linear, LSTM or GRU layer to quantize. Use --to onnx for int8.")


def _prepared(entry: TorchEntry, precision: str) -> torch.nn.Module:
    module = quantize(entry.fresh()) if precision == "int8" else entry.fresh()
    return module.to(HALF_TYPES[precision]) if precision in HALF_TYPES else module


def _traced(
    job: Job,
    entry: TorchEntry,
    module: torch.nn.Module,
    precision: str,
    around: Any = None,
    frozen: FrozenValues | None = None,
) -> Any:
    flat = flat_module(entry, module, job.signature, precision, around, frozen=frozen)
    example = example_tensors(job.examples[0], job.signature, entry.place)
    # A convolution's node stores whether it may use TF32.
    with contextlib.nullcontext() if entry.device == CPU else allowing_tf32(False):
        traced = torch.jit.trace(flat, example, strict=False, check_trace=False)
    unfreeze_device(traced, entry.device, example)
    return traced
